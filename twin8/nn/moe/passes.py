"""The two passes of routed projections. Each is one plan.

A pass has one projection, or two with a gate between them. It may begin by gathering the tokens
into their experts' rows, and may end by combining those rows into tokens again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from twin8.nn.casts import ABSENT, PLAIN, Casts, Prologue, State
from twin8.nn.frozen.gemm import Method
from twin8.nn.moe.stacks import cast_stack
from twin8.ops.grouped.api import check_operands
from twin8.ops.grouped.op import grouped_fp8_linear, grouped_wgrad
from twin8.ops.routing.combine import dot_rows, sum_rows
from twin8.ops.routing.route import Routes

Tensor = torch.Tensor


class Settings(NamedTuple):
    """They decide the plans of both passes."""

    casts: Casts
    gathers: bool
    combines_to: torch.dtype | None  # the dtype of the combined tokens
    act: str | None  # of the gate
    shapes: tuple[tuple[int, int, int], ...]  # [groups, N, K] of each projection
    is_transposed: bool = False  # each weight is [groups, K, N]
    methods: tuple[Method, ...] = ()  # of frozen weights
    wanted: tuple[bool, ...] = ()  # gradients: of x, the routing weights, each weight and its bias

    def wants_before(self, projection: int) -> bool:
        """Whether a gradient must flow back from its input."""
        return True in (*self.wanted[:1], *self.wanted[2 : 2 + 2 * projection])

    def wants_weight(self, projection: int) -> bool:
        return bool(self.wanted) and self.wanted[2 + 2 * projection]


def forward(
    s: Settings, x: Tensor, weights: Any, routing: Sequence[Any], stacks: Sequence[Any], state: Any
) -> tuple[Any, ...]:
    """It gives the output, and then what `backward` needs.

    Args:
        weights: the routing weights, or None for ones.
        stacks: each projection's weight, its scale if it is frozen, and its bias.
        state: of a delayed scale.
    """
    routes = Routes(*routing)
    saved: list[Any] = []
    prologue = Prologue("gather", sources=routes.sources) if s.gathers else PLAIN
    for i, shape in enumerate(s.shapes):
        (w, scale, bias), flipped = stacks[3 * i : 3 * i + 3], ABSENT
        gated = x if i and s.wants_before(i) else None
        if s.methods:
            operand, _ = s.methods[i].operand(x, prologue, None, s.casts.dtype)
            check_operands(operand[0], shape, w, bias)
            stack = w, scale, bias, routes.offsets
            x = s.methods[i].multiply_groups(operand, *stack, s.casts.dtype)
        else:
            q, flipped, _, _ = s.casts.input(x, State(*state), s.wants_weight(i), prologue)
            check_operands(q.data, shape, w, bias)
            x = _multiply(s, q, _cast(s, i, w, s.is_transposed), bias, routes)
        saved += [gated, *flipped]
        prologue = Prologue("glu", s.act)
    if s.combines_to is None:
        return x, None, *saved
    combined = sum_rows(x, routes.positions, weights, None, s.combines_to)
    return combined, x if True in s.wanted[1:2] else None, *saved


def backward(
    s: Settings,
    dtypes: tuple[Any, ...],
    grad: Tensor,
    routing: Sequence[Any],
    stacks: Sequence[Any],
    saved: Sequence[Any],
    state: Any,
) -> tuple[Any, ...]:
    """It gives the gradients that are `wanted`. `stacks` has only each projection's weight.

    `dtypes` are those of x and of the routing weights.
    """
    routes, (rows, *saved), prologue = Routes(*routing), saved, PLAIN
    grads: list[Any] = [None] * len(s.wanted)
    if s.wanted[1]:
        grads[1] = dot_rows(grad, rows, routes.positions, dtypes[1])
    if s.combines_to is not None:
        prologue = Prologue("weighted_gather", sources=routes.sources, factors=routes.factors)
    for i in reversed(range(len(s.shapes))):
        gated, *x_flipped = saved[3 * i : 3 * i + 3]
        if s.wanted[3 + 2 * i]:  # only a lone projection has a bias
            terms = grad, prologue.sources, prologue.factors, routes.offsets
            grads[3 + 2 * i] = sum_rows(*terms, s.casts.dtype)
        if not (s.wants_weight(i) or s.wants_before(i)):
            return tuple(grads)
        q, flipped, _, _ = s.casts.grad(grad, State(*state), s.wants_weight(i), prologue)
        if s.wants_weight(i):
            pair = (*x_flipped, *flipped) if s.is_transposed else (*flipped, *x_flipped)
            options = routes.offsets, s.casts.block, s.casts.dtype, None
            grads[2 + 2 * i] = grouped_wgrad(*pair, *options)
        if not s.wants_before(i):
            return tuple(grads)
        grad = _multiply(s, q, _cast(s, i, stacks[i], not s.is_transposed), None, routes)
        prologue = Prologue("dglu", s.act, gated)
    grads[0] = sum_rows(grad, routes.positions, None, None, dtypes[0]) if s.gathers else grad
    return tuple(grads)


def _cast(s: Settings, projection: int, stack: Any, is_flipped: bool) -> Any:
    return cast_stack(stack, s.shapes[projection][1 + s.is_transposed], s.casts, is_flipped)


def _multiply(s: Settings, x: Any, w: Any, bias: Any, routes: Routes) -> Any:
    blocks = s.casts.block, s.casts.weight_block()
    return grouped_fp8_linear(*x, *w, bias, routes.offsets, *blocks, s.casts.dtype, None)
