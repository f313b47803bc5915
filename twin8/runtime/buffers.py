"""`Buffer`, which stands for a tensor while a plan is made."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from twin8.runtime.symbols import known

if TYPE_CHECKING:
    from twin8.runtime.plan import Planner

Shape = tuple[int, ...]

ALIGNMENT = 64  # in bytes, which the allocators of both CPU and GPU give


def dense_strides(shape: Sequence[int]) -> Shape:
    strides: list[int] = []
    step = 1
    for size in reversed(shape):
        strides.insert(0, step)
        step = step * (torch.sym_max(size, 1) if isinstance(size, torch.SymInt) else max(size, 1))
    return tuple(strides)


class Memory(NamedTuple):
    """An operand of a plan, or a tensor that the plan allocates."""

    name: str
    address: int
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device


class Buffer:
    """It has a tensor's shape, strides, dtype and address, but no values. Sizes may be symbols.

    Its members are `torch.Tensor`'s, so one function can check or shape either. Any other use is an
    error, so no step of a pass can be left out of its plan.
    """

    layout, is_nested, is_meta = torch.strided, False, False

    def __init__(self, planner: "Planner", memory: Memory) -> None:
        self.planner, self.memory, self.offset = planner, memory, 0  # the offset counts elements
        self._shape, self._strides, self.dtype, self.device = memory[2:]
        self.is_cuda, self.is_cpu = self.device.type == "cuda", self.device.type == "cpu"
        self.itemsize = self.dtype.itemsize

    @property
    def shape(self) -> Shape:
        return tuple(map(known, self._shape))

    @property
    def ndim(self) -> int:
        return len(self._shape)

    def stride(self, dim: int | None = None) -> Any:
        return tuple(map(known, self._strides)) if dim is None else known(self._strides[dim])

    def numel(self) -> int:
        return math.prod(self._shape)

    def data_ptr(self) -> int:
        return self.memory.address + self.offset * self.itemsize

    def is_contiguous(self) -> bool:
        dims = zip(self._shape, self._strides, dense_strides(self._shape), strict=True)
        return all(size == 1 or step == dense for size, step, dense in dims)

    def new_empty(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> "Buffer":
        return self.new_empty_strided(shape, dense_strides(shape), dtype)

    def new_empty_strided(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype | None = None
    ) -> "Buffer":
        return self.planner.allocate(tuple(shape), tuple(strides), dtype or self.dtype)

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> "Buffer":
        """`skip` counts elements from this buffer's start, and not from its storage's."""
        view = Buffer(self.planner, self.memory)
        view._shape, view._strides, view.dtype = tuple(shape), tuple(strides), self.dtype
        view.offset = self.offset + skip
        return view

    def t(self) -> "Buffer":
        return self.as_strided(self._shape[::-1], self._strides[::-1])

    def narrow(self, dim: int, start: int, length: int) -> "Buffer":
        shape = list(self._shape)
        shape[dim] = length
        return self.as_strided(shape, self._strides, start * self._strides[dim])

    def unbind(self) -> list["Buffer"]:
        (count, *shape), (step, *strides) = self._shape, self._strides
        return [self.as_strided(shape, strides, i * step) for i in range(count)]

    def view(self, dtype: torch.dtype) -> "Buffer":
        """As another dtype of the same size."""
        view = self.as_strided(self._shape, self._strides)
        view.dtype = dtype
        return view

    def extent(self) -> int:
        """The bytes from its first element to the end of its last."""
        last = sum((size - 1) * step for size, step in zip(self._shape, self._strides, strict=True))
        return (last + 1) * self.itemsize if self.numel() else 0
