"""Checks of arguments that several ops share. torch.compile can trace all but the `claim_` ones."""

import numbers
from collections.abc import Sequence

import torch

from twin8.common.formats import INPUT_KERNEL_NAMES, LARGEST_SCALE, LEAST_SCALE
from twin8.common.tensor import Block, describe, scaling_of
from twin8.ops.cast_problem import ACTIVATIONS, NORMS

_LARGEST_EPS = torch.finfo(torch.float32).max
_address = torch.Tensor.data_ptr


def check_input(name: str, x: object) -> None:
    if not isinstance(x, torch.Tensor) or x.dtype not in INPUT_KERNEL_NAMES:
        raise TypeError(
            f"{name} must be a float32, float16 or bfloat16 tensor, got {describe(x)}; "
            "convert it first"
        )
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if not (x.is_cuda or x.is_cpu or x.is_meta):
        raise ValueError(f"{name} is on {x.device}; move it to the CPU or an NVIDIA or AMD GPU")


def check_scalar(name: str, scalar: object, device: torch.device) -> None:
    if not isinstance(scalar, torch.Tensor) or scalar.dtype != torch.float32:
        raise TypeError(f"{name} must be a float32 tensor of one element, got {describe(scalar)}")
    if scalar.numel() != 1:
        raise ValueError(f"{name} must have one element, got shape {list(scalar.shape)}")
    if scalar.device != device:  # spares every cast a call
        check_device(name, scalar, device)


def check_activation(act: object) -> None:
    if not (act is None or isinstance(act, str)) or act not in ACTIVATIONS:
        raise ValueError(f'act must be "gelu" (the tanh form), "silu", "relu" or None, got {act!r}')


def check_norm(norm: object, eps: float) -> None:
    if not isinstance(norm, str) or norm not in NORMS:
        raise ValueError(f'norm must be "rms" or "layer", got {norm!r}')
    if isinstance(eps, bool) or not isinstance(eps, (float, int, numbers.Real)):
        raise TypeError(f"eps must be a number, got {describe(eps)}")
    if not 0 <= eps <= _LARGEST_EPS:
        raise ValueError(f"eps must be finite and not negative, got {eps}")


def check_device(name: str, tensor: torch.Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(
            f"{name} is on {tensor.device}, but the input is on {device}; put both on one device"
        )


def claim_amaxes(amaxes: Sequence[torch.Tensor], scales: Sequence[torch.Tensor]) -> None:
    """Call it with real tensors, before a kernel writes to `amaxes`."""
    if scales and not set(map(_address, scales)).isdisjoint(map(_address, amaxes)):
        raise ValueError("amax and scale must be two tensors: the cast writes to amax")
    torch._C._increment_version(amaxes)  # so that autograd notices, as after any in-place op


def claim_amax(amax: torch.Tensor, scale: torch.Tensor | None) -> None:
    """The same for one, without the sets that a single cast has no time for."""
    if scale is not None and scale.data_ptr() == amax.data_ptr():
        claim_amaxes((amax,), (scale,))
    torch._C._increment_version((amax,))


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


def scale_tensor(name: str, scale: object, device: torch.device) -> torch.Tensor:
    """A given scale as a tensor. Only a number's value is checked: a tensor's would need a sync."""
    if isinstance(scale, torch.Tensor):
        check_scalar(name, scale, device)
        return scale
    if isinstance(scale, bool) or not isinstance(scale, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number or a float32 tensor, got {describe(scale)}")
    if not LEAST_SCALE <= scale <= LARGEST_SCALE:  # type: ignore[operator]
        raise ValueError(
            f"{name} must be positive and finite, from 2**-126 to 2**125, got {scale}; "
            "leave it out to have it measured"
        )
    return torch.full((), float(scale), dtype=torch.float32, device=device)
