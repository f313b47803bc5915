"""Compilers and runtimes. A vendor's library is imported when it is first needed."""
