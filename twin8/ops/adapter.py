"""A LoRA adapter beside a projection: `y += scale * (x * kept) @ down.T @ up.T`.

Its GEMMs are narrow, so the vendor's library runs them, in y's dtype as under autocast. They add to
their results in place, which saves most of the memory traffic of separate ops.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from twin8.common.tensor import matrix_shape
from twin8.ops.gemm.cases import of_a_sum
from twin8.runtime.conformance import Case, noise
from twin8.runtime.op import Op
from twin8.runtime.plan import Call, Steps

Tensor = torch.Tensor


def _rows(x: Tensor, dtype: torch.dtype, kept: Tensor | None = None) -> Tensor:
    x = x.to(dtype)
    if kept is not None:
        x = torch.ops.aten.native_dropout_backward(x, kept, 1)
    return x.reshape(matrix_shape(x.shape))


def _empty_inner(y: Any, x: Any, down: Any, *_: Any) -> Any:
    return y.new_empty((matrix_shape(x.shape)[0], down.shape[0]))


def _forward(inner: Tensor, y: Tensor, x: Tensor, down: Tensor, up: Tensor, *rest: Any) -> None:
    kept, scale = rest
    torch.mm(_rows(x, y.dtype, kept), down.to(y.dtype).t(), out=inner)
    y.view(len(inner), len(up)).addmm_(inner, up.to(y.dtype).t(), alpha=scale)


def _empty_gradients(_: Any, __: Any, inner: Any, x: Any, down: Any, up: Any, *___: Any) -> Any:
    return inner.new_empty(down.shape), inner.new_empty(up.shape)


def _backward(results: Any, grad: Tensor, grad_x: Tensor | None, inner: Tensor, *rest: Any) -> None:
    (of_down, of_up), (x, down, up, kept, scale), dtype = results, rest, inner.dtype
    grad = _rows(grad, dtype)
    of_inner = torch.empty_like(inner).addmm_(grad, up.to(dtype), beta=0, alpha=scale)
    of_up.addmm_(grad.t(), inner, beta=0, alpha=scale)
    torch.mm(of_inner.t(), _rows(x, dtype, kept), out=of_down)
    if grad_x is not None and kept is None:
        grad_x.view(matrix_shape(x.shape)).addmm_(of_inner, down.to(dtype))
    elif grad_x is not None:
        of_x = torch.empty_like(grad_x)
        torch.mm(of_inner, down.to(dtype), out=of_x.view(matrix_shape(x.shape)))
        grad_x.addcmul_(of_x, kept)


def _inputs(backward: bool, drops: bool) -> tuple[Any, ...]:
    shapes = (19, 24), (19, 40), (19, 4), (19, 40), (4, 40), (24, 4)
    y, grad_x, inner, x, down, up = (noise(*s, seed=i).asinh() for i, s in enumerate(shapes))
    rest = x, down, up, noise(19, 40, seed=9) > 0 if drops else None, 1.5
    return (y, grad_x, inner, *rest) if backward else (y, *rest)


def _define(schema: str, results: Callable[..., Any], fill: Callable[..., None]) -> Op:
    def plan(_: object, *arguments: Any) -> Steps:
        yield Call(fill, arguments)

    def reference(*arguments: Any) -> Any:
        fill(made := results(*arguments), *arguments)
        return made

    inputs = [functools.partial(_inputs, fill is _backward, drops) for drops in (False, True)]
    cases = [Case(each, of_a_sum, "adapter") for each in inputs]
    return Op(schema, results=results, plan=plan, reference=reference, cases=lambda _: cases)


_SHARED_SCHEMA = "Tensor x, Tensor down, Tensor up, Tensor? kept, float scale"

# It gives `(x * kept) @ down.T`, which the backward pass needs.
add_adapter = _define(
    f"add_adapter(Tensor(a!) y, {_SHARED_SCHEMA}) -> Tensor", _empty_inner, _forward
)

# It adds to x's gradient, and gives those of `down` and `up`.
adapter_gradients = _define(
    f"adapter_gradients(Tensor grad, Tensor(a!)? grad_x, Tensor inner, {_SHARED_SCHEMA}) "
    "-> (Tensor, Tensor)",
    _empty_gradients,
    _backward,
)
