"""Failures of the machine, as opposed to wrong arguments, which raise TypeError or ValueError."""

REFERENCE_HINT = "Set TWIN8_KERNELS=0 to run the slower PyTorch reference on this GPU."


class SetupError(RuntimeError):
    """Something that twin8 needs is missing or does not fit. The message says how to mend it."""


class KernelError(RuntimeError):
    """A kernel failed to compile, load or run."""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
