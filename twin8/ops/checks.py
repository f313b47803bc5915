"""Checks of arguments that several ops share. They take tensors or a plan's buffers."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch

from twin8.common.formats import INPUT_KERNEL_NAMES, LARGEST_SCALE, LEAST_SCALE
from twin8.common.tensor import Block, describe, scaling_of
from twin8.ops.activation import ACTIVATIONS
from twin8.runtime.buffers import Buffer
from twin8.runtime.symbols import are_disjoint

_LARGEST_EPS = torch.finfo(torch.float32).max
_TENSORS = torch.Tensor, Buffer


def requires_grad(x: object) -> bool:
    """Of an argument that has not been checked yet."""
    return isinstance(x, torch.Tensor) and x.requires_grad


def check_input(name: str, x: object) -> None:
    if not isinstance(x, _TENSORS) or x.dtype not in INPUT_KERNEL_NAMES:
        raise TypeError(
            f"{name} must be a float32, float16 or bfloat16 tensor, got {describe(x)}; "
            "convert it first"
        )
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if not (x.is_cuda or x.is_cpu or x.is_meta):
        raise ValueError(f"{name} is on {x.device}; move it to the CPU or an NVIDIA or AMD GPU")


def check_scalar(name: str, scalar: object, device: torch.device) -> None:
    if not isinstance(scalar, _TENSORS) or scalar.dtype != torch.float32:
        raise TypeError(f"{name} must be a float32 tensor of one element, got {describe(scalar)}")
    if scalar.numel() != 1:
        raise ValueError(f"{name} must have one element, got shape {list(scalar.shape)}")
    check_device(name, scalar, device)


def check_activation(act: object) -> None:
    if not (act is None or isinstance(act, str)) or act not in ACTIVATIONS:
        raise ValueError(f'act must be "gelu" (the tanh form), "silu", "relu" or None, got {act!r}')


def check_norm(norm: object, eps: float) -> None:
    if not isinstance(norm, str) or norm not in ("rms", "layer"):
        raise ValueError(f'norm must be "rms" or "layer", got {norm!r}')
    if isinstance(eps, bool) or not isinstance(eps, (float, int, numbers.Real)):
        raise TypeError(f"eps must be a number, got {describe(eps)}")
    if not 0 <= eps <= _LARGEST_EPS:
        raise ValueError(f"eps must be finite and not negative, got {eps}")


def check_device(name: str, tensor: torch.Tensor | Buffer, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(
            f"{name} is on {tensor.device}, but the input is on {device}; put both on one device"
        )


def check_apart(amaxes: Sequence[Any], scales: Sequence[Any]) -> None:
    """It needs their addresses, so torch.compile cannot trace it. Any may be None."""
    written, read = ([t.data_ptr() for t in each if t is not None] for each in (amaxes, scales))
    if not are_disjoint(written, read):
        raise ValueError("amax and scale must be two tensors: the cast writes to amax")


def check_scale_may_be_given(block: Block) -> None:
    if block:
        raise ValueError(
            f'scale can be given only with scaling="tensor"; leave it out for {scaling_of(block)!r}'
        )


def check_beside(name: str, tensor: torch.Tensor, shape: Sequence[int], x: torch.Tensor) -> None:
    """A further input, which must have this shape and be where `x` is."""
    check_input(name, tensor)
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(
            f"{name} must have shape {list(shape)} to go with an input of shape {list(x.shape)}, "
            f"got {list(tensor.shape)}"
        )
    check_device(name, tensor, x.device)


def scale_tensor(name: str, scale: object, device: torch.device | str) -> torch.Tensor:
    """Of a number. A tensor's value is not checked, since that would need a sync."""
    if isinstance(scale, bool) or not isinstance(scale, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number or a float32 tensor, got {describe(scale)}")
    if not LEAST_SCALE <= scale <= LARGEST_SCALE:  # type: ignore[operator]
        raise ValueError(
            f"{name} must be positive and finite, from 2**-126 to 2**125, got {scale}; "
            "leave it out to have it measured"
        )
    return torch.full((), float(scale), dtype=torch.float32, device=device)
