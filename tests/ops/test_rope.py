"""QK-norm and RoPE, and their backward pass, against autograd in float64, on every backend."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.nn.support import unemulated
from tests.ops.support import (
    UNPROVEN,
    assert_first_check_covers,
    assert_passes_opcheck,
    assert_rounded_once,
    assert_same_on_every_run,
)
from tests.runtime.support import with_kernels
from tests.support import INF, INPUT_DTYPES, NAN, Backend, assert_same
from twin8.ops.rope import LARGEST_HEAD, Rotation, rope, rope_gradients
from twin8.runtime.symbols import example

pytestmark = pytest.mark.thinned

BF16, F16, F32 = INPUT_DTYPES
EPS = 1e-2  # large enough to show


class Form(NamedTuple):
    """What the kernels are compiled for."""

    size: int = 24
    heads: tuple[int, int, int] = (3, 1, 2)
    dtype: torch.dtype = F32
    angle_dtype: torch.dtype = F32
    weight_dtypes: tuple[torch.dtype, ...] = ()  # of q's norm and k's
    zero_centred: bool = False


PLAIN, NORMED = Form(), Form(weight_dtypes=(F32, F32))
each_form = pytest.mark.parametrize("form", [PLAIN, NORMED], ids=["plain", "normed"])


class Problem(NamedTuple):
    joined: torch.Tensor
    grads: list[torch.Tensor]
    rotation: Rotation

    def forward_arguments(self):
        return self.joined, tuple(each.shape[1] for each in self.grads), *self.rotation

    def backward_arguments(self, of_weights=True):
        has_norm = self.rotation.q_weight is not None
        return (
            *self.grads,
            self.joined if has_norm else None,
            has_norm and of_weights,
            *self.rotation,
        )

    def run(self):
        return *rope(*self.forward_arguments()), *rope_gradients(*self.backward_arguments())


def problem(backend, form, batch=2, length=5, shares_angles=False):
    """Cos and sin are any numbers, so that one from the wrong half shows."""
    size, heads, dtype, angle_dtype, weight_dtypes, zero_centred = form
    joined = backend.randn(batch, length, sum(heads) * size, dtype=dtype)
    grads = backend.randn(batch, sum(heads), length, size, dtype=dtype, seed=1).split(heads, 1)
    angles = backend.randn(
        2, 1 if shares_angles else batch, length, size, dtype=angle_dtype, seed=2
    )
    weights = [backend.randn(size, dtype=each, seed=3 + i) for i, each in enumerate(weight_dtypes)]
    rotation = Rotation(*angles, *(weights or (None, None)), EPS, zero_centred)
    return Problem(joined, [each.contiguous() for each in grads], rotation)


def in_float64(joined, grads, rotation):
    cos, sin = (each.double().cpu()[:, None] for each in rotation[:2])
    given = (each for each in (joined, *rotation[2:4]) if each is not None)
    joined, *weights = leaves = [each.double().cpu().requires_grad_() for each in given]
    size = cos.shape[-1]
    parts = joined.split([each.shape[1] * size for each in grads], -1)
    parts = [each.unflatten(-1, (-1, size)).transpose(1, 2) for each in parts]
    for i, weight in enumerate(weights):
        parts[i] = F.rms_norm(parts[i], (size,), weight + rotation.zero_centred, EPS)
    signs = torch.where(torch.arange(size) < size // 2, -1, 1)
    parts[:2] = (x * cos + signs * x.roll(size // 2, -1) * sin for x in parts[:2])
    of_joined, *of_weights = torch.autograd.grad(parts, leaves, [g.double().cpu() for g in grads])
    return *(each.detach() for each in parts), of_joined, torch.cat(of_weights) if weights else None


def check(given):
    got = given.run()
    assert {each.dtype for each in got[:4]} == {given.joined.dtype}
    assert all(each.transpose(1, 2).is_contiguous() for each in got[:3])
    for result, expected in zip(got, in_float64(*given), strict=True):
        if expected is None:
            assert result is None
        else:
            assert_rounded_once(result, expected)


FORMS = [
    Form(2, (1, 1, 1), F16, F16),
    Form(128, (4, 1, 1), BF16, BF16),
    Form(96, (3, 2, 2), BF16, F32, (BF16, F32)),
    Form(134, (2, 1, 3), F16, F16, (F16, F16), True),
    Form(LARGEST_HEAD, (2, 1, 1), BF16, BF16, (BF16, BF16), True),
]


@pytest.mark.parametrize("form", FORMS, ids=lambda form: str(form.size))
def test_head_sizes_and_dtypes(backend, form):
    check(problem(backend, form))


def test_shared_angles_after_a_batch_with_its_own(backend):
    for shares_angles in (False, True, False):
        check(problem(backend, PLAIN, 3, 1, shares_angles))


@each_form
@settings(max_examples=10)
@given(st.integers(1, 4), st.integers(1, 20), st.booleans())
def test_any_batch_and_length(backend, form, batch, length, shares_angles):
    check(problem(backend, form, batch, length, shares_angles))


@unemulated
@settings(max_examples=10)
@given(
    st.integers(1, LARGEST_HEAD // 2),
    st.tuples(*[st.integers(1, 5)] * 3),
    st.sampled_from(INPUT_DTYPES),
    st.booleans(),
)
def test_any_heads(backend, half, heads, dtype, has_norm):
    check(problem(backend, Form(2 * half, heads, dtype, dtype, (dtype,) * 2 * has_norm)))


@with_kernels
def test_more_heads_than_the_blocks_hold_at_once(backend, plans, launches):
    check(problem(backend, FORMS[3], 1, 821 if backend.name == "gfx942" else 8209))
    forward, backward = plans[0].steps[-1], plans[1].steps[-2]
    assert launches == ["rope", "rope_gradients", "sum_columns"]
    assert example(backward.grid[0]) < example(forward.grid[0])


VIEWS = {
    "tokens outside heads": lambda t: t.transpose(1, -2).contiguous().transpose(1, -2),
    "apart": lambda t: F.pad(t, (4, 4))[..., 4:-4],
    "misaligned": lambda t: F.pad(t, (1, 2))[..., 1:-2],
    "column-major": lambda t: t.mT.contiguous().mT,
    "one sequence": lambda t: t[:1].expand_as(t),
    "one token": lambda t: t[..., :1, :].expand_as(t),
    "one number": lambda t: t.flatten()[0].expand_as(t),
}


@each_form
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views(backend, form, view):
    """Of each gradient alone, then of all else."""
    joined, grads, rotation = problem(backend, form)
    for viewed in grads:
        check(Problem(joined, [view(each) if each is viewed else each for each in grads], rotation))
    weights = (w if w is None else torch.stack([w, w], 1)[:, 1] for w in rotation[2:4])
    check(Problem(view(joined), grads, Rotation(*map(view, rotation[:2]), *weights, EPS, False)))


def test_frozen_weights_change_nothing_of_the_other_gradient(backend):
    given = problem(backend, NORMED)
    of_joined, absent = rope_gradients(*given.backward_arguments(of_weights=False))
    assert absent is None
    assert_same(of_joined, given.run()[3])


@each_form
@pytest.mark.parametrize("bad", [NAN, INF])
@pytest.mark.parametrize(("part", "head"), [(0, 0), (1, 3), (2, 4)], ids=["q", "k", "v"])
def test_a_non_finite_value_stays_visible_in_its_own_head(backend, form, bad, part, head):
    given = problem(backend, form)
    given.joined[1, 4, head * form.size + 23] = given.grads[part][1, 0, 4, 23] = bad
    *parts, of_joined, of_weights = given.run()
    for heads in (torch.cat(parts, 1).transpose(1, 2), of_joined.unflatten(-1, (-1, form.size))):
        assert (~heads.isfinite()).any(-1).nonzero().tolist() == [[1, 4, head]]
    if form.weight_dtypes:
        assert of_weights.view(2, -1).isfinite().all(1).tolist() == [part != 0, part != 1]


@each_form
@pytest.mark.parametrize(("batch", "length"), [(0, 5), (2, 0)])
def test_empty(backend, form, batch, length):
    given = problem(backend, form, batch, length)
    *results, of_weights = given.run()
    assert [each.shape for each in results] == [each.shape for each in (*given.grads, given.joined)]
    assert of_weights.tolist() == [0] * 48 if form.weight_dtypes else of_weights is None


@with_kernels
def test_the_same_bits_on_every_run(backend):
    given = problem(backend, NORMED, 2, 50 if backend.name == "gfx942" else 5000)
    assert_same_on_every_run(backend, given.run)


@with_kernels
def test_token_counts_share_a_plan(backend, plans, launches):
    for batch, length in ((2, 9), (3, 7), (4, 5)):
        check(problem(backend, NORMED, batch, length))
    assert len(plans) == 2
    assert launches == ["rope", "rope_gradients", "sum_columns"] * 3


@pytest.mark.parametrize("target", UNPROVEN, ids=lambda target: target.arch)
@pytest.mark.parametrize("form", [PLAIN, NORMED, *FORMS], ids=lambda form: str(form.size))
def test_the_first_check_runs_the_calls_kernels(target, form):
    given = problem(Backend("reference", torch.device("meta")), form, 3, 17)
    assert_first_check_covers(rope, given.forward_arguments(), target)
    assert_first_check_covers(rope_gradients, given.backward_arguments(), target)


@pytest.mark.heavy
@unemulated
@each_form
def test_opcheck(backend, form):
    given = problem(backend, form)
    assert_passes_opcheck(rope, given.forward_arguments())
    assert_passes_opcheck(rope_gradients, given.backward_arguments())
