"""A residual connection that no norm follows, as a step of a plan."""

from typing import Any

import torch

from twin8.runtime.conformance import Case, noise
from twin8.runtime.op import Op
from twin8.runtime.plan import Call, Steps

Tensor = torch.Tensor


def add_into(total: Tensor, x: Tensor, branch: Tensor) -> Tensor:
    return torch.add(x, branch, out=total)


def _plan(_: object, *tensors: Any) -> Steps:
    yield Call(add_into, tensors)


add_residual = Op(
    "add_residual(Tensor x, Tensor branch) -> Tensor",
    results=lambda x, _: x.new_empty(x.shape),
    plan=_plan,
    reference=lambda x, branch: add_into(x.new_empty(x.shape), x, branch),
    cases=lambda _: [Case(lambda: (noise(5, 24), noise(5, 24, seed=1).bfloat16()))],
)
