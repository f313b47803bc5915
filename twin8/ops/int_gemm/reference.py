"""The real values of integer weights, and the definition of their GEMM."""

import torch

from twin8.ops.gemm import reference as gemm
from twin8.ops.gemm.problem import Options, Tensors
from twin8.ops.int_gemm import packing

Tensor = torch.Tensor


def linear(tensors: Tensors, options: Options) -> Tensor:
    (_, _, blocks, scale, _), layout = tensors, options.ints
    if not layout.group:
        return gemm.linear(tensors, options, (whole_numbers(blocks, layout), scale[:, None]))
    real = dequantize(blocks, None, layout)
    return gemm.linear(tensors, options, (real, real.new_ones(1, 1)))


def dequantize(blocks: Tensor, scale: Tensor | None, layout: packing.Layout) -> Tensor:
    """In fp32. `scale` is that of each channel, for a layout without groups."""
    numbers = whole_numbers(blocks, layout)
    if scale is not None:
        return numbers * scale[:, None]
    return numbers * _for_each_code(packing.scales_in(blocks, layout), layout)


def whole_numbers(blocks: Tensor, layout: packing.Layout) -> Tensor:
    """The codes less their zero points, in fp32."""
    codes = packing.codes_in(blocks, layout).float()
    if not layout.has_zeros:
        return codes
    return codes - _for_each_code(packing.zeros_in(blocks, layout), layout)


def _for_each_code(terms: Tensor, layout: packing.Layout) -> Tensor:
    return terms.repeat_interleave(layout.group, 1)[:, : layout.k] if layout.group else terms
