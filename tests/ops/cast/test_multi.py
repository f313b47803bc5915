"""`multi_cast_transpose` against single calls, on every backend."""

import pytest
import torch

import twin8
from tests.support import assert_same, codes
from twin8.ops import checks

pytestmark = pytest.mark.thinned

SHAPES = [(64, 400), (256, 128), (256, 128), (1, 1), (43, 1), (0, 8), (3, 5, 43), (43,), ()]


def assert_equal_to_single_calls(pairs, xs, scales=None, **options):
    assert len(pairs) == len(xs)
    for i, (x, pair) in enumerate(zip(xs, pairs, strict=True)):
        singly = twin8.cast_transpose(x, scale=scales and scales[i], **options)
        for got, expected in zip(pair, singly, strict=True):
            assert (got.dtype, got.scaling) == (expected.dtype, expected.scaling)
            assert got.data.is_contiguous()
            assert got.data.data_ptr() % 16 == got.scale.data_ptr() % 16 == 0
            assert torch.equal(codes(got), codes(expected))
            assert_same(got.scale, expected.scale)


@pytest.mark.parametrize("scaling", ["tensor", "row", (1, 128), (128, 128), (3, 20)], ids=str)
def test_mixed_shapes(backend, scaling):
    xs = [backend.randn(*shape, seed=i) * 2**i for i, shape in enumerate(SHAPES)]
    xs.append(xs[0].T)
    pairs = twin8.multi_cast_transpose(iter(xs), scaling=scaling)
    assert_equal_to_single_calls(pairs, xs, scaling=scaling)


def test_mixed_dtypes_and_views(backend):
    x = backend.randn(128, 256)
    xs = [x, x.float() * 3, x[:, 1:], x.view(4, 32, -1)[:, :7], torch.nn.Parameter(x.half())]
    assert_equal_to_single_calls(twin8.multi_cast_transpose(xs, "e5m2"), xs, fmt="e5m2")


@pytest.mark.parametrize("as_tensors", [False, True])
def test_each_has_its_own_scale_and_amax(backend, as_tensors):
    xs = [backend.randn(*shape, seed=i) for i, shape in enumerate(SHAPES)]
    scales, amaxes = [0.001 * (i + 1) for i in range(len(xs))], backend.tensor([0] * len(xs))
    state = (backend.tensor(scales), amaxes) if as_tensors else (scales, list(amaxes))
    pairs = twin8.multi_cast_transpose(xs, scale=state[0], amax=state[1])
    assert_equal_to_single_calls(pairs, xs, scales)
    assert amaxes.tolist() == [x.abs().max().item() if x.numel() else 0 for x in xs]


def test_many_tensors_take_few_launches(backend, launches):
    xs = [backend.randn(5, 7, seed=i) * (i + 1) for i in range(150)]
    pairs = twin8.multi_cast_transpose(xs)
    batches = 0 if backend.name == "reference" else 10 if backend.fnuz else 3
    assert launches == ["clear"] * bool(batches) + ["batch"] * 2 * batches
    assert_equal_to_single_calls(pairs, xs)


def test_no_tensors(backend):
    assert twin8.multi_cast_transpose([]) == []


def test_a_repeated_call_notices_whatever_has_changed(backend):
    x, flat = backend.randn(128, 128), backend.randn(128 * 128 + 1, seed=1)
    others = [x, x * 2, x.T, x.half(), x[:64], flat[1:].view(128, 128), torch._neg_view(x), x]
    for other in others:
        for _ in range(2):
            assert_equal_to_single_calls(twin8.multi_cast_transpose([x, other]), [x, other])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_repeated_call_still_refuses_wrong_entries(backend):
    x, y = backend.randn(8, 8), backend.randn(8, 8)
    scale, first, second = map(backend.tensor, (1.0, 0.0, 0.0))
    twin8.multi_cast_transpose([x, y], scale=[scale, scale], amax=[first, second])
    for other, amax, message in (
        (None, second, r"xs\[1\] must be a float32"),
        (y.to("meta"), second, r"xs\[1\] is on meta"),
        (torch.nested.nested_tensor(list(y)), second, r"xs\[1\] must be a dense"),
        (y, second.double(), r"amax\[1\] must be a float32"),
        (y, scale.view(()), "amax and scale must be two tensors"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            twin8.multi_cast_transpose([x, other], scale=[scale, scale], amax=[first, amax])


def test_a_repeated_call_skips_the_checks_unless_it_has_a_subclass(backend, monkeypatch):
    class Marked(torch.Tensor):
        pass

    x, checked, check = backend.randn(8, 8), [], checks.check_input
    for xs, is_checked in ([x, x], backend.name == "reference"), ([x, x.as_subclass(Marked)], True):
        twin8.multi_cast_transpose(xs)
        with monkeypatch.context() as patch:
            patch.setattr(checks, "check_input", lambda *a: checked.append(a) or check(*a))
            (q, _), _ = twin8.multi_cast_transpose(xs)
        assert type(q.data) is type(xs[1])
        assert bool(checked) == is_checked
        checked.clear()
