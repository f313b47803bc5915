"""The ops of each forward and backward pass. `runtime.cache.run` makes one plan of each.

Each takes its options and then its tensors. A `state` is the tensors of a `State`.
"""

from typing import Any, NamedTuple

import torch

from twin8.nn.casts import Casts, Prologue, Quantized, State
from twin8.nn.operands import check_vector, check_weight
from twin8.ops.checks import check_beside

Tensor = torch.Tensor
Results = tuple[Any, ...]  # tensors and Nones


def linear(
    casts: Casts,
    keeps_x: bool,
    keeps_weight: bool,
    norm: str,
    eps: float | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gain: Tensor | None,
    shift: Tensor | None,
    *state: Any,
) -> Results:
    """The output, then the transposes of the input and the weight. `norm` may be "plain"."""
    check_weight(x, weight)
    check_vector("the bias", bias, weight.shape[0], x)
    check_vector("norm_weight", gain, weight.shape[1], x)
    check_vector("norm_bias", shift, weight.shape[1], x)
    prologue = Prologue(weight=gain, bias=shift, kind=norm, eps=eps)
    q, x_t = casts.input(x, State(*state), keeps_x, prologue)
    w, w_t = casts.weight(weight, keeps_weight)
    return casts.fprop(q, w, bias), *x_t, *w_t


def linear_gradients(
    casts: Casts,
    wanted: tuple[bool, ...],
    by_column: bool,
    grad: Tensor,
    x_codes: Tensor,
    x_scale: Tensor,
    weight: Tensor,
    w_scale: Tensor,
    *state: Any,
) -> Results:
    """Returns dgrad, wgrad and the bias's gradient. `by_column` transposes wgrad."""
    (of_x, of_weight, of_bias), x_t = wanted, Quantized(x_codes, x_scale)
    q, q_t, grad_bias = casts.grad(grad, State(*state), of_weight, of_bias)
    grad_x = casts.dgrad(q, casts.weight_again(weight, w_scale)) if of_x else None
    del q
    if not of_weight:
        return grad_x, None, grad_bias
    return grad_x, casts.wgrad(x_t, q_t) if by_column else casts.wgrad(q_t, x_t), grad_bias


class GatedSaved(NamedTuple):
    """Matrices in FP8 are transposed. A weight that was not kept is the parameter itself."""

    gate: Tensor
    up: Tensor
    x: Tensor
    x_scale: Tensor
    hidden: Tensor
    hidden_scale: Tensor
    w_gate: Tensor
    w_gate_scale: Tensor
    w_up: Tensor
    w_up_scale: Tensor
    w_down: Tensor
    w_down_scale: Tensor


def gated_mlp(
    casts: Casts,
    act: str | None,
    keeps_x: bool,
    keeps_hidden: bool,
    keeps_weights: bool,
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    bias: Tensor | None,
    *states: Any,
) -> Results:
    """The output, then a `GatedSaved`. The states are those of gate and down."""
    check_weight(x, w_gate)
    check_beside("up_proj's weight", w_up, w_gate.shape, x)
    check_beside("down_proj's weight", w_down, (w_down.shape[0], w_gate.shape[0]), x)
    check_vector("the bias", bias, w_down.shape[0], x)
    q, x_t = casts.input(x, State(*states[:3]), keeps_x)
    gate, gate_t = _project(casts, q, w_gate, None, keeps_weights)
    up, up_t = _project(casts, q, w_up, None, keeps_weights)
    del q
    glu = Prologue(up=up, kind="glu", act=act)
    hidden, hidden_t = casts.input(gate, State(*states[3:]), keeps_hidden, glu)
    y, down_t = _project(casts, hidden, w_down, bias, keeps_weights)
    return y, gate, up, *x_t, *hidden_t, *gate_t, *up_t, *down_t


def _project(
    casts: Casts, q: Quantized, weight: Tensor, bias: Tensor | None, keeps_weight: bool
) -> tuple[Tensor, Quantized]:
    w, w_t = casts.weight(weight, keeps_weight)
    return casts.fprop(q, w, bias), w_t


def gated_mlp_gradients(
    casts: Casts, act: str | None, wanted: tuple[bool, ...], grad: Tensor, *rest: Any
) -> Results:
    """Returns the dgrads through gate and up, the three wgrads and the bias's gradient.

    `rest` is the states of gate and down, then a `GatedSaved`. The wgrads run last, which needs
    the least memory.
    """
    gate_state, down_state, saved = State(*rest[:3]), State(*rest[3:6]), GatedSaved(*rest[6:])
    x_t, hidden_t = Quantized(saved.x, saved.x_scale), Quantized(saved.hidden, saved.hidden_scale)
    w_gate, w_up = (saved.w_gate, saved.w_gate_scale), (saved.w_up, saved.w_up_scale)
    of_x, of_gate, of_up, of_down, of_bias = wanted
    through_gate = through_up = grad_gate = grad_up = None

    q, grad_t, grad_bias = casts.grad(grad, down_state, of_down, of_bias)
    if of_x or of_gate or of_up:
        grad = casts.dgrad(q, casts.weight_again(saved.w_down, saved.w_down_scale))
        dglu = Prologue(saved.gate, saved.up, kind="dglu", act=act)
        q, both_t = casts.gated_grad(grad, gate_state, of_gate or of_up, dglu)
        del grad
        if of_x:
            through_gate = casts.dgrad(_columns(q, 0), casts.weight_again(*w_gate))
            through_up = casts.dgrad(_columns(q, 1), casts.weight_again(*w_up))
        del q
        grad_gate = casts.wgrad(_rows(both_t, 0), x_t) if of_gate else None
        grad_up = casts.wgrad(_rows(both_t, 1), x_t) if of_up else None
        del both_t
    grad_down = casts.wgrad(grad_t, hidden_t) if of_down else None
    return through_gate, through_up, grad_gate, grad_up, grad_down, grad_bias


def _columns(both: Quantized, half: int) -> Quantized:
    width = both.data.shape[-1] // 2
    return Quantized(both.data.narrow(-1, half * width, width), both.scale)


def _rows(both: Quantized, half: int) -> Quantized:
    height = both.data.shape[0] // 2
    rows = 0, half * height, height
    scale = both.scale.narrow(*rows) if both.scale.ndim else both.scale
    return Quantized(both.data.narrow(*rows), scale)
