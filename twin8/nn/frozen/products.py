"""What a frozen layer computes. Rounding counts as exact in a gradient."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from twin8.common.tensor import BY_ROW, Block, scaling_of, unchecked
from twin8.nn.casts import Casts, Prologue, State
from twin8.ops.activation import activate
from twin8.ops.gemm.op import fp8_linear
from twin8.ops.ints.weight import IntWeight
from twin8.ops.linear import linear
from twin8.ops.reference.fusion import derivative
from twin8.ops.replay import Results, replayed

Tensor = torch.Tensor

# The ways to round an input to FP8. A "static" scale is the layer's own; the others are measured.
FP8_INPUTS: dict[str, Block] = {"row": BY_ROW, "block": (1, 128), "tensor": (), "static": ()}


class Fp8Settings(NamedTuple):
    x_block: Block
    w_block: Block
    dtype: torch.dtype
    act: str | None


def fp8_product(settings: Fp8Settings, x: Tensor, up: Tensor | None, *parts: Any) -> Tensor:
    """Of `x` or, with `up`, of `act(x) * up`. The parts are those that `_fp8_product` takes."""
    bias = parts[0]
    wanted = x.requires_grad or (up is not None and up.requires_grad)
    if torch.is_grad_enabled() and (wanted or (bias is not None and bias.requires_grad)):
        return _WithGradients.apply(settings, x, up, *parts)  # type: ignore[no-any-return,no-untyped-call]
    return replayed(_fp8_product, (settings,), x, up, *parts)[0]


def _fp8_product(
    settings: Fp8Settings,
    x: Tensor,
    up: Tensor | None,
    bias: Tensor | None,
    codes: Tensor,
    scale: Tensor,
    input_scale: Tensor | None,
) -> Results:
    x_block, w_block, dtype, act = settings
    prologue = Prologue() if up is None else Prologue(up=up, kind="glu", act=act)
    q, _ = Casts(x_block, "e4m3", dtype).input(x, State(input_scale), False, prologue)
    return (fp8_linear(*q, codes, scale, bias, x_block, w_block, None, dtype, False, None),)


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Fp8Settings, x: Tensor, up: Tensor | None, *parts: Any) -> Any:
        ctx.settings = settings
        ctx.save_for_backward(None if up is None else x, up, parts[1], parts[2])
        return replayed(_fp8_product, (settings,), x, up, *parts)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (gate, up, codes, scale), (_, w_block, _, act) = ctx.saved_tensors, ctx.settings
        grad_x = grad @ unchecked(codes, scale, scaling_of(w_block)).dequantize(grad.dtype)
        grad_up = grad_bias = None
        if up is not None:
            grad_up = grad_x * activate(act, gate)
            grad_x = grad_x * up * derivative(act, gate.float()) if act else grad_x * up
        if ctx.needs_input_grad[3]:
            grad_bias = grad.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32)
        return None, grad_x, grad_up, grad_bias, None, None, None


def int_product(x: Tensor, weight: IntWeight, bias: Tensor | None) -> Tensor:
    if x.dtype != torch.float32 or not x.is_cuda:
        return linear(x, weight, bias)
    # No kernel takes fp32. Two bf16 terms keep 16 of its bits, and read the weight once.
    high = x.bfloat16()
    terms = torch.stack((high, (x - high).detach().bfloat16()))
    sums = linear(terms, weight, out_dtype=torch.float32).sum(0)
    return sums if bias is None else sums + bias


def real_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, None if bias is None else bias.to(x.dtype))


def rounded_to_int8(x: Tensor, scale: Tensor) -> Tensor:
    rounded = (x.detach().float() / scale).round().clamp(-128, 127) * scale
    return rounded.to(x.dtype) + (x - x.detach())
