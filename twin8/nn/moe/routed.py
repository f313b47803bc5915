"""Routed projections as autograd sees them. Gradients pass straight through each rounding."""

from collections.abc import Sequence
from typing import Any

import torch

from twin8.common.torch_compat import buffers_of
from twin8.nn.casts import MEASURED, State
from twin8.nn.functions import check_first_order, needs_gradient
from twin8.nn.moe import passes
from twin8.nn.moe.passes import Settings
from twin8.nn.moe.stacks import castable
from twin8.ops.gemm.problem import K_TILE
from twin8.ops.routing.route import Routes, route
from twin8.runtime.cache import run

Tensor = torch.Tensor
States = tuple[State, State]  # of the input and of the gradient


def routes_of(choices: Tensor, weights: Tensor | None, experts: int, has_wgrad: bool) -> Routes:
    """A wgrad sums over an expert's rows, so for one they are padded to whole K tiles."""
    multiple = K_TILE if has_wgrad and choices.numel() else 1
    return Routes(*route(choices, None if weights is None else weights.detach(), experts, multiple))


def project(
    s: Settings,
    x: Tensor,
    weights: Tensor | None,
    routes: Routes,
    stacks: Sequence[Any],
    states: States = (MEASURED, MEASURED),
) -> Tensor:
    """`stacks` has each projection's weight, which may be a `FrozenStack`, and then its bias."""
    tensors = stacks[1::2] if s.methods else stacks
    if needs_gradient(x, weights, *tensors):
        return _Node.apply(s, routes, states, x, weights, *stacks)  # type: ignore[no-any-return,no-untyped-call]
    return _forward(s, x, weights, routes, stacks, states[0])[0]  # type: ignore[no-any-return]


def _forward(
    s: Settings, x: Tensor, weights: Any, routes: Routes, stacks: Any, state: State
) -> Any:
    operands: list[Any] = []
    for w, bias in zip(stacks[::2], stacks[1::2], strict=True):
        if s.methods:
            operands += [buffers_of(w)["_codes"], buffers_of(w)["_scale"], bias]
        else:
            operands += [castable(w, s.casts), None, bias]
    return run(passes.forward, (s,), x, weights, list(routes), operands, list(state))


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, s: Settings, routes: Routes, states: States, *tensors: Any) -> Any:
        x, weights, *stacks = tensors
        s = s._replace(wanted=tuple(ctx.needs_input_grad[3:]))
        y, *saved = _forward(s, x, weights, routes, stacks, states[0])
        ctx.settings, ctx.state = s, states[1]
        ctx.dtypes = x.dtype, None if weights is None else weights.dtype
        ctx.frozen = [each.quantized_weight for each in stacks[::2]] if s.methods else None
        ctx.save_for_backward(*routes, *saved, *([] if s.methods else stacks[::2]))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        check_first_order()
        s, tensors = ctx.settings, list(ctx.saved_tensors)
        ends = len(Routes._fields), len(Routes._fields) + 1 + 3 * len(s.shapes)
        routes, saved, stacks = tensors[: ends[0]], tensors[ends[0] : ends[1]], tensors[ends[1] :]
        if ctx.frozen:  # no grouped GEMM multiplies along a frozen weight's columns
            stacks = [each.dequantize(s.casts.dtype) for each in ctx.frozen]
        stacks = [castable(each, s.casts) for each in stacks]
        operands = grad, routes, stacks, saved, list(ctx.state)
        return None, None, None, *run(passes.backward, (s, ctx.dtypes), *operands)
