"""The definition of a cast."""

import torch

from twin8.common.formats import ENCODINGS, LEAST_AMAX, Format, given_scale_factor
from twin8.common.tensor import matrix_shape

Tensor = torch.Tensor


@torch.no_grad()
def quantize(
    x: Tensor, fmt: Format, scale: Tensor | None = None, amax: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    real = x.float().contiguous()
    peak = x.abs().amax().float() if real.numel() else real.new_zeros(())
    # Divisors are tensors: on a GPU, torch turns division by a number into a multiplication.
    if scale is None:
        scale = peak.clamp(min=LEAST_AMAX) / real.new_full((), fmt.max)
    else:
        scale = scale.reshape(()) * given_scale_factor(fmt)
    scaled = (real * (real.new_ones(()) / scale)).clamp_(-fmt.max, fmt.max)
    codes = scaled.to(fmt.dtype).view(torch.uint8)
    codes.masked_fill_(scaled.isnan() | x.isinf(), ENCODINGS[fmt.dtype].nan_code)
    if amax is not None and real.numel():
        amax.copy_(torch.maximum(amax, peak))
    return codes.view(fmt.dtype), scale


def cast_transpose(
    x: Tensor, fmt: Format, scale: Tensor | None = None, amax: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    data, scale = quantize(x, fmt, scale, amax)
    codes = data.view(torch.uint8).view(matrix_shape(x.shape))
    return data, codes.T.clone(memory_format=torch.contiguous_format).view(fmt.dtype), scale
