"""Two small ops over one kernel, declared as a new op of twin8's would be."""

from pathlib import Path

import pytest
import torch

from tests.support import unlisted_op
from twin8.common.tensor import ceil_div
from twin8.runtime.conformance import Case, noise
from twin8.runtime.plan import launch

SOURCE, THREADS = str(Path(__file__).with_name("add_scaled.cu")), 128

with_kernels = pytest.mark.parametrize(
    "backend", ["gfx942", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


def arguments_of(x, y, out, factor):
    return {"x": x, "y": y, "out": out, "terms": {"factor": factor, "counts": [x.numel()]}}


def plan(target, out, x, y, factor):
    blocks = ceil_div(x.numel(), THREADS)
    yield launch(target, SOURCE, blocks, THREADS, {}, arguments_of(x, y, out, factor))


def add_in_place(x, y, factor):
    x.add_(factor * y)


def cases(target):
    return [Case(lambda: (noise(300), noise(300, seed=1), 0.5))]


add_scaled = unlisted_op(
    "add_scaled(Tensor x, Tensor y, float factor) -> Tensor",
    results=lambda x, *_: x.new_empty(x.shape, dtype=torch.float32),
    plan=plan,
    reference=lambda x, y, factor: x + factor * y,
    cases=cases,
)
add_scaled_ = unlisted_op(
    "add_scaled_(Tensor(a!) x, Tensor y, float factor) -> ()",
    plan=lambda target, _, x, *others: plan(target, x, x, *others),
    reference=add_in_place,
    cases=cases,
)
