"""The definition of a matrix product."""

import torch

from twin8.common.tensor import Block, matrix_shape
from twin8.ops.gemm.problem import Options, Tensors, has_blocks
from twin8.ops.ints.packing import Layout
from twin8.ops.reference import ints
from twin8.ops.reference.cast import dequantize
from twin8.ops.reference.fusion import activation

Tensor = torch.Tensor


@torch.no_grad()
def linear(tensors: Tensors, options: Options) -> Tensor:
    x, x_scale, w, w_scale, bias = tensors
    if options.ints is None:
        x_terms, of_row = _split(x, x_scale, options.x_block)
        w_terms, of_column = _split(w, w_scale, options.w_block)
    else:
        x_terms, of_row = x.float().reshape(matrix_shape(x.shape)), x.new_ones(1, 1).float()
        w_terms, of_column = _split_ints(w, w_scale, options.ints)
    sums = x_terms.new_empty(len(x_terms), len(w_terms))
    torch.mm(x_terms, w_terms.T, out=sums)  # autocast leaves alone what has `out`
    real = sums * (of_row * of_column.T)
    real = activation(options.act, real if bias is None else real + bias.float())
    # Detached, since autograd forbids writing to a view that was made without it.
    return real.to(options.out_dtype).view(*x.shape[:-1], len(w_terms)).detach()


def _split(data: Tensor, scale: Tensor, block: Block) -> tuple[Tensor, Tensor]:
    """An fp32 matrix, and a column of the scales that can wait until after the sum."""
    shape = matrix_shape(data.shape)
    if has_blocks(block):
        return dequantize(data, scale, block, torch.float32).view(shape), scale.new_ones(1, 1)
    return data.float().reshape(shape), scale.reshape(scale.numel(), 1)


def _split_ints(blocks: Tensor, scale: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    if layout.group:
        return ints.dequantize(blocks, None, layout), blocks.new_ones(1, 1, dtype=torch.float32)
    return ints.whole_numbers(blocks, layout), scale[:, None]
