"""Checks of arguments that several ops share. torch.compile can trace all but `claim_amax`."""

import numbers

import torch

from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.common.tensor import describe

# A scale and its reciprocal must both be normal fp32 numbers, also when gfx942 doubles it.
_LEAST_SCALE, _LARGEST_SCALE = 2.0**-126, 2.0**125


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
    if scalar.device != device:
        raise ValueError(
            f"{name} is on {scalar.device}, but the input is on {device}; put both on one device"
        )


def claim_amax(amax: torch.Tensor, scale: torch.Tensor | None) -> None:
    """Call it with real tensors, before a kernel writes to `amax`."""
    if scale is not None and scale.data_ptr() == amax.data_ptr():
        raise ValueError("amax and scale must be two tensors: the cast writes to amax")
    torch._C._increment_version((amax,))  # so that autograd notices, as after any in-place op


def scale_tensor(scale: object, device: torch.device) -> torch.Tensor:
    """A given scale as a tensor. Only a number's value is checked: a tensor's would need a sync."""
    if isinstance(scale, torch.Tensor):
        check_scalar("scale", scale, device)
        return scale
    if isinstance(scale, bool) or not isinstance(scale, (float, int, numbers.Real)):
        raise TypeError(f"scale must be a number or a float32 tensor, got {describe(scale)}")
    if not _LEAST_SCALE <= scale <= _LARGEST_SCALE:  # type: ignore[operator]
        raise ValueError(
            f"scale must be positive and finite, from 2**-126 to 2**125, got {scale}; "
            "leave it out to have it measured"
        )
    return torch.full((), float(scale), dtype=torch.float32, device=device)
