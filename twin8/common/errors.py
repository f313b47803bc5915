"""Failures of the machine, as opposed to wrong arguments, which raise TypeError or ValueError."""

from collections.abc import Collection

REFERENCE_HINT = "Set TWIN8_KERNELS=0 to run the slower PyTorch reference on this GPU."
_MOST_NAMED = 4


class SetupError(RuntimeError):
    """Something that twin8 needs is missing or does not fit. The message says how to mend it."""


class KernelError(RuntimeError):
    """A kernel failed to compile, load or run."""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def some_of(names: Collection[str], separator: str = ", ") -> str:
    """The first few, for a message."""
    more = len(names) - _MOST_NAMED
    return separator.join(list(names)[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
