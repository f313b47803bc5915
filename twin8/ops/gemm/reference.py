"""The definition of a GEMM."""

import torch

from twin8.common.tensor import Block, matrix_shape
from twin8.ops.activation import activation
from twin8.ops.cast.reference import dequantize
from twin8.ops.gemm.problem import Options, Tensors, has_blocks

Tensor = torch.Tensor
Terms = tuple[Tensor, Tensor]  # an fp32 matrix, and a column of the scales that follow the sum


@torch.no_grad()
def linear(tensors: Tensors, options: Options, of_w: Terms | None = None) -> Tensor:
    """`of_w` stands for integer weights."""
    x, x_scale, w, w_scale, bias = tensors
    x_terms, of_row = _terms(x, x_scale, options.x_block)
    w_terms, of_column = of_w or _terms(w, w_scale, options.w_block)
    sums = x_terms.new_empty(len(x_terms), len(w_terms))
    torch.mm(x_terms, w_terms.T, out=sums)  # autocast leaves alone what has `out`
    real = sums * (of_row * of_column.T)
    if bias is not None:
        real = real + (bias.reshape(real.shape) if tensors.has_residual else bias).float()
    real = activation(options.act, real)
    # Detached, since autograd forbids writing to a view that was made without it.
    return real.to(options.out_dtype).view(*x.shape[:-1], len(w_terms)).detach()


def _terms(data: Tensor, scale: Tensor | None, block: Block) -> Terms:
    shape, ones = matrix_shape(data.shape), data.new_ones((1, 1), dtype=torch.float32)
    if scale is not None and has_blocks(block):
        return dequantize(data, scale, block, torch.float32).view(shape), ones
    return data.float().reshape(shape), ones if scale is None else scale.reshape(scale.numel(), 1)
