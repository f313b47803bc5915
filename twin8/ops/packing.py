"""Many results in three allocations, since one each would cost more than casting a small matrix."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from twin8.common.tensor import ceil_div
from twin8.ops.cast_problem import Recipe, Shape
from twin8.ops.outputs import dense

Tensor = torch.Tensor

_ALIGNMENT = 32  # bytes: a memory sector, and enough for any vector access


class Packing:
    """Tensors of these shapes, one after another in a flat buffer."""

    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype) -> None:
        step = _ALIGNMENT // dtype.itemsize
        self.shapes, self.dtype, self.starts, self.size = shapes, dtype, [], 0
        for shape in shapes:
            self.starts.append(self.size)
            self.size = self.size + ceil_div(math.prod(shape), step) * step
        self._runs: list[tuple[Shape, Shape, int, bool]] | None = None

    def allocate(self, beside: Tensor) -> Tensor:
        return beside.new_empty(self.size, dtype=self.dtype)

    def views(self, buffer: Tensor) -> list[Tensor]:
        if torch.compiler.is_compiling():
            places = zip(self.starts, self.shapes, strict=True)
            return [buffer.narrow(0, at, math.prod(shape)).view(shape) for at, shape in places]
        if self._runs is None:
            self._runs = self._runs_of_one_shape()
        views: list[Tensor] = []
        for shape, strides, start, stacked in self._runs:
            view = buffer.as_strided(shape, strides, start)
            views += view.unbind() if stacked else (view,)
        return views

    def _runs_of_one_shape(self) -> list[tuple[Shape, Shape, int, bool]]:
        runs = []
        for shape, run in itertools.groupby(enumerate(self.shapes), lambda each: each[1]):
            starts, strides = [self.starts[i] for i, _ in run], dense(shape, self.dtype).strides
            if len(starts) > 1:
                shape, strides = (len(starts), *shape), (starts[1] - starts[0], *strides)
            runs.append((shape, strides, starts[0], len(starts) > 1))
        return runs


class PackedResults(NamedTuple):
    q: Packing
    qt: Packing
    scales: Packing  # every q's, then every qt's that is not q's own

    def allocate(self, beside: Tensor) -> tuple[Tensor, ...]:
        return tuple(packing.allocate(beside) for packing in self)

    def views(self, buffers: Sequence[Tensor]) -> list[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Each input's q, its scale, qt and its scale, which is q's if there is only one."""
        qs, qts, scales = (p.views(buffer) for p, buffer in zip(self, buffers, strict=True))
        return list(zip(qs, scales[: len(qs)], qts, scales[-len(qs) :], strict=True))


def packed_results(recipe: Recipe, shapes: Sequence[Sequence[int]]) -> PackedResults:
    results = [recipe.results(shape, torch.float32) for shape in shapes]

    def packing(*names: str) -> Packing:
        buffers = [each[name] for name in names for each in results if name in each]
        return Packing([buffer.shape for buffer in buffers], buffers[0].dtype)

    return PackedResults(packing("q"), packing("qt"), packing("q_scale", "qt_scale"))
