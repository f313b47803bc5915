"""The fused casts against PyTorch's own layers and autograd in float64, on every backend."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import twin8
from tests.nn.support import unemulated
from tests.ops.cast.support import layer_arguments
from tests.ops.support import assert_passes_opcheck, assert_rounded_once
from tests.runtime.support import with_kernels
from tests.support import INF, INPUT_DTYPES, NAN, assert_same, codes
from twin8.common.tensor import block_of
from twin8.ops.cast import reference
from twin8.ops.cast.op import layer_cast

pytestmark = pytest.mark.thinned

BF16, F16, F32 = INPUT_DTYPES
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


def assert_is_cast_of(q, real, fmt="e4m3", scale=None):
    assert q.data.is_contiguous()
    stored, given = twin8.get_format(fmt, q.device), scale and torch.tensor(scale)
    _, expected = reference.quantize(real.float(), stored, given, None, block_of(q.scaling))
    torch.testing.assert_close(
        q.scale.cpu(), expected, rtol=2e-5, atol=1e-6 * expected.max().item()
    )
    steps = steps_from_float64(q, real, stored.max)
    assert steps.max() <= 1
    assert steps.sum() <= 0.001 * steps.numel()


def check(op, tensors, fmt="e4m3", scaling="tensor", scale=None, transpose=True):
    x, amax = tensors[0], torch.zeros((), device=tensors[0].device)
    options = {"fmt": fmt, "scaling": scaling, "scale": scale, "amax": amax}
    results, value = fused(op, *tensors, transpose, **options)
    stored, matrix = twin8.get_format(fmt, x.device), value.flatten(0, -2)
    assert amax.item() == pytest.approx(value.abs().max().item(), rel=1e-5)
    for q, real in zip(results, (value, matrix.T), strict=False):
        assert (q.shape, q.dtype, q.scaling) == (real.shape, stored.dtype, scaling)
        assert_is_cast_of(q, real, fmt, scale)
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


def as_a_layer(x, scaling="tensor", **given):
    """q, qt or None, and the sum."""
    dtype = twin8.get_format("e4m3", x.device).dtype
    arguments = layer_arguments(x, dtype, block=block_of(scaling), **given)
    q, q_scale, qt, qt_scale, _, total = layer_cast(*arguments)
    flipped = qt is not None and (qt, q_scale if qt_scale is None else qt_scale)
    return (
        twin8.Fp8Tensor(q, q_scale, scaling),
        flipped and twin8.Fp8Tensor(*flipped, scaling),
        total,
    )


def rms_in_float64(x, weight, zero_centred=False):
    return F.rms_norm(x.double().cpu(), x.shape[-1:], weight.double().cpu() + zero_centred, 1e-6)


def check_residual(x, branch, weight, scaling="row", scale=None, **given):
    """The norm is of the rounded sum."""
    given |= {"kind": "rms", "weight": weight, "branch": branch}
    q, qt, total = as_a_layer(x, scaling, scale=scale and x.new_tensor(scale, dtype=F32), **given)
    assert_same(total, (x.float() + branch.float()).to(x.dtype))
    value = rms_in_float64(total, weight, given.get("zero_centred", False))
    assert_is_cast_of(q, value, scale=scale)
    if qt:
        padding = -len(value.flatten(0, -2)) % 128 * given.get("padded", False)
        assert_is_cast_of(qt, F.pad(value.flatten(0, -2).T, (0, padding)), scale=scale)


def residual_inputs(backend, *shape, dtypes=(BF16, BF16)):
    x, branch = (backend.randn(*shape, dtype=each, seed=i) for i, each in enumerate(dtypes))
    return x, branch, backend.randn(shape[-1], dtype=dtypes[0], seed=2)


@pytest.mark.parametrize(
    ("scaling", "scale", "transpose"),
    [
        ("row", None, False),
        ("row", None, True),
        ("tensor", None, True),
        ("tensor", 0.02, True),
        ((1, 128), None, True),
    ],
    ids=str,
)
def test_a_norm_behind_a_residual(backend, scaling, scale, transpose):
    tensors = residual_inputs(backend, 3, 45, 264)
    check_residual(*tensors, scaling, scale, transpose=transpose, padded=transpose)


@pytest.mark.parametrize(
    ("cols", "dtypes"),
    [(197, (BF16, BF16)), (4104, (F32, BF16)), (264, (F16, F32)), (40008, (BF16, BF16))],
    ids=str,
)
def test_a_zero_centred_norm_of_any_width_and_dtype(backend, cols, dtypes):
    check_residual(*residual_inputs(backend, 5, cols, dtypes=dtypes), zero_centred=True)


@settings(max_examples=10)
@given(st.integers(1, 70), st.sampled_from(["x", "branch"]), st.integers(0, 3))
def test_a_residual_of_any_rows_and_layout(backend, rows, which, view):
    tensors = list(residual_inputs(backend, rows, 264))
    t = tensors[which == "branch"]
    views = t, t.T.contiguous().T, F.pad(t, (1, 2))[:, 1:-2], t[:1].expand_as(t)
    tensors[which == "branch"] = views[view]
    check_residual(*tensors)


@pytest.mark.parametrize("special", [NAN, INF])
def test_a_non_finite_branch_reaches_its_own_row(backend, special):
    x, branch, weight = residual_inputs(backend, 9, 264)
    branch[5, 263] = special
    q, _, total = as_a_layer(x, "row", kind="rms", weight=weight, branch=branch)
    assert (~total.isfinite()).nonzero().tolist() == [[5, 263]]
    assert q.dequantize().isnan().any(1).nonzero().tolist() == [[5]]


@with_kernels
def test_a_residual_needs_one_plan_and_no_kernel_of_its_own(backend, plans, launches):
    for rows in (33, 48, 41):
        x, branch, weight = residual_inputs(backend, rows, 264)
        as_a_layer(x, "row", kind="rms", weight=weight, branch=branch)
    assert [len(plan.steps) for plan in plans] == [1]
    assert launches == ["cast_rows"] * 3


def unscaled(kind, x, wide, other, dtype):
    """The result and its value in float64."""
    weight, x64, wide64 = other.flatten(0, -2).sum(0), x.double().cpu(), wide.double().cpu()
    if kind == "rms":
        given = {"weight": weight, "branch": other, "zero_centred": True}
        value = rms_in_float64(x + other, weight, True)
    elif kind == "glu":
        x, given, value = wide, {"act": "silu"}, gated("silu", wide64)
    else:
        given = {"act": "silu", "act_input": wide}
        (value,) = torch.autograd.grad(gated("silu", wide64.requires_grad_()), wide64, x64)
    return layer_cast(*layer_arguments(x, dtype, kind=kind, **given))[0], value


@pytest.mark.parametrize("kind", ["rms", "glu", "dglu"])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 67, 256), BF16), ((43, 133), BF16), ((43, 133), F32)], ids=str
)
def test_a_result_that_is_not_fp8(backend, kind, shape, dtype):
    got, value = unscaled(kind, *inputs(backend, *shape), dtype)
    assert got.dtype == dtype
    assert_rounded_once(got, value)


@pytest.mark.parametrize("kind", ["rms", "glu", "dglu"])
def test_a_nan_stays_in_a_result_that_is_not_fp8(backend, kind):
    x, wide, other = inputs(backend, 43, 133)
    x[5, 132] = wide[5, 132] = NAN
    got, value = unscaled(kind, x, wide, other, BF16)
    assert got[5, 132].isnan()
    assert torch.equal(got.isnan().cpu(), value.isnan())


def check_joined(parts, scaling="row", dim=0, transpose=False):
    """Bit for bit what their concatenation gives."""
    got = as_a_layer(parts[0], scaling, joined=parts[1:], join_dim=dim, transpose=transpose)
    whole = torch.cat([each.float().cpu() for each in parts], dim)
    fmt = twin8.get_format("e4m3", parts[0].device)
    for q, real in zip(got[: 1 + transpose], (whole, whole.T), strict=False):
        expected, scale = reference.quantize(real, fmt, None, None, block_of(scaling))
        assert torch.equal(codes(q), codes(expected))
        assert_same(q.scale, scale)


def weights(backend, heights, cols):
    return [backend.randn(rows, cols, seed=i) * (1 + i) for i, rows in enumerate(heights)]


@pytest.mark.parametrize("scaling", ["tensor", "row", (128, 128)], ids=str)
@pytest.mark.parametrize(("heights", "cols"), [((200, 24, 48), 256), ((67, 70), 133)], ids=str)
def test_joined_weights(backend, scaling, heights, cols):
    """With their transpose, and transposed, as dgrad casts them again."""
    parts = weights(backend, heights, cols)
    check_joined(parts, scaling, transpose=True)
    check_joined([each.T for each in parts], scaling, dim=1)


@settings(max_examples=10)
@given(st.tuples(*[st.integers(1, 90)] * 3))
def test_joined_weights_of_any_heights(backend, heights):
    check_joined(weights(backend, heights, 40))


def test_joined_weights_that_are_not_alike(backend):
    first, second, third = weights(backend, (5, 9, 7), 40)
    for odd in (second.float() / 3, second.T.contiguous().T, F.pad(second, (1, 2))[:, 1:-2]):
        check_joined([first, odd, third])
    check_joined([first, first, first])


def test_a_nan_in_a_joined_weight_reaches_its_own_row(backend):
    first, *others = weights(backend, (5, 9, 7), 40)
    others[1][0, 39] = NAN
    q, *_ = as_a_layer(first, "row", joined=others)
    assert q.dequantize().isnan().any(1).nonzero().tolist() == [[14]]


def test_a_layers_casts_of_nothing(backend):
    x, branch, weight = residual_inputs(backend, 0, 16)
    q, qt, total = as_a_layer(x, "row", kind="rms", weight=weight, branch=branch, transpose=True)
    assert (q.shape, qt.shape, total.shape) == ((0, 16), (16, 0), (0, 16))
    assert unscaled("dglu", *inputs(backend, 0, 16), BF16)[0].shape == (0, 32)
    check_joined(weights(backend, (0, 5), 40))
    check_joined(weights(backend, (5, 0), 40))


@pytest.mark.heavy
@unemulated
@pytest.mark.parametrize("form", ["joined", "residual", "unscaled"])
def test_opcheck_of_a_layers_casts(backend, form):
    x, branch, weight = residual_inputs(backend, 5, 40)
    given = {"kind": "rms", "weight": weight, "branch": branch}
    if form == "joined":
        given = {"joined": [branch, branch[:3]], "transpose": True, "amax": backend.tensor(0)}
    dtype = F32 if form == "unscaled" else twin8.get_format("e4m3", x.device).dtype
    assert_passes_opcheck(layer_cast, layer_arguments(x, dtype, **given))


@unemulated
def test_a_program_exported_by_an_earlier_release_finds_its_arguments(backend):
    """Its graph gives only those up to amax."""
    x = backend.randn(5, 40)
    expected = twin8.quantize(x, scaling="row")
    plain = None, None, None, None, "plain", None, None, False, None
    q, scale, *_ = torch.ops.twin8.layer_cast(x, *plain, expected.dtype, True, [1, 0], None, None)
    assert torch.equal(codes(q), codes(expected))
    assert_same(scale, expected.scale)
