"""The fused casts against PyTorch's own layers and autograd in float64, on every backend."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import twin8
from tests.support import INF, NAN, assert_same

pytestmark = pytest.mark.thinned

ACTS = {
    # F.gelu's 1 + tanh cancels in the far tail, even in float64.
    "gelu": lambda x: x * torch.sigmoid(2 * (2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)),
    "silu": F.silu,
    "relu": F.relu,
    None: lambda x: x,
}
OPS = {
    "dbias": ("dbias", None),
    "dgelu": ("dbias", "gelu"),
    "dglu": ("dglu", "silu"),
    "glu": ("glu", "silu"),
    "rms": ("rms", None),
    "layer": ("layer", None),
}
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)
SHAPES = [(64, 400), (768, 2816), (1, 1), (1, 43), (43, 1), (43, 43)]


def gated(act, both):
    gate, up = both.chunk(2, -1)
    return ACTS[act](gate) * up


def fused(op, x, wide, other, transpose=True, **options):
    """twin8's results and the value in float64. `wide` is twice as wide as `x` and `other`."""
    kind, act = op
    x64, wide64, other64 = (t.cpu().double().requires_grad_() for t in (x, wide, other))
    if kind == "dbias":
        results = twin8.cast_transpose_dbias(x, act=act, act_input=act and other, **options)
        return results, torch.autograd.grad(ACTS[act](other64), other64, x64)[0].detach()
    if kind == "dglu":
        results = twin8.cast_transpose_dglu(x, wide, act=act, **options)
        return results, torch.autograd.grad(gated(act, wide64), wide64, x64)[0].detach()
    if kind == "glu":
        results = twin8.glu_quantize(wide, act=act, transpose=transpose, **options)
        value = gated(act, wide64)
    else:
        weight, bias = wide.flatten(0, -2)[0].chunk(2)
        bias = bias if kind == "layer" else None
        results = twin8.norm_quantize(x, weight, bias, norm=kind, transpose=transpose, **options)
        value = F.rms_norm(x64, x.shape[-1:], weight.cpu().double(), 1e-6)
        if kind == "layer":
            value = F.layer_norm(
                x64, x.shape[-1:], weight.cpu().double(), bias.cpu().double(), 1e-6
            )
    return results if transpose else (results,), value.detach()


def inputs(backend, *shape, dtype=torch.bfloat16):
    shapes = (shape, (*shape[:-1], 2 * shape[-1]), shape)
    return [backend.randn(*each, dtype=dtype, seed=i) * 1.5 for i, each in enumerate(shapes)]


def each_scale(q):
    ones = torch.ones(q.shape).to(q.dtype)
    return twin8.Fp8Tensor(ones, q.scale.cpu(), q.scaling).dequantize().double()


def steps_from_float64(q, value, limit):
    """Of the codes that q's own scales and exact arithmetic would give."""
    grid = torch.arange(256, dtype=torch.uint8).view(q.dtype).double().nan_to_num(0, 0, 0).unique()
    middles = (grid[1:] + grid[:-1]) / 2
    scaled, got = (value / each_scale(q)).clamp(-limit, limit).contiguous(), q.data.cpu().double()
    place = torch.bucketize(got, middles)
    # A value within fp32's rounding of a tie is a tie.
    ends = (torch.bucketize(scaled + side * 2e-7 * scaled.abs(), middles) for side in (-1, 1))
    return torch.minimum(*((place - end).abs() for end in ends)).masked_fill(got.isnan(), 99)


def check(op, tensors, fmt="e4m3", scaling="tensor", scale=None, transpose=True):
    x, amax = tensors[0], torch.zeros((), device=tensors[0].device)
    options = {"fmt": fmt, "scaling": scaling, "scale": scale, "amax": amax}
    results, value = fused(op, *tensors, transpose, **options)
    stored, matrix = twin8.get_format(fmt, x.device), value.flatten(0, -2)
    assert amax.item() == pytest.approx(value.abs().max().item(), rel=1e-5)
    for q, real in zip(results, (value, matrix.T), strict=False):
        assert (q.shape, q.dtype, q.scaling) == (real.shape, stored.dtype, scaling)
        assert q.data.is_contiguous()
        expected = twin8.quantize(
            real.float().to(x.device), fmt, scaling=scaling, scale=scale
        ).scale
        torch.testing.assert_close(q.scale, expected, rtol=2e-5, atol=1e-6 * expected.max().item())
        steps = steps_from_float64(q, real, stored.max)
        assert steps.max() <= 1
        assert steps.sum() <= 0.001 * steps.numel()
    if op[0] == "dbias":
        rounding = torch.finfo(x.dtype).eps / 2 * matrix.sum(0).abs() + 2e-7 * matrix.abs().sum(0)
        assert results[2].dtype == x.dtype
        assert ((results[2].cpu() - matrix.sum(0)).abs() <= rounding + 3e-8).all()
    return results


@each_op
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shape(backend, op, shape):
    check(op, inputs(backend, *shape))


@each_op
@pytest.mark.parametrize("scaling", ["row", (1, 128), (128, 128), (3, 20)], ids=str)
@pytest.mark.parametrize("shape", [(256, 256), (131, 204)], ids=str)
def test_scaling(backend, op, shape, scaling):
    check(op, inputs(backend, *shape), scaling=scaling)


@each_op
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_given_scale_and_each_dtype(backend, op, dtype):
    fmt, scale = ("e5m2", 1e-4) if op[0].startswith("d") else ("e4m3", 0.01)
    check(op, inputs(backend, 2, 64, 384, dtype=dtype), fmt, scale=scale)


@pytest.mark.parametrize("op", ["glu", "rms", "layer"])
@pytest.mark.parametrize("scaling", ["tensor", "row", (1, 128), (128, 128)], ids=str)
def test_without_the_transpose(backend, op, scaling):
    assert len(check(OPS[op], inputs(backend, 43, 400), scaling=scaling, transpose=False)) == 1


@pytest.mark.parametrize("op", ["glu", "layer"])
@pytest.mark.parametrize("cols", [4096, 28672, 40001])
def test_long_rows(backend, op, cols):
    check(OPS[op], inputs(backend, 3, cols), scaling="row", transpose=False)


@pytest.mark.parametrize("kind", ["dbias", "dglu", "glu"])
@pytest.mark.parametrize("act", ACTS)
def test_activation(backend, kind, act):
    check((kind, act), [each * 2 for each in inputs(backend, 128, 128)], "e5m2")


@each_op
@pytest.mark.parametrize("view", ["transposed", "misaligned", "heads", "repeated"])
def test_views(backend, op, view):
    def viewed(x):
        return {
            "transposed": lambda: x.T.contiguous().T,
            "misaligned": lambda: F.pad(x, (1, 2))[:, 1:-2],
            "heads": lambda: x.view(4, 32, -1).transpose(0, 1),
            "repeated": lambda: x[:1].expand_as(x),
        }[view]()

    x, wide, other = map(viewed, inputs(backend, 128, 128))
    check(op, (x, wide, other))
    check(op, (x.contiguous(), wide, other))


@settings(max_examples=25)
@given(op=st.sampled_from(list(OPS)), rows=st.integers(1, 200), cols=st.integers(44, 200))
def test_any_size(backend, op, rows, cols):
    check(OPS[op], inputs(backend, rows, cols))


def test_gelus_derivative(backend):
    x = backend.tensor([[-3e38, -40, -14, -1, 0, 1, 12, 40, 3e38]])
    dbias = twin8.cast_transpose_dbias(torch.ones_like(x), act="gelu", act_input=x)[2]
    assert dbias.tolist() == pytest.approx([0, 0, 0, -0.082964, 0.5, 1.082964, 1, 1, 1], abs=1e-6)


def test_the_gelu_here_is_pytorchs():
    x = torch.linspace(-5, 5, 101, dtype=torch.float64)
    torch.testing.assert_close(ACTS["gelu"](x), F.gelu(x, approximate="tanh"))


@pytest.mark.parametrize("op", [*OPS.values(), ("dbias", "relu"), ("glu", "relu")], ids=str)
@pytest.mark.parametrize("special", [NAN, INF])
def test_a_non_finite_input_is_never_swallowed(backend, op, special):
    (x, wide, other), amax = inputs(backend, 43, 43), backend.tensor(0)
    x[5, 7] = wide[5, 7] = special
    other[5, 7] = -1  # where ReLU's derivative is zero
    (q, qt, *_), _ = fused(op, x, wide, other, scale=1.0, amax=amax)
    assert not amax.isfinite()
    assert q.dequantize()[5, 7].isnan()
    assert qt.dequantize()[7, 5].isnan()


def test_dbias_is_summed_before_scaling_and_narrowed_once(backend):
    grad = backend.tensor([[60000, 1]] * 600 + [[-60000, 1]] * 599, torch.float16)
    assert twin8.cast_transpose_dbias(grad, scale=1e-3)[2].tolist() == [60000, 1199]


def test_dbias_loses_nothing_between_tiles(backend):
    grad = backend.tensor([[0] * 16] * (128 * 33))
    grad[0], grad[128], grad[128 * 32] = 2**24, -(2**24), 1
    assert twin8.cast_transpose_dbias(grad)[2].tolist() == [1] * 16


def test_dbias_is_the_same_on_every_run(backend):
    grad, _, act_input = inputs(backend, 1000, 130, dtype=torch.float32)
    runs = [twin8.cast_transpose_dbias(grad, act="gelu", act_input=act_input)[2] for _ in range(3)]
    if backend.name in ("gfx942", "sm_90"):
        with twin8.emulate(backend.name, reverse_lanes=True):
            runs.append(twin8.cast_transpose_dbias(grad, act="gelu", act_input=act_input)[2])
    assert all(torch.equal(run, runs[0]) for run in runs)


def test_layer_norm_of_rows_far_from_zero(backend):
    x, wide, other = inputs(backend, 64, 400, dtype=torch.float32)
    check(OPS["layer"], (x + 100, wide, other))


def test_weight_and_bias_may_be_views_of_other_dtypes(backend):
    x, both = backend.randn(43, 400), backend.randn(801)
    weight, bias = both[1::2], both[1:401]
    expected = twin8.norm_quantize(x, weight.clone(), bias.clone(), norm="layer")
    for vectors in ((weight, bias), (weight.float(), bias), (weight.float(), bias.float())):
        q = twin8.norm_quantize(x, *map(torch.nn.Parameter, vectors), norm="layer")
        assert_same(q.dequantize(), expected.dequantize())


@pytest.mark.parametrize("shape", [(0, 16), (16, 0)], ids=str)
def test_empty(backend, shape):
    x, wide, _ = inputs(backend, *shape)
    q, qt, dbias = twin8.cast_transpose_dbias(x, act="gelu", act_input=x)
    assert (q.shape, qt.shape, dbias.tolist()) == (shape, shape[::-1], [0] * shape[1])
    assert twin8.cast_transpose_dglu(x, wide)[0].shape == wide.shape
    assert twin8.glu_quantize(wide, scaling="row").shape == shape
    assert twin8.norm_quantize(x, backend.randn(shape[1])).scale > 0
