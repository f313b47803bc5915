"""Allocates an op's outputs, which is much of what a call costs on the host."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

Allocate = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]

# What Inductor's own code allocates with. It takes half the time of `new_empty`.
_EMPTY_ON_CURRENT_GPU: Allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


class Dense(NamedTuple):
    """The arguments of an `Allocate`, for a tensor without gaps."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def dense(shape: Sequence[int], dtype: torch.dtype) -> Dense:
    strides = (math.prod(max(n, 1) for n in shape[dim + 1 :]) for dim in range(len(shape)))
    return Dense(tuple(shape), tuple(strides), dtype)


def allocator(beside: torch.Tensor) -> Allocate:
    if beside.is_cuda and beside.get_device() == torch._C._cuda_getDevice():
        return _EMPTY_ON_CURRENT_GPU
    return lambda shape, strides, dtype: beside.new_empty_strided(shape, strides, dtype=dtype)
