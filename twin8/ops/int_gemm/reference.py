"""The real values of integer weights, and the definition of their GEMM."""

from typing import Any

import torch

from twin8.ops.gemm import reference as gemm
from twin8.ops.gemm.problem import Options, Tensors
from twin8.ops.int_gemm import fp4, ordering, packing

Tensor = torch.Tensor


def linear(tensors: Tensors, options: Options) -> Tensor:
    (_, _, blocks, beside, _), layout = tensors, options.ints
    if layout.fp4_block:
        values, of_blocks = _fp4_factors(blocks, layout)
        return gemm.linear(tensors, options, (values * of_blocks, beside[:, None]))
    if not layout.group:
        return gemm.linear(tensors, options, (whole_numbers(blocks, layout), beside[:, None]))
    real = dequantize(blocks, beside, layout)
    return gemm.linear(tensors, options, (real, real.new_ones(1, 1)))


def dequantize(blocks: Tensor, beside: Any, layout: packing.Layout) -> Tensor:
    """In fp32. `beside` is as `IntWeight._beside` says."""
    if layout.fp4_block:
        values, of_blocks = _fp4_factors(blocks, layout)
        return values * (of_blocks * beside[:, None])  # type: ignore[no-any-return]
    numbers = whole_numbers(blocks, layout)
    if not layout.group:
        return numbers * beside[:, None]  # type: ignore[no-any-return]
    real = numbers * _for_each_code(packing.scales_in(blocks, layout), layout)
    return real[:, ordering.places_in(beside)] if layout.is_reordered else real


def _fp4_factors(blocks: Tensor, layout: packing.Layout) -> tuple[Tensor, Tensor]:
    scales = fp4.block_scales(packing.fp4_scales_in(blocks, layout), layout.fp4_block)
    return fp4.values_of(packing.nibbles_in(blocks, layout)), _for_each_code(scales, layout)


def whole_numbers(blocks: Tensor, layout: packing.Layout) -> Tensor:
    """The codes less their zero points, in fp32."""
    codes = packing.codes_in(blocks, layout).float()
    if not layout.has_zeros:
        return codes
    return codes - _for_each_code(packing.zeros_in(blocks, layout), layout)


def _for_each_code(terms: Tensor, layout: packing.Layout) -> Tensor:
    size = layout.group or layout.fp4_block
    return terms.repeat_interleave(size, 1)[:, : layout.k] if size else terms
