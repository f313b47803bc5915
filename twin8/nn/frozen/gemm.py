"""The GEMMs of a frozen layer. Gradients pass straight through each rounding."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from twin8.common.tensor import BY_ROW, Block, scaling_of, unchecked
from twin8.nn.casts import Casts, Prologue, State, unscaled
from twin8.ops import checks
from twin8.ops.activation import activate, derivative
from twin8.ops.checks import requires_grad
from twin8.ops.gemm.op import fp8_linear
from twin8.ops.grouped.api import stacked_scale
from twin8.ops.grouped.op import grouped_fp8_linear, grouped_int_linear
from twin8.ops.int_gemm.op import int_linear
from twin8.ops.int_gemm.packing import Layout
from twin8.ops.int_gemm.weight import IntWeight, of_parts
from twin8.ops.linear import linear
from twin8.runtime.cache import run

Tensor = torch.Tensor

# The ways to round an input to FP8. A "static" scale is the layer's own; the others are measured.
FP8_INPUTS: dict[str, Block] = {"row": BY_ROW, "block": (1, 128), "tensor": (), "static": ()}


class Method(NamedTuple):
    """How a layer multiplies in a plan: by integer weights, or with both operands in FP8."""

    layout: Layout | None
    inputs: str = ""  # from here on, for FP8
    w_block: Block = ()
    encoding: torch.dtype | None = None
    group: str | None = None  # of a row-parallel layer's ranks, which agree on the input's scale

    def operand(
        self, x: Tensor, prologue: Prologue, input_scale: Tensor | None, dtype: torch.dtype
    ) -> tuple[Any, Any]:
        """The prologue's value, as FP8 codes and their scale or as one tensor; and its sum."""
        if self.layout is None:
            cast = Casts(FP8_INPUTS[self.inputs], "e4m3", dtype, self.group, "in").input
            q, _, _, total = cast(x, State(input_scale), False, prologue)
            return q, total
        x, total = (x, None) if prologue.kind == "plain" else unscaled(x, prologue, dtype)
        return (x,), total

    def multiply(self, x: Any, codes: Any, scale: Any, bias: Any, dtype: torch.dtype) -> Any:
        if self.layout is not None:
            return int_linear(*x, codes, scale, bias, self.layout, None, dtype, None)
        blocks, weight = (FP8_INPUTS[self.inputs], self.w_block), (codes.view(self.encoding), scale)
        return fp8_linear(*x, *weight, bias, *blocks, None, dtype, False, None, False)

    def multiply_groups(
        self, x: Any, codes: Any, scale: Any, bias: Any, offsets: Any, dtype: torch.dtype
    ) -> Any:
        """By a stack of weights."""
        if self.layout is not None:
            return grouped_int_linear(*x, codes, scale, bias, offsets, self.layout, dtype, None)
        stack = codes.view(self.encoding), stacked_scale(scale, codes.shape[0], self.w_block), bias
        blocks = FP8_INPUTS[self.inputs], self.w_block
        return grouped_fp8_linear(*x, *stack, offsets, *blocks, dtype, None)


def check(features: Any, x: Tensor, bias: Tensor | None, codes: Tensor) -> None:
    checks.check_input("the input", x)
    check_weight(features, x, bias, codes)


def check_weight(features: Any, x: Tensor, bias: Tensor | None, codes: Tensor) -> None:
    """`features` is `(out_features, in_features)`."""
    if x.ndim == 0 or x.shape[-1] != features[1]:
        raise ValueError(f"the input must have shape [..., {features[1]}], got {list(x.shape)}")
    checks.check_device("the weight", codes, x.device)
    if bias is not None:
        checks.check_beside("the bias", bias, (features[0],), x)


def fp8_gemm(options: tuple[Any, ...], x: Tensor, up: Tensor | None, *parts: Any) -> Tensor:
    """The input is `x` or, with `up`, `act(x) * up`. The arguments are those of `_fp8_pass`."""
    if torch.is_grad_enabled() and any(map(requires_grad, (x, up, parts[0]))):
        return _WithGradients.apply(options, x, up, *parts)  # type: ignore[no-any-return,no-untyped-call]
    return run(_fp8_pass, options, x, up, *parts)  # type: ignore[no-any-return]


def _fp8_pass(
    method: Method,
    autocast: torch.dtype | None,
    act: str | None,
    x: Tensor,
    up: Tensor | None,
    bias: Tensor | None,
    codes: Tensor,
    scale: Tensor,
    input_scale: Tensor | None,
) -> Any:
    check(codes.shape, x, bias, codes)
    dtype = x.dtype if autocast is None else autocast
    prologue = Prologue() if up is None else Prologue(up=up, kind="glu", act=act)
    q, _ = method.operand(x, prologue, input_scale, dtype)
    return method.multiply(q, codes, scale, bias, dtype)


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Any, x: Tensor, up: Tensor | None, *parts: Any) -> Any:
        ctx.options = options
        ctx.save_for_backward(None if up is None else x, up, parts[1], parts[2])
        return run(_fp8_pass, options, x, up, *parts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (gate, up, codes, scale), (method, _, act) = ctx.saved_tensors, ctx.options
        weight = unchecked(codes.view(method.encoding), scale, scaling_of(method.w_block))
        grad_x = grad @ weight.dequantize(grad.dtype)
        grad_up = grad_bias = None
        if up is not None:
            grad_up = grad_x * activate(act, gate)
            grad_x = grad_x * up * derivative(act, gate.float()) if act else grad_x * up
        if ctx.needs_input_grad[3]:
            grad_bias = grad.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32)
        return None, grad_x, grad_up, grad_bias, None, None, None


def int_gemm(layout: Layout, x: Tensor, bias: Tensor | None, codes: Tensor, scale: Any) -> Any:
    has_gradients = torch.is_grad_enabled() and (x.requires_grad or requires_grad(bias))
    is_wide = x.dtype == torch.float32 and x.is_cuda
    if not (has_gradients or is_wide):
        return run(_int_pass, (layout,), x, bias, codes, scale)
    check(layout, x, bias, codes)
    return (_in_two_terms if is_wide else linear)(x, of_parts(codes, scale, layout), bias)


def _int_pass(layout: Layout, x: Tensor, bias: Tensor | None, codes: Tensor, scale: Any) -> Any:
    check(layout, x, bias, codes)
    return Method(layout).multiply((x,), codes, scale, bias, x.dtype)


def _in_two_terms(x: Tensor, weight: IntWeight, bias: Tensor | None) -> Tensor:
    # No kernel takes fp32. Two bf16 terms keep 16 of its bits, and read the weight once.
    high = x.bfloat16()
    terms = torch.stack((high, (x - high).detach().bfloat16()))
    y = linear(terms, weight, out_dtype=torch.float32).sum(0)
    return y if bias is None else y + bias


def dequantized_gemm(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, None if bias is None else bias.to(x.dtype))


def rounded_to_int8(x: Tensor, scale: Tensor) -> Tensor:
    rounded = (x.detach().float() / scale).round().clamp(-128, 127) * scale
    return rounded.to(x.dtype) + (x - x.detach())
