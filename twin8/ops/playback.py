"""Runs the steps of a tape for other tensors, in as few allocations and calls as memory allows."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import starmap
from typing import Any, NamedTuple

import torch

from twin8.backends.chain import Chain
from twin8.common.tensor import ceil_div
from twin8.ops.outputs import Dense, allocator, dense
from twin8.ops.tape import Place, Step, Tensors

_MOST_IDLE_BYTES = 2**24  # of temporaries that are kept past their last use, to save a call
_ALIGNMENT = 512  # as PyTorch's own

_address = torch.Tensor.data_ptr


class _Stage(NamedTuple):
    buffers: list[Dense]
    run: Callable[[list[Any], list[int]], None]  # takes the tensors so far, and their addresses
    last_uses: list[int]


class Playback:
    """It lists the inputs that are not None, then None itself, then each tensor that it makes."""

    def __init__(self, steps: list[Step], inputs: Tensors, results: list[Place]) -> None:
        given = [slot for slot, t in enumerate(inputs) if t is not None]
        # For each slot of the tape, its tensor's index in that list and its offset in the tensor.
        self._homes: dict[int | None, tuple[int, int]]
        self._homes = {slot: (index, 0) for index, slot in enumerate([*given, None])}
        self._count = len(self._homes)

        last_use = {place.slot: i for i, step in enumerate(steps) for place in step.places}
        last_use |= dict.fromkeys([None, *given, *(place.slot for place in results)], len(steps))
        self._stages = [
            self._stage(
                steps[span.start : span.stop], {s for s, i in last_use.items() if i in span}
            )
            for span in _spans(steps, last_use)
        ]
        self._results = [self._homes[place.slot][0] for place in results]

    def __call__(self, given: Sequence[torch.Tensor], addresses: list[int]) -> tuple[Any, ...]:
        empty, tensors, addresses = allocator(given[0]), [*given, None], [*addresses, 0]
        for buffers, run, last_uses in self._stages:
            tensors += starmap(empty, buffers)
            addresses += map(_address, tensors[len(addresses) :])  # type: ignore[arg-type]
            run(tensors, addresses)
            for index in last_uses:
                tensors[index] = None
        return tuple(map(tensors.__getitem__, self._results))

    def _stage(self, steps: list[Step], ending: set[int | None]) -> _Stage:
        buffers, scratch = list[Dense](), dict[int, Dense]()
        for step in steps:
            for slot, buffer in step.allocations.items():
                if slot in ending:
                    scratch[slot] = buffer
                else:
                    self._homes[slot] = self._count + len(buffers), 0
                    buffers.append(buffer)
        if scratch:
            buffers.append(self._as_one_buffer(scratch, self._count + len(buffers)))
        self._count += len(buffers)

        places = [place for step in steps for place in step.places]
        homes = [self._homes[place.slot] for place in places]
        if steps[0].result is None:
            chain = Chain([(step.run, len(step.places)) for step in steps])  # type: ignore[misc]
            offsets = [home[1] + place.offset for home, place in zip(homes, places, strict=True)]
            pick = operator.itemgetter(*(index for index, _ in homes))
            run = functools.partial(_launch, chain, pick, offsets)
        else:
            views = [(home[0], place.view) for home, place in zip(homes, places, strict=True)]
            run = functools.partial(_call, steps[0].run, views)
            self._homes[steps[0].result] = self._count, 0
            self._count += 1
        return _Stage(buffers, run, list({self._homes[slot][0] for slot in ending}))

    def _as_one_buffer(self, scratch: Mapping[int, Dense], index: int) -> Dense:
        size = 0
        for slot, buffer in scratch.items():
            self._homes[slot] = index, size
            size += ceil_div(_size(buffer), _ALIGNMENT) * _ALIGNMENT
        return dense((size,), torch.uint8)


def _spans(steps: list[Step], last_use: Mapping[int | None, int]) -> Iterator[range]:
    """Launches stay together until one allocates while too much is waiting to be freed."""
    sizes = {slot: _size(buffer) for step in steps for slot, buffer in step.allocations.items()}
    sizes |= {step.result: _MOST_IDLE_BYTES + 1 for step in steps if step.result is not None}
    start = 0
    for i, step in enumerate(steps[1:], 1):
        idle = sum(size for slot, size in sizes.items() if start <= last_use.get(slot, -1) < i)
        beside_a_call = step.result is not None or steps[i - 1].result is not None
        if beside_a_call or (step.allocations and idle > _MOST_IDLE_BYTES):
            yield range(start, i)
            start = i
    yield range(start, len(steps))


def _size(buffer: Dense) -> int:
    return math.prod(buffer.shape) * buffer.dtype.itemsize


def _launch(
    chain: Chain, pick: Any, offsets: list[int], tensors: list[Any], addresses: list[int]
) -> None:
    chain(map(operator.add, pick(addresses), offsets), tensors)


def _call(function: Any, views: list[Any], tensors: list[Any], addresses: list[int]) -> None:
    given = [tensors[i].as_strided(*view) if view else tensors[i] for i, view in views]
    tensors.append(function(given))
    addresses.append(tensors[-1].data_ptr())
