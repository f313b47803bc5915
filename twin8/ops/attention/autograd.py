"""Attention on one device, as a function with gradients."""

from typing import Any

import torch

from twin8.ops.attention import op
from twin8.ops.attention.problem import Operands, Options, Result

Tensor = torch.Tensor


class Attention(torch.autograd.Function):
    """k and v are there only to receive gradients: the operands hold their tiles."""

    @staticmethod
    def forward(ctx: Any, k: Tensor, v: Tensor, options: Options, *operands: Any) -> Any:
        out, lse = op.attend(Operands(*operands), options)
        ctx.options = options
        ctx.save_for_backward(out, lse, *operands)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_out: Tensor | None, of_lse: Tensor | None) -> Any:
        out, lse, *saved = ctx.saved_tensors
        operands, of_out = Operands(*saved), torch.zeros_like(out) if of_out is None else of_out
        found = op.gradients(operands, ctx.options, Result(out, lse), of_out, of_lse)
        of_sinks = None if operands.sinks is None else found.sinks.sum((0, 2))
        return found.k, found.v, None, found.q, *[None] * 5, of_sinks
