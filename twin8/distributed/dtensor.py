"""Recognizes, makes and unwraps DTensors. Only making one imports PyTorch's module for them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from twin8.runtime.buffers import dense_strides


@functools.cache
def dtensors() -> Any:
    """PyTorch's module, which takes long to import."""
    import torch.distributed.tensor

    return torch.distributed.tensor


def is_distributed(tensor: object) -> bool:
    return type(tensor) is not torch.nn.Parameter and hasattr(tensor, "device_mesh")


def to_local(tensor: Any) -> Any:
    """This rank's part of a DTensor, or anything else as it is. Gradients flow through it."""
    return tensor.to_local() if is_distributed(tensor) else tensor


def from_local(
    local: torch.Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]
) -> Any:
    """`shape` is that of the whole, which uneven shards do not tell."""
    whole = {"shape": torch.Size(shape), "stride": dense_strides(shape)}
    return dtensors().DTensor.from_local(local, mesh, placements, **whole)
