"""`linear` against float64 on the same FP8 operands, on every backend and by every kernel there."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import twin8
from tests.ops.gemm.support import (
    BF16,
    F16,
    F32,
    OF_WGRAD,
    SCALINGS,
    any_linear,
    kernels,
    ones,
    operands,
    own_families,
    tiles_of,
    with_strided_scales,
)
from tests.support import (
    INF,
    NAN,
    assert_gemm,
    exact_gemm,
    in_float64,
)
from twin8.common.formats import ENCODINGS

pytestmark = pytest.mark.thinned


@pytest.mark.parametrize("scalings", SCALINGS, ids=str)
def test_scalings(backend, scalings):
    x, w = operands(backend, 150, 272, 400, scalings)
    for kernel in kernels(backend):
        assert_gemm(twin8.linear(x, w, out_dtype=F32, kernel=kernel), exact_gemm(x, w))


@pytest.mark.parametrize("fmts", list(itertools.product(("e4m3", "e5m2"), repeat=2)), ids=str)
def test_formats(backend, fmts):
    x, w = operands(backend, 40, 48, 160, fmts=fmts)
    for kernel in kernels(backend):
        y = twin8.linear(x, w, kernel=kernel)
        assert y.dtype == BF16
        assert_gemm(y, exact_gemm(x, w))


@pytest.mark.parametrize(
    ("act", "bias_dtype", "out_dtype"),
    [(None, BF16, BF16), ("relu", F32, F16), ("gelu", F16, F32), ("silu", BF16, BF16)],
)
def test_bias_and_activation(backend, act, bias_dtype, out_dtype):
    x, w = operands(backend, 70, 144, 256)
    bias = backend.randn(144, dtype=bias_dtype)
    for kernel in kernels(backend):
        y = twin8.linear(x, w, bias, act=act, out_dtype=out_dtype, kernel=kernel)
        assert y.dtype == out_dtype
        assert_gemm(y, exact_gemm(x, w, bias, act))


@pytest.mark.parametrize("scalings", [("row", "row"), ((1, 128), (128, 128))], ids=str)
@pytest.mark.parametrize("split", ["split1", "split3"])
def test_every_portable_tile(backend, scalings, split):
    if "portable" not in own_families(backend):
        pytest.skip("no tiles here")
    x, w = operands(backend, 131, 259, 528, scalings)
    bias = backend.randn(259)
    for tile in tiles_of("portable"):
        kernel = f"portable-{tile.rows}x{tile.cols}-{split}-panel2"
        y = twin8.linear(x, w, bias, act="relu", out_dtype=F32, kernel=kernel)
        assert_gemm(y, exact_gemm(x, w, bias, "relu"))


@settings(max_examples=12)
@given(
    shape=st.tuples(st.integers(1, 150), st.integers(1, 150), st.integers(1, 400)),
    scalings=st.sampled_from([SCALINGS[1], SCALINGS[4]]),
)
def test_any_shape(backend, shape, scalings):
    x, w = operands(backend, *shape, scalings)
    for kernel in kernels(backend):
        y = twin8.linear(x, w, out_dtype=F32, kernel=kernel)
        torch.testing.assert_close(y.double(), exact_gemm(x, w), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize(("m", "k"), list(itertools.product((1, 257), (17, 1368))))
def test_odd_sizes_sum_exactly(backend, m, k):
    for kernel in kernels(backend):
        y = twin8.linear(ones(backend, m, k), ones(backend, 3, k), out_dtype=F32, kernel=kernel)
        assert y.tolist() == [[k] * 3] * m


@pytest.mark.parametrize("scalings", [SCALINGS[0], SCALINGS[1], SCALINGS[4]], ids=str)
def test_long_positive_sums(backend, scalings):
    reals = (backend.randn(rows, 16384, seed=rows).abs() for rows in (16, 32))
    x, w = (twin8.quantize(real, scaling=how) for real, how in zip(reals, scalings, strict=True))
    unsplit = [f"{family}-split1" for family in own_families(backend) if tiles_of(family)[0].rows]
    for kernel in kernels(backend) + unsplit:
        assert_gemm(twin8.linear(x, w, out_dtype=F32, kernel=kernel), exact_gemm(x, w), 1e-3)


def test_accumulators_are_narrowed_once(backend):
    """Before its scale, each sum is far beyond fp16."""
    x = twin8.quantize(backend.tensor([[8.0] * 4096]), scaling="row")
    w = twin8.quantize(backend.tensor([[2**-5] * 4096] * 8), scaling="row")
    for kernel in kernels(backend):
        assert twin8.linear(x, w, out_dtype=F16, kernel=kernel).tolist() == [[1024] * 8]


def test_fast_accumulation_is_close_on_ordinary_data(backend):
    x, w = operands(backend, 40, 48, 1024)
    for kernel in kernels(backend):
        y = twin8.linear(x, w, out_dtype=F32, fast_accum=True, kernel=kernel)
        assert_gemm(y, exact_gemm(x, w), 2e-3)


@pytest.mark.parametrize("scalings", [SCALINGS[1], SCALINGS[4]], ids=str)
def test_leading_dimensions(backend, scalings):
    _, w = operands(backend, 1, 48, 160, scalings)
    for shape in ((160,), (2, 5, 160), (2, 1, 3, 160)):
        x = twin8.quantize(backend.randn(*shape), scaling=scalings[0])
        for kernel in kernels(backend):
            assert_gemm(twin8.linear(x, w, kernel=kernel), exact_gemm(x, w))


def test_views_equal_their_dense_copies(backend):
    x, w = operands(backend, 48, 64, 352)
    bias = backend.randn(64)

    def view(q, of):
        return twin8.Fp8Tensor(of(q.data)[..., :160], of(q.scale.expand(q.shape))[..., :1], "row")

    def dense(q):
        data = q.data.view(torch.uint8).contiguous().view(q.dtype)
        return twin8.Fp8Tensor(data, q.scale.contiguous(), "row")

    ways = [
        lambda t: t[:16],
        lambda t: t[::2][:16],
        lambda t: t[:16, 1:],
        lambda t: t[:1].expand(16, -1),
        lambda t: t.T.contiguous().T[:16],
    ]
    cases = [(view(x, way), view(w, way), bias[1::2][:16]) for way in ways]
    cases.append(
        (view(x, lambda t: t.unflatten(0, (4, 12))[:, :5]), cases[0][1], bias[:1].expand(16))
    )
    for (x_view, w_view, bias_view), kernel in itertools.product(cases, own_families(backend)):
        got = twin8.linear(x_view, w_view, bias_view, kernel=kernel)
        copies = dense(x_view), dense(w_view), bias_view.contiguous()
        assert torch.equal(got, twin8.linear(*copies, kernel=kernel))
        assert_gemm(twin8.linear(x_view, w_view, bias_view), exact_gemm(*copies))


def test_block_scales_may_be_strided(backend):
    x, w = operands(backend, 20, 260, 300, SCALINGS[4])
    flipped = (twin8.Fp8Tensor(q.data, q.scale.T.contiguous().T, q.scaling) for q in (x, w))
    assert torch.equal(twin8.linear(*flipped), twin8.linear(x, w))


@pytest.mark.parametrize("split", ["split1", "split3"])
def test_blocks_of_one_row_in_both_operands_on_every_portable_tile(backend, split):
    if "portable" not in own_families(backend):
        pytest.skip("no tiles here")
    x, w = operands(backend, 131, 259, 528, OF_WGRAD)
    for tile in tiles_of("portable"):
        y = any_linear(x, w, kernel=f"portable-{tile.rows}x{tile.cols}-{split}-panel2")
        assert_gemm(y, exact_gemm(x, w))


@settings(max_examples=8)
@given(st.tuples(st.integers(1, 150), st.integers(1, 150), st.integers(1, 400)), st.booleans())
def test_blocks_of_one_row_in_any_shape(backend, shape, over_tokens):
    x, w = operands(backend, *shape, OF_WGRAD)
    for kernel in kernels(backend):
        options = {"kernel": kernel, "over_tokens": over_tokens}
        y = any_linear(x, w, **options)
        torch.testing.assert_close(y.double(), exact_gemm(x, w), rtol=1e-3, atol=1e-2)
        assert torch.equal(any_linear(*map(with_strided_scales, (x, w)), **options), y)


def test_a_nan_in_a_block_of_one_row_reaches_its_own_column_alone(backend):
    (x, _), real = operands(backend, 20, 1, 300, OF_WGRAD), backend.randn(35, 300)
    real[34, 299] = NAN
    for kernel in kernels(backend):
        y = any_linear(x, twin8.quantize(real, scaling=(1, 128)), kernel=kernel)
        assert y.isnan().sum(0).tolist() == [0] * 34 + [20]


def test_the_other_vendors_encoding_is_recoded(backend):
    x, w = operands(backend, 20, 32, 144, fmts=("e5m2", "e4m3"))
    other_x, other_w = (q.recode(ENCODINGS[q.dtype].twin) for q in (x, w))
    for pair in ((other_x, w), (x, other_w), (other_x, other_w)):
        assert torch.equal(twin8.linear(*pair), twin8.linear(x, w))


@pytest.mark.parametrize("bad", [NAN, INF])
def test_a_non_finite_input_reaches_its_own_row_alone(backend, bad):
    real, (_, w) = backend.randn(20, 144), operands(backend, 1, 32, 144)
    real[3, 143] = bad
    x = twin8.quantize(real, scale=0.01)
    for kernel in kernels(backend):
        y = twin8.linear(x, w, act="relu", kernel=kernel)
        assert y.isnan().sum(1).tolist() == [32 * (row == 3) for row in range(20)]


def test_empty_gemms(backend):
    bias = backend.randn(32).requires_grad_()
    x = backend.randn(0, 16).requires_grad_()
    y = twin8.linear(x, operands(backend, 1, 32, 16)[1], bias)
    y.sum().backward()
    assert (y.shape, x.grad.shape, bias.grad.tolist()) == ((0, 32), (0, 16), [0] * 32)
    for scalings in SCALINGS:
        y = twin8.linear(*operands(backend, 3, 32, 0, scalings), bias.detach(), act="relu")
        assert torch.equal(y, bias.relu().expand(3, 32))
        assert twin8.linear(*operands(backend, 3, 0, 16, scalings)).shape == (3, 0)


@pytest.mark.parametrize(("scaling", "x_scaling"), [("tensor", "row"), ((128, 128), (1, 128))])
def test_a_float_x_is_quantized(backend, scaling, x_scaling):
    x, w = (
        backend.randn(2, 9, 272, dtype=F16),
        twin8.quantize(backend.randn(40, 272), scaling=scaling),
    )
    expected = twin8.linear(twin8.quantize(x, scaling=x_scaling), w, out_dtype=F16)
    with torch.autocast(backend.device.type, torch.bfloat16):
        assert torch.equal(twin8.linear(x, w), expected)


@pytest.mark.parametrize("act", [None, "gelu"])
def test_gradients_reach_x_and_bias(backend, act):
    (_, w), grad = operands(backend, 1, 48, 160), backend.randn(2, 5, 48, dtype=F32)
    x, bias = (backend.randn(*s, dtype=F32).requires_grad_() for s in ((2, 5, 160), (48,)))
    twin8.linear(x, w, bias, act=act).backward(grad)

    exact_bias = bias.detach().double().expand(2, 5, 48).clone().requires_grad_()
    before = exact_gemm(twin8.quantize(x, scaling="row"), w) + exact_bias
    after = torch.nn.functional.gelu(before, approximate="tanh") if act else before
    after.backward(grad.double())
    assert_gemm(x.grad, exact_bias.grad @ in_float64(w), 1e-3)
    assert_gemm(bias.grad, exact_bias.grad.sum((0, 1)), 1e-3)


def test_a_result_may_be_written_to(backend):
    (_, w), residual = operands(backend, 1, 48, 160), backend.randn(48).requires_grad_()
    has_vendor = backend.name == "gpu" and "portable" in own_families(backend)
    for kernel, tokens, tracked in itertools.product(
        kernels(backend) + ["vendor"] * has_vendor, (0, 3), (False, True)
    ):
        y = twin8.linear(backend.randn(2, tokens, 160).requires_grad_(tracked), w, kernel=kernel)
        y += residual
        assert torch.autograd.grad(y.sum(), residual)[0].tolist() == [2 * tokens] * 48


def test_scales_far_apart_do_not_overflow(backend):
    large, small = (
        twin8.quantize(backend.tensor([[v] * 128]), scaling="row") for v in (1e35, 1e-20)
    )
    for kernel, pair in itertools.product(own_families(backend), ((large, small), (small, large))):
        y = twin8.linear(*pair, out_dtype=F32, kernel=kernel)
        assert y.item() == pytest.approx(1.28e17, rel=1e-5)
