"""The ops among PyTorch's own machinery, on every backend."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import twin8
from tests.support import assert_same, codes, hex_of

pytestmark = pytest.mark.thinned

OPS = [
    *("quantize", "cast_transpose", "multi_cast_transpose", "dequantize", "update_scales"),
    *("cast_transpose_dbias", "cast_transpose_dglu", "glu_quantize", "norm_quantize"),
]


def layer(x, scale, amax):
    q, qt = twin8.cast_transpose(x * 2, scale=scale, amax=amax)
    return q, qt.dequantize().T + twin8.quantize(x, "e5m2", scale=0.5).dequantize().flatten(0, -2)


def every_other_op(x, weight, state):
    """For `x` of shape [..., 128]."""
    given = {"scale": state.scale, "amax": state.amax}
    q, qt, dbias = twin8.cast_transpose_dbias(x, act="gelu", act_input=x, **given)
    pairs = twin8.multi_cast_transpose([x, x[..., :64]], amax=[state.amax, state.amax])
    results = [
        *(q, qt, *pairs[0], *pairs[1]),
        *twin8.cast_transpose_dglu(x[..., :64], x, scaling="row"),
        *twin8.norm_quantize(x, weight, weight, norm="layer", transpose=True, scaling=(1, 128)),
        twin8.glu_quantize(x, **given),
    ]
    state.update()
    return [dbias, *(result.dequantize() for result in results)]


@pytest.mark.heavy
@pytest.mark.parametrize("op", OPS)
def test_opcheck(backend, op):
    calls = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls[function] = args
            return function(*args, **(kwargs or {}))

    x = backend.randn(2, 16, 128)[:, ::2].requires_grad_()
    with Recorder():
        layer(x, backend.tensor(0.1), backend.tensor(0))
        every_other_op(x, backend.randn(128), twin8.DelayedScaling(device=backend.device))
        twin8.multi_cast_transpose([x, x], scaling="row")  # leaves no unwritten gaps to compare
    assert {f.name()[7:] for f in calls if f.namespace == "twin8"} == set(OPS)
    overload = getattr(torch.ops.twin8, op).default
    assert set(torch.library.opcheck(overload, calls[overload]).values()) == {"SUCCESS"}


@pytest.mark.heavy
def test_fused_casts_and_delayed_scaling_compile_as_one_graph(backend):
    torch.compiler.reset()
    compiler = "inductor" if backend.name == "gpu" else "aot_eager"
    compiled = torch.compile(every_other_op, fullgraph=True, dynamic=True, backend=compiler)
    states = [twin8.DelayedScaling("e5m2", 4, device=backend.device) for _ in range(2)]
    for tokens in (64, 37):
        x, weight = backend.randn(2, tokens, 128), backend.randn(128)
        got, expected = compiled(x, weight, states[0]), every_other_op(x, weight, states[1])
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
        torch.testing.assert_close(*(state.state_dict() for state in states), rtol=0, atol=0)
    assert states[0].history.count_nonzero() == 2


@pytest.mark.heavy
@pytest.mark.parametrize("measured", [False, True])
def test_compiles_as_one_graph_for_any_token_count(backend, measured):
    torch.compiler.reset()
    # Inductor cannot generate code for every FP8 dtype on a CPU; it is the GPU's that users run.
    compiler = "inductor" if backend.name in ("gpu", "reference") else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=compiler)
    for tokens in (64, 37):
        x, scale = backend.randn(2, tokens, 128), None if measured else backend.tensor(0.02)
        amax, expected_amax = backend.tensor(0), backend.tensor(0)
        (q, y), (expected_q, expected_y) = compiled(x, scale, amax), layer(x, scale, expected_amax)
        assert isinstance(q, twin8.Fp8Tensor)
        assert q.dtype == expected_q.dtype
        assert torch.equal(codes(q), codes(expected_q))
        assert_same(amax, expected_amax)
        torch.testing.assert_close(y, expected_y)


@pytest.mark.heavy
@pytest.mark.parametrize("scaling", ["row", (128, 128)], ids=str)
def test_linear_and_its_gradients_compile_as_one_graph(backend, scaling):
    def block(x, w, bias):
        hidden = twin8.linear(x, w, bias, act="relu")
        return twin8.linear(twin8.quantize(hidden), w, out_dtype=torch.float32) + hidden

    torch.compiler.reset()
    compiler = "inductor" if backend.name == "gpu" else "aot_eager"
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=compiler)
    w, bias = twin8.quantize(backend.randn(48, 48), scaling=scaling), backend.randn(48)
    for tokens in (20, 7):
        inputs = backend.randn(2, tokens, 48).requires_grad_(), bias.requires_grad_()
        got, expected = (run(inputs[0], w, bias) for run in (compiled, block))
        assert torch.equal(got, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in (got, expected)))


@pytest.mark.heavy
def test_opcheck_of_linear(backend):
    x, w = (twin8.quantize(backend.randn(*shape, 32), scaling="row") for shape in ((2, 3), (16,)))
    tensors = (x.data, x.scale, w.data, w.scale, backend.randn(16))
    arguments = (*tensors, [1, 0], [1, 0], "silu", torch.float16, False, None)
    checks = ("test_faketensor", "test_aot_dispatch_dynamic")  # the others cannot compare FP8
    verdicts = torch.library.opcheck(torch.ops.twin8.linear.default, arguments, test_utils=checks)
    assert set(verdicts.values()) == {"SUCCESS"}


@pytest.mark.heavy
@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_tracing_keeps_the_kernel(backend, mode):
    graph = make_fx(lambda x: twin8.cast_transpose(x)[1].data, tracing_mode=mode)(
        backend.randn(8, 16)
    )
    x = backend.randn(8, 16, seed=1)
    assert "twin8.cast_transpose" in graph.code
    assert torch.equal(codes(graph(x)), codes(twin8.quantize(x.T)))


@pytest.mark.heavy
def test_export_keeps_the_kernel(backend):
    class Cast(torch.nn.Module):
        def forward(self, x):
            return twin8.quantize(x).data

    program = torch.export.export(Cast(), (backend.tensor([3, 1]),), strict=False)
    assert hex_of(program.module()(backend.tensor([1, 2]))) == "76 7E"


@pytest.mark.heavy
def test_linear_exports_for_any_token_count(backend):
    w = twin8.quantize(backend.randn(16, 32), scaling="row")

    class Layer(torch.nn.Module):
        def forward(self, x):
            return twin8.linear(x, w)

    tokens, x = ({0: torch.export.Dim("tokens")},), backend.randn(9, 32)
    program = torch.export.export(
        Layer(), (backend.randn(4, 32),), dynamic_shapes=tokens, strict=False
    )
    assert torch.equal(program.module()(x), twin8.linear(x, w))


@pytest.mark.parametrize("kind", [TorchFunctionMode, TorchDispatchMode])
def test_modes_see_the_op(backend, kind):
    x, seen = backend.randn(4), []

    def record(self, function, types, args=(), kwargs=None):
        seen.append(function)
        return function(*args, **(kwargs or {}))

    hook = "__torch_function__" if kind is TorchFunctionMode else "__torch_dispatch__"
    with type("Spy", (kind,), {hook: record})():
        twin8.quantize(x)
    assert torch.ops.twin8.quantize.default in seen


@pytest.mark.heavy
def test_the_profiler_sees_the_op(backend):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        twin8.quantize(backend.randn(4))
    assert "twin8::quantize" in [event.name for event in profile.events()]


def test_tensors_without_memory_of_their_own(backend):
    assert hex_of(twin8.quantize(torch._efficientzerotensor(2, device=backend.device))) == "00 00"
    q, qt = twin8.cast_transpose(torch.empty(3, 5, device="meta"))
    assert (q.shape, qt.shape, qt.device.type) == ((3, 5), (5, 3), "meta")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_parameter_is_cast_without_a_gradient(backend, mode):
    weight, amax = torch.nn.Parameter(backend.randn(8, 16)), backend.tensor(0)
    with mode(), torch.autocast(backend.device.type):
        q, qt = twin8.cast_transpose(weight, amax=amax)
    assert not any(t.requires_grad for t in (q.data, qt.data, q.scale, amax))
    assert amax == weight.abs().max()


def test_autograd_notices_that_amax_has_changed(backend):
    amax, weight = backend.tensor(1), backend.tensor(1).requires_grad_()
    product = weight * amax
    twin8.quantize(backend.tensor([5]), amax=amax)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_torchs_defaults_change_nothing(backend):
    x = backend.randn(8, 16)
    expected = twin8.quantize(x, scale=0.1)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            q = twin8.quantize(x, scale=0.1)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(codes(q), codes(expected))
    assert_same(q.scale, expected.scale)
