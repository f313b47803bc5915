"""The ops of a lone linear layer's two passes. `runtime.cache.run` makes one plan of each.

Each takes its options and then its tensors. A `state` is the tensors of a `State`.
"""

from typing import Any

import torch

from twin8.nn.casts import DBIAS, PLAIN, Casts, Prologue, Quantized, State
from twin8.nn.operands import check_vector, check_weight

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
    prologue = Prologue(norm, weight=gain, bias=shift, eps=eps)
    q, x_t, _, _ = casts.input(x, State(*state), keeps_x, prologue)
    w, w_t = casts.weight([weight], keeps_weight)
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
    q, q_t, grad_bias, _ = casts.grad(grad, State(*state), of_weight, DBIAS if of_bias else PLAIN)
    grad_x = casts.dgrad(q, [weight], w_scale) if of_x else None
    del q
    if not of_weight:
        return grad_x, None, grad_bias
    return grad_x, casts.wgrad(x_t, q_t) if by_column else casts.wgrad(q_t, x_t), grad_bias
