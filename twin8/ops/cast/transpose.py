"""The op that transposes a matrix that is already in FP8, such as a gathered weight."""

import functools
from typing import Any

import torch

from twin8.common.target import Target
from twin8.ops.cast import launches
from twin8.ops.cast.cases import EVEN, RAGGED
from twin8.ops.views import aligned
from twin8.runtime.conformance import Case, noise
from twin8.runtime.op import Op
from twin8.runtime.plan import Steps


def _plan(target: Target, flipped: Any, codes: Any) -> Steps:
    yield launches.transpose((yield from aligned(codes)), flipped, target)


def _codes(shape: tuple[int, int]) -> tuple[torch.Tensor]:
    return (noise(*shape).to(torch.float8_e5m2),)


transpose = Op(
    "transpose(Tensor codes) -> Tensor",
    results=lambda codes: codes.new_empty(codes.shape[::-1]),
    plan=_plan,
    reference=lambda codes: codes.T.clone(memory_format=torch.contiguous_format),
    cases=lambda target: [Case(functools.partial(_codes, shape)) for shape in (RAGGED, EVEN)],
)
