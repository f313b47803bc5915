"""A norm's backward pass against autograd in float64, on every backend."""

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
from tests.support import INF, INPUT_DTYPES, NAN, assert_same
from twin8.ops.norm import norm_gradients
from twin8.runtime.symbols import example

pytestmark = pytest.mark.thinned

BF16, F16, F32 = INPUT_DTYPES
EPS = 1e-2  # large enough to show
each_norm = pytest.mark.parametrize("norm", ["rms", "layer"])


def operands(backend, *shape, dtypes=(F32, F32, F32), seed=0):
    """The gradient, x, the weight, and what comes by the residual connection."""
    pairs = enumerate(zip((shape, shape, shape[-1:], shape), (*dtypes, dtypes[1]), strict=True))
    return [backend.randn(*each, dtype=dtype, seed=4 * seed + i) + 1 for i, (each, dtype) in pairs]


def in_float64(grad, x, weight, through, norm, zero_centred):
    leaves = [t.double().cpu().requires_grad_() for t in (x, weight, torch.zeros_like(weight))]
    x, weight, bias = leaves
    normed = (F.rms_norm if norm == "rms" else F.layer_norm)(x, x.shape[-1:], eps=EPS)
    y = normed * (weight + zero_centred) + bias
    of_x, *others = torch.autograd.grad(y, leaves, grad.double().cpu())
    return of_x if through is None else of_x + through.double().cpu(), *others


def gradients(tensors, norm="rms", zero_centred=False, of_weights=True):
    return norm_gradients(*tensors, norm, EPS, zero_centred, of_weights)


def check(tensors, norm="rms", zero_centred=False):
    got, expected = gradients(tensors, norm, zero_centred), in_float64(*tensors, norm, zero_centred)
    assert (got[0].dtype, got[1].dtype) == (tensors[1].dtype, tensors[2].dtype)
    assert (got[2] is None) == (norm == "rms")
    for pair in zip(got[: 2 + (norm == "layer")], expected, strict=False):
        assert_rounded_once(*pair)


@pytest.mark.parametrize(
    ("cols", "dtypes", "norm", "zero_centred"),
    [
        (1, (F32, F32, F32), "layer", False),
        (34, (BF16, BF16, BF16), "rms", True),
        (197, (F16, F16, F32), "layer", False),
        (1100, (BF16, F32, F32), "rms", True),
        (4096, (BF16, BF16, BF16), "rms", False),
        (2049, (F32, BF16, F16), "rms", False),
        (16392, (BF16, BF16, F32), "layer", True),
    ],
    ids=str,
)
def test_widths_and_dtypes(backend, cols, dtypes, norm, zero_centred):
    check(operands(backend, 5, cols, dtypes=dtypes), norm, zero_centred)


@each_norm
@settings(max_examples=10)
@given(st.lists(st.integers(1, 6), max_size=3), st.booleans(), st.integers(0, 99))
def test_any_leading_dimensions(backend, norm, leading, has_residual, seed):
    *tensors, through = operands(backend, *leading, 40, seed=seed)
    check([*tensors, through if has_residual else None], norm)


@unemulated
@settings(max_examples=10)
@given(st.integers(2, 3000), st.sampled_from(["rms", "layer"]), st.sampled_from(INPUT_DTYPES))
def test_any_width(backend, cols, norm, dtype):
    check(operands(backend, 7, cols, dtypes=[dtype] * 3), norm)


@with_kernels
@each_norm
def test_more_rows_than_blocks(backend, plans, norm):
    rows = 5003 if backend.name == "gfx942" else 50003
    check(operands(backend, rows, 40), norm)
    assert example(plans[0].steps[0].grid[0]) < rows


@pytest.mark.parametrize("which", range(4), ids=["grad", "x", "weight", "through"])
def test_views(backend, which):
    views = (
        lambda t: torch.stack([t, t], -1)[..., 0],
        lambda t: F.pad(t, (1, 2))[..., 1:-2],
        lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
        lambda t: t[:1].expand_as(t),
        lambda t: t.flatten()[0].expand_as(t),
    )
    for view in views:
        tensors = operands(backend, 2, 3, 40)
        tensors[which] = view(tensors[which])
        check(tensors)


def test_a_layer_norm_of_rows_far_from_zero(backend):
    grad, x, *rest = operands(backend, 9, 40)
    check([grad, x + 100, *rest], "layer")


def test_a_row_of_zeros_has_a_finite_gradient(backend):
    grad, x, *rest = operands(backend, 9, 40)
    x[3] = 0
    check([grad, x, *rest])


@each_norm
def test_frozen_weights_change_nothing_of_xs_gradient(backend, norm):
    tensors = operands(backend, 9, 40)
    of_x, *absent = gradients(tensors, norm, of_weights=False)
    assert absent == [None, None]
    assert_same(of_x, gradients(tensors, norm)[0])


@each_norm
@pytest.mark.parametrize("bad", [NAN, INF])
@pytest.mark.parametrize("which", [0, 1], ids=["grad", "x"])
def test_a_non_finite_value_reaches_its_own_row_and_the_weight(backend, norm, bad, which):
    tensors = operands(backend, 9, 40)
    tensors[which][3, 39] = bad
    of_x, of_weight, _ = gradients(tensors, norm)
    assert (~of_x.isfinite()).sum(1).tolist() == [40 * (row == 3) for row in range(9)]
    assert not of_weight[39].isfinite()


@each_norm
@pytest.mark.parametrize("shape", [(0, 40), (2, 0, 40), (3, 0)], ids=str)
def test_empty(backend, norm, shape):
    of_x, of_weight, _ = gradients(operands(backend, *shape), norm)
    assert (of_x.shape, of_weight.tolist()) == (shape, [0] * shape[-1])


@with_kernels
def test_the_same_bits_on_every_run(backend):
    tensors = operands(backend, 50 if backend.name == "gfx942" else 5000, 1100)
    assert_same_on_every_run(backend, lambda: gradients(tensors, "layer"))


@with_kernels
def test_token_counts_share_a_plan(backend, plans, launches):
    for shape in ((2, 7), (3, 5), (4, 6)):
        check(operands(backend, *shape, 40))
    assert len(plans) == 1
    assert launches == ["norm_gradients", "sum_columns"] * 3


@pytest.mark.parametrize("target", UNPROVEN, ids=lambda target: target.arch)
@settings(max_examples=20)
@given(
    st.sampled_from([1, 197, 1100, 4096]),
    st.tuples(*[st.sampled_from(INPUT_DTYPES)] * 3),
    st.sampled_from(["rms", "layer"]),
    st.tuples(st.booleans(), st.booleans()),
)
def test_the_first_check_runs_the_calls_kernels(target, cols, dtypes, norm, flags):
    shapes = (2, 999, cols), (2, 999, cols), (cols,)
    tensors = [torch.empty(s, dtype=d, device="meta") for s, d in zip(shapes, dtypes, strict=True)]
    assert_first_check_covers(norm_gradients, (*tensors, None, norm, 1e-6, *flags), target)


@pytest.mark.heavy
@unemulated
@pytest.mark.parametrize(("norm", "of_weights"), [("layer", True), ("rms", False)])
def test_opcheck(backend, norm, of_weights):
    tensors = [t.transpose(0, -1).contiguous().transpose(0, -1) for t in operands(backend, 3, 40)]
    assert_passes_opcheck(norm_gradients, (*tensors, norm, EPS, False, of_weights))
