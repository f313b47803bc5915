"""Notes what a run of ops allocates and launches, in terms that hold for other tensors too."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from twin8.backends.launcher import Launcher
from twin8.ops.outputs import Dense, allocator

Tensor = torch.Tensor
Tensors = Sequence[Tensor | None]


class _Recording(threading.local):
    tape: "Tape | None" = None


recording = _Recording()


class Place(NamedTuple):
    """Where a tensor lies. Each input has a slot, and then each tensor made since."""

    slot: int | None
    offset: int = 0  # in bytes
    view: tuple[Any, ...] | None = None  # the arguments of `as_strided`, if it is only a part


class Step(NamedTuple):
    allocations: dict[int, Dense]  # by slot, before it runs
    run: Callable[..., Any]  # a Launcher, or a function with a result
    places: list[Place]
    result: int | None = None  # a function's slot


class Tape:
    """For inputs that start at distinct addresses. A tensor from anywhere else spoils it."""

    def __init__(self, inputs: Tensors) -> None:
        self.steps, self.spoiled = list[Step](), False
        self._inputs = {t.data_ptr(): slot for slot, t in enumerate(inputs) if t is not None}
        self._layouts = [None if t is None else (t.shape, t.stride()) for t in inputs]  # by slot
        self._empty = allocator(inputs[0])  # type: ignore[arg-type]
        # Not by address: a copy that PyTorch makes may lie where a temporary did.
        self._made: dict[StorageWeakRef, int] = {}
        self._allocations: dict[int, Dense] = {}

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        made = self._empty(shape, strides, dtype)
        self._allocations[self._new_slot(made)] = Dense(shape, strides, dtype)
        return made

    def launch(self, launcher: Launcher, tensors: Tensors) -> None:
        launcher(*tensors)
        self.steps.append(Step(self._allocations, launcher, self.places(tensors)))
        self._allocations = {}

    def call(self, function: Callable[[Any], Tensor], tensors: Tensors) -> Tensor:
        """For a function that has PyTorch do some of its work, and returns a new tensor."""
        recording.tape = None
        try:
            result = function(tensors)
        finally:
            recording.tape = self
        self.steps.append(Step({}, function, self.places(tensors), self._new_slot(result)))
        return result

    def places(self, tensors: Tensors) -> list[Place]:
        return [Place(None) if t is None else self._place(t) for t in tensors]

    def _new_slot(self, made: Tensor) -> int:
        slot = self._made[StorageWeakRef(made.untyped_storage())] = len(self._layouts)
        self._layouts.append((made.shape, made.stride()))
        return slot

    def _place(self, t: Tensor) -> Place:
        slot, skipped = self._inputs.get(t.data_ptr()), 0
        if slot is None:
            slot = self._made.get(StorageWeakRef(t.untyped_storage()))
            skipped = int(t.storage_offset())
        if slot is None:
            self.spoiled = True
            return Place(None)
        layout = t.shape, t.stride()
        is_whole = layout == self._layouts[slot] and not skipped
        return Place(slot, skipped * t.itemsize, None if is_whole else (*layout, skipped or None))


def as_one_step(function: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    """A tape cannot see PyTorch's own ops, so it calls such a function again as a whole."""

    def run(tensors: Tensors) -> Tensor:
        tape = recording.tape
        return function(tensors) if tape is None else tape.call(function, tensors)

    return run
