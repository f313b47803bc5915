"""Failures of the machine, as opposed to wrong arguments, which raise TypeError or ValueError."""


class SetupError(RuntimeError):
    """Something that twin8 needs is missing or does not fit. The message says how to mend it."""


class KernelError(RuntimeError):
    """A kernel failed to compile, load or run."""
