"""A lone linear layer as autograd sees it. Gradients pass straight through each rounding."""

from typing import Any, NamedTuple

import torch

from twin8.nn import passes, sharing
from twin8.nn.casts import Casts, State
from twin8.ops.checks import check_input
from twin8.ops.norm import norm_gradients
from twin8.runtime.cache import run

Tensor = torch.Tensor
Results = tuple[Tensor, ...]  # any may be None


class Call(NamedTuple):
    """What a layer has settled for one call."""

    casts: Casts
    keeps_weight: bool  # saves its FP8 transpose for dgrad, which otherwise casts it again
    input_state: State
    grad_state: State


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, call: Call) -> Tensor:
    """The weight is [N, K], in either order in memory."""
    if needs_gradient(x, weight, bias):
        return _Linear.apply(x, weight, bias, call)  # type: ignore[no-any-return,no-untyped-call]
    return _linear(call, False, False, x, weight, bias)[0]


def norm_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, norm: tuple[Any, ...], call: Call
) -> Tensor:
    """`norm` is the norm's weight, its bias, its kind and its eps."""
    if needs_gradient(x, weight, bias, *norm[:2]):
        return _NormLinear.apply(x, weight, bias, *norm, call)  # type: ignore[no-any-return,no-untyped-call]
    return _linear(call, False, False, x, weight, bias, *norm)[0]


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def check_first_order() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "twin8's layers have no second derivative, so their backward pass cannot take "
            "create_graph=True; leave the layers that need one out with convert(skip=...)"
        )


def as_result(bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """The bias in the GEMM's output dtype, as under autocast."""
    if bias is None or bias.dtype == dtype:
        return bias
    check_input("the bias", bias)
    return bias.to(dtype)


def _linear(
    call: Call,
    keeps_x: bool,
    keeps_weight: bool,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gain: Tensor | None = None,
    shift: Tensor | None = None,
    norm: str = "plain",
    eps: float | None = None,
) -> Results:
    options = call.casts, keeps_x, keeps_weight, norm, eps
    bias = as_result(bias, call.casts.dtype)
    return run(passes.linear, options, x, weight, bias, gain, shift, *call.input_state)


def _linear_gradients(ctx: Any, wanted: tuple[bool, ...], grad: Tensor, saved: Any) -> Results:
    check_first_order()
    options = ctx.call.casts, wanted, ctx.by_column
    return run(passes.linear_gradients, options, grad, *saved, *ctx.call.grad_state)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: Call) -> Any:
        of_x, of_weight, _, _ = ctx.needs_input_grad
        key = sharing.key_of(x, call.casts, call.input_state) if of_weight else None
        shared = sharing.find(key, x, weight)
        keeps_x, keeps_weight = of_weight and shared is None, of_x and call.keeps_weight
        y, x_t, x_scale, w_t, w_scale = _linear(call, keeps_x, keeps_weight, x, weight, bias)
        if shared is None:
            sharing.offer(key, x, weight, x_t, x_scale)
        else:
            x_t, x_scale = shared
        ctx.call, ctx.by_column = call, not weight.is_contiguous()
        ctx.save_for_backward(
            x_t, x_scale, *((w_t if keeps_weight else weight, w_scale) if of_x else (None, None))
        )
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        wanted = ctx.needs_input_grad[:3]
        grad_x, grad_weight, grad_bias = _linear_gradients(ctx, wanted, grad, ctx.saved_tensors)
        if ctx.by_column and wanted[1]:  # in the weight's own order, or autograd would copy it
            grad_weight = grad_weight.t()
        return grad_x, grad_weight, grad_bias, None


class _NormLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gain: Tensor,
        shift: Tensor | None,
        norm: str,
        eps: float,
        call: Call,
    ) -> Any:
        keeps = ctx.needs_input_grad[1], call.keeps_weight
        y, x_t, x_scale, w_t, w_scale = _linear(
            call, *keeps, x, weight, bias, gain, shift, norm, eps
        )
        ctx.call, ctx.by_column, ctx.norm, ctx.eps = call, False, norm, eps
        ctx.save_for_backward(x_t, x_scale, weight if w_t is None else w_t, w_scale, x, gain)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        *saved, x, gain = ctx.saved_tensors
        of_x, of_weight, of_bias, of_gain, of_shift = ctx.needs_input_grad[:5]
        wanted = of_x or of_gain or of_shift, of_weight, of_bias
        grad, grad_weight, grad_bias = _linear_gradients(ctx, wanted, grad, saved)
        grad_x = grad_gain = grad_shift = None
        if wanted[0]:
            settings = ctx.norm, ctx.eps, False, of_gain or of_shift
            grad_x, grad_gain, grad_shift = norm_gradients(grad, x, gain, None, *settings)
        of_norm = grad_gain if of_gain else None, grad_shift if of_shift else None
        return grad_x, grad_weight, grad_bias, *of_norm, None, None, None
