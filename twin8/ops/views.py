"""A strided tensor as the matrix that kernels read: `View` in input.cuh."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from twin8.runtime.plan import Call, Steps

WIDEST_LOAD = 16


class Dim(NamedTuple):
    size: int
    stride: int


class Layout(NamedTuple):
    """All that a plan may know about a tensor's place in memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element_bytes: int
    misalignment: int = 0  # of its first element, modulo WIDEST_LOAD
    seams: tuple[dict[str, Any], ...] = ()  # of a matrix that is joined from several tensors
    gathered: dict[str, Any] | None = None  # of a matrix whose rows are listed

    def half(self) -> "Layout":
        """Either half of the last dimension: it is aligned only as far as both are."""
        width = self.shape[-1] // 2
        second = int(width * self.strides[-1] * self.element_bytes % WIDEST_LOAD)
        shape = (*self.shape[:-1], width)
        return self._replace(shape=shape, misalignment=self.misalignment | second)

    def as_matrix(self) -> "View":
        """The last dimension as columns, and the others as rows."""
        *leading, last = list(map(Dim, self.shape, self.strides)) or [Dim(1, 1)]
        return View(self, last, _merged(leading) or (Dim(1, 0),))

    def in_order(self) -> "View":
        """The elements in their logical order, in the longest rows that the strides allow."""
        return self._view(map(Dim, self.shape, self.strides))

    def in_any_order(self) -> "View":
        """Every element at least once, in the order of memory: enough for a maximum."""
        dims = [Dim(n, step) for n, step in zip(self.shape, self.strides, strict=True) if step]
        return self._view(sorted(dims, key=lambda dim: -dim.stride))

    def _view(self, dims: Iterable[Dim]) -> "View":
        cols, *rows = _merged(dims) or (Dim(1, 1),)
        return View(self, cols, tuple(rows))


class View(NamedTuple):
    layout: Layout
    col_dim: Dim
    row_dims: tuple[Dim, ...]  # innermost first

    @property
    def rows(self) -> int:
        return math.prod(dim.size for dim in self.row_dims)

    @property
    def cols(self) -> int:
        return self.col_dim.size

    @property
    def is_column_major(self) -> bool:
        return [dim.stride for dim in self.row_dims] == [1] and self.col_dim.stride != 1

    def transposed(self) -> "View":
        (row_dim,) = self.row_dims
        return View(self.layout, row_dim, (self.col_dim,))

    def is_aligned(self, load_bytes: int) -> bool:
        steps = (dim.stride * self.layout.element_bytes for dim in self.row_dims)
        starts_fit = all(step % load_bytes == 0 for step in (self.layout.misalignment, *steps))
        return self.col_dim.stride == 1 and starts_fit

    def defines(self, dtype: str, load_bytes: int) -> dict[str, int | str]:
        seams = {"SEAMS": len(self.layout.seams)} if self.layout.seams else {}
        modes = seams | ({"GATHERED": 1} if self.layout.gathered else {})
        return {"INPUT": dtype, "LOAD_BYTES": load_bytes, "ROW_DIMS": len(self.row_dims), **modes}

    def argument(self, load_bytes: int) -> dict[str, Any]:
        dims = [self.col_dim, *self.row_dims]
        seams = {"seams": [*self.layout.seams]} if self.layout.seams else {}
        modes = seams | (self.layout.gathered or {})
        return {"rows": self.rows, "aligned": self.is_aligned(load_bytes), "dims": dims, **modes}


def layout_of(x: Any) -> Layout:
    return Layout(tuple(x.shape), x.stride(), x.itemsize, int(x.data_ptr() % WIDEST_LOAD))


def gathered_view(x: Any, sources: Any) -> View:
    """Of `x[sources]`, for a matrix."""
    layout = layout_of(x)._replace(gathered={"sources": sources, "last_source": x.shape[0] - 1})
    return View(layout, Dim(x.shape[1], x.stride(1)), (Dim(sources.shape[0], x.stride(0)),))


def is_dense(x: Any) -> bool:
    """Whether it is contiguous, and suits the widest loads."""
    return bool(x.is_contiguous() and x.data_ptr() % WIDEST_LOAD == 0)


def aligned(x: Any, dtype: torch.dtype | None = None) -> Steps:
    """Gives `x` if it is dense and has the dtype, and else plans such a copy."""
    if is_dense(x) and dtype in (None, x.dtype):
        return x
    copy = x.new_empty(x.shape, dtype=dtype)
    yield Call(torch.Tensor.copy_, (copy, x))
    return copy


def with_equal_row_dims(views: Sequence[View]) -> tuple[View, ...]:
    """A kernel has one count of row dimensions for all its inputs."""
    most = max(len(view.row_dims) for view in views)
    return tuple(v._replace(row_dims=(*v.row_dims, *[Dim(1, 0)] * most)[:most]) for v in views)


def _merged(outermost_first: Iterable[Dim]) -> tuple[Dim, ...]:
    """The same walk through memory in the fewest dimensions, innermost first."""
    merged: list[Dim] = []
    for dim in reversed([dim for dim in outermost_first if dim.size != 1]):
        if merged and dim.stride == merged[-1].size * merged[-1].stride:
            merged[-1] = Dim(merged[-1].size * dim.size, merged[-1].stride)
        else:
            merged.append(dim)
    return tuple(merged)
