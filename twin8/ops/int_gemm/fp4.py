"""The numbers of MXFP4 and NVFP4, and their scales as the kernels take them: see fp4.cuh.

A weight is `e2m1 * block scale * channel scale`. The block scales are shifted by a power of two, so
that their products with the codes fit in fp16, and the channel's scale makes up for that.
"""

import torch

Tensor = torch.Tensor

MX_BLOCK, NV_BLOCK = 32, 16  # the codes that share a scale
LARGEST_E8M0 = 252  # above it, the largest code would overflow fp32
LARGEST_OUTER_SCALE = 2.0**116  # likewise, with the largest e4m3

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_NV_SHIFT = 2.0**7  # takes e4m3's largest exponent to fp16's
_MX_TOP = 254  # the stored scale of a channel's largest block


def values_of(nibbles: Tensor) -> Tensor:
    table = [*_MAGNITUDES, *(-each for each in _MAGNITUDES)]
    return torch.tensor(table, dtype=torch.float32, device=nibbles.device)[nibbles.int()]


def from_e4m3(scales: Tensor, outer: Tensor) -> tuple[Tensor, Tensor]:
    """The stored scales of blocks and of channels, from NVFP4's and those that multiply them."""
    in_fp16 = (scales.float().abs() * _NV_SHIFT).half()
    return (in_fp16.view(torch.int16) >> 7).byte(), outer * _NV_SHIFT


def to_e4m3(stored: Tensor, of_channels: Tensor) -> tuple[Tensor, Tensor]:
    scales = block_scales(stored, NV_BLOCK) * _NV_SHIFT
    return scales.to(torch.float8_e4m3fn), of_channels / _NV_SHIFT


def from_e8m0(scales: Tensor) -> tuple[Tensor, Tensor]:
    """Likewise, from MXFP4's biased exponents."""
    top = scales.amax(-1).clamp(min=2)
    return scales + (_MX_TOP - top[:, None]), (top.int() - 1 << 23).view(torch.float32)


def to_e8m0(stored: Tensor, of_channels: Tensor) -> Tensor:
    top = (of_channels.view(torch.int32) >> 23) + 1
    return stored - (_MX_TOP - top[:, None]).byte()


def block_scales(stored: Tensor, block: int) -> Tensor:
    """Their values, in fp32."""
    if block == MX_BLOCK:
        return (stored.int() << 23).view(torch.float32) * 2.0**-126
    return (stored.short() << 7).view(torch.float16).float() / _NV_SHIFT**2
