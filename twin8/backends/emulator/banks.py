"""Collects the emulator's counts of bank conflicts in shared memory. banks.h does the counting."""

import contextlib
import operator
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class BankCycles(NamedTuple):
    """Summed over waves. The conflict-free cycles are those that the same accesses need at best."""

    read: int = 0
    conflict_free_read: int = 0
    write: int = 0
    conflict_free_write: int = 0

    @property
    def ratio(self) -> float:
        return _ratio(self.read + self.write, self.conflict_free_read + self.conflict_free_write)

    @property
    def read_ratio(self) -> float:
        return _ratio(self.read, self.conflict_free_read)

    @property
    def write_ratio(self) -> float:
        return _ratio(self.write, self.conflict_free_write)


class _Counting(threading.local):
    totals: dict[str, BankCycles] | None = None


_counting = _Counting()


@contextlib.contextmanager
def count_bank_cycles() -> Iterator[dict[str, BankCycles]]:
    """Gives the totals of this thread's emulated launches within the block, by kernel name."""
    before, _counting.totals = _counting.totals, {}
    try:
        yield _counting.totals
    finally:
        _counting.totals = before


def is_counting() -> bool:
    return _counting.totals is not None


def add(kernel: str, cycles: Sequence[int]) -> None:
    if (totals := _counting.totals) is not None:
        totals[kernel] = BankCycles(*map(operator.add, totals.get(kernel, BankCycles()), cycles))


def _ratio(cycles: int, conflict_free: int) -> float:
    return cycles / conflict_free if conflict_free else 1.0
