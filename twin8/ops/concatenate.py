"""`torch.cat` along the last dimension, as a step of a plan."""

from typing import Any

import torch

from twin8.runtime.conformance import Case, noise
from twin8.runtime.op import Op
from twin8.runtime.plan import Call, Steps

Tensor = torch.Tensor


def _empty(parts: list[Any]) -> Any:
    return parts[0].new_empty((*parts[0].shape[:-1], sum(each.shape[-1] for each in parts)))


def _cat_into(whole: Tensor, *parts: Tensor) -> Tensor:
    return torch.cat(parts, -1, out=whole)


def _plan(_: object, whole: Any, parts: list[Any]) -> Steps:
    yield Call(_cat_into, (whole, *parts))


concatenate = Op(
    "concatenate(Tensor[] parts) -> Tensor",
    results=_empty,
    plan=_plan,
    reference=lambda parts: _cat_into(_empty(parts), *parts),
    cases=lambda _: [Case(lambda: ([noise(2, 5, 24), noise(2, 5, 7, seed=1)],))],
)
