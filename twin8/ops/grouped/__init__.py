"""Grouped GEMMs, which are a mode of the dense kernels' tile scheduler."""
