"""`freeze` and its layers, against formulas written out apart from the library."""

import copy
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import twin8
from tests.nn.support import Mlp, assert_identical, distance, rounded, unemulated, with_kernels
from tests.support import NAN, ROOT

SCHEMES = ["fp8", "int8", "int4"]
F32, BF16 = torch.float32, torch.bfloat16

each_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def small_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(128, 32), nn.LayerNorm(32), Mlp(32, 64), nn.Linear(32, 15))


def frozen(scheme, device="cpu", dtype=BF16, seed=0):
    twin8.freeze(model := small_model(seed).to(device, dtype), scheme)
    return model


def real_weight(weight, scheme):
    if scheme == "fp8":
        return rounded(weight, "rowwise")
    options = {"bits": 4, "group_size": 64, "zero_point": True} if scheme == "int4" else {}
    return twin8.quantize_weight(weight.cpu(), **options).dequantize().double()


def as_bytes(state):
    return {key: t.cpu().flatten().view(torch.uint8) for key, t in state.items()}


@with_kernels
@each_scheme
def test_a_layer_multiplies_by_its_rounded_weight_and_passes_gradients(backend, scheme):
    layer = nn.Linear(192, 40).to(backend.device, BF16).eval()
    real, bias = real_weight(layer.weight, scheme), layer.bias.detach().double().cpu()
    twin8.freeze(layer, scheme)
    assert torch.equal(layer.weight.dequantize().cpu(), real.float())
    x, grad = backend.randn(2, 3, 192).requires_grad_(), backend.randn(2, 3, 40)
    rows = rounded(x.view(6, 192), "rowwise") if scheme == "fp8" else x.view(6, 192).double().cpu()
    y = layer(x)
    assert distance(y.view(6, 40), rows @ real.T + bias) < 3e-3
    y.backward(grad)
    assert distance(x.grad, grad.double().cpu() @ real) < 5e-3
    assert distance(layer.bias.grad, grad.double().sum((0, 1))) < 5e-3
    with torch.inference_mode():
        assert_identical([layer(x) for _ in range(3)], [y] * 3)


@with_kernels
def test_an_fp8_mlp_rounds_its_gated_activation_once(backend):
    mlp = Mlp(32, 64).to(backend.device, BF16)
    assert twin8.freeze(mlp).fused == [""]
    x, grad = backend.randn(5, 32).requires_grad_(), backend.randn(5, 32)
    gated = F.silu(mlp.gate_proj(x).double()) * mlp.up_proj(x)
    real = mlp.down_proj.weight.dequantize().double()
    y = mlp(x)
    assert distance(y, rounded(gated, "rowwise").to(real) @ real.T + mlp.down_proj.bias) < 4e-3
    expected = torch.autograd.grad(gated @ real.T, x, grad.double())[0]
    assert distance(torch.autograd.grad(y, x, grad)[0], expected) < 0.02

    seen = []
    mlp.down_proj.register_forward_hook(lambda *_: seen.append(True))
    assert distance(mlp(x), y) < 0.05
    assert seen


@unemulated
@each_scheme
def test_fp32_and_autocast(backend, scheme):
    layer = nn.Linear(64, 24).to(backend.device)
    twin8.freeze(layer, scheme)
    x, real = backend.randn(7, 64, dtype=F32), layer.weight.dequantize().double().cpu()
    rows = rounded(x, "rowwise") if scheme == "fp8" else x.double().cpu()
    expected = rows @ real.T + layer.bias.cpu()
    assert distance(layer(x), expected) < (5e-4 if scheme == "fp8" else 2e-5)
    with torch.autocast(backend.device.type, BF16):
        assert layer(x).dtype == BF16
        assert distance(layer(x), expected) < 6e-3
    assert layer(x[:0]).shape == (0, 24)


@each_scheme
def test_the_originals_are_freed_layer_by_layer(scheme, monkeypatch):
    model, alive = small_model(), []
    originals = [weakref.ref(m.weight) for m in model.modules() if isinstance(m, nn.Linear)]
    hold = twin8.nn.FrozenLinear._hold

    def counting(*arguments):
        alive.append(sum(each() is not None for each in originals))
        hold(*arguments)

    monkeypatch.setattr(twin8.nn.FrozenLinear, "_hold", counting)
    twin8.freeze(model, scheme)
    assert alive == [4, 3, 2, 1, 0]


@each_scheme
@pytest.mark.parametrize(
    "options", [{"recipe": "delayed"}, {"recipe": "tensorwise", "fp8_all_gather": True}]
)
def test_a_converted_model_freezes_as_a_plain_one_does(scheme, options):
    twin8.convert(model := small_model().bfloat16(), **options)
    assert len(twin8.freeze(model, scheme).converted) == 5
    x = torch.randn(3, 128, dtype=BF16)
    assert_identical(model(x), frozen(scheme)(x))
    assert_identical(as_bytes(model.state_dict()), as_bytes(frozen(scheme).state_dict()))


def test_what_is_skipped():
    widths = {"a": 256, "b": 192, "c": 96, "odd": 48, "named": 32, "lm_head": 32, "tied": 32}
    model = nn.ModuleDict({name: nn.Linear(width, 32) for name, width in widths.items()})
    model.update({"small": nn.Linear(32, 8), "table": nn.Embedding(32, 32)})
    model["normed"], model["table"].weight = twin8.nn.NormLinear(32, 32), model["tied"].weight
    report = twin8.freeze(model, "int4", skip="named", min_features=16)
    groups = {name: model[name].quantized_weight.group_size for name in report.converted}
    assert groups == {"a": 128, "b": 64, "c": 32}
    assert list(report.skipped) == ["odd", "named", "lm_head", "tied", "small", "normed"]
    assert "divides its width of 48" in report.skipped["odd"]
    assert str(report).startswith("twin8 froze 3 of 9 linear layers to int4, 73.8% of the")
    assert twin8.freeze(model).converted == ["odd", "named", "small"]
    for again in (twin8.freeze, twin8.convert):
        with pytest.raises(ValueError, match=r"6 skipped \(already frozen\)"):
            again(model)


def test_bad_arguments_and_weights_change_nothing():
    model = small_model()
    model[3].weight.data[2, 2] = NAN
    with pytest.raises(ValueError, match="the weight of 3 has a NaN"):
        twin8.freeze(model)
    with pytest.raises(ValueError, match=r'scheme must be "fp8", "int8" or "int4"'):
        twin8.freeze(model, "rowwise")
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        twin8.freeze("gpt2")
    assert type(model[0]) is nn.Linear
    with pytest.raises(ValueError, match=r"the input must have shape \[\.\.\., 128\]"):
        frozen("fp8")(torch.randn(2, 3))


@each_scheme
@pytest.mark.parametrize("wins", [True, False])
def test_autotuning_decides_and_leaves_no_trace(scheme, wins, monkeypatch):
    model = small_model()
    monkeypatch.setattr(twin8.nn.autotune, "_wins", lambda _: wins)
    monkeypatch.setattr("twin8.common.clock.wall_times.__defaults__", (1e-5,))
    pays = twin8.nn.autotune._pays
    monkeypatch.setattr(twin8.nn.autotune, "_pays", lambda *given: [pays(*given), True][1])
    x = torch.randn(4, 128)
    report = twin8.freeze(model, scheme, autotune=x)
    assert (len(report.times), len(report.converted)) == (5, 5 * wins)
    assert f"us in {scheme.replace('fp', 'FP')})" in str(report)
    assert model.training
    assert_identical(model(x), (frozen(scheme, dtype=F32) if wins else small_model())(x))


@unemulated
@each_scheme
def test_copies_and_moves_keep_the_codes(backend, scheme):
    model, x = frozen(scheme, backend.device), backend.randn(3, 128)
    expected, state = model(x), as_bytes(model[0].state_dict())
    torch.save(model, pickled := io.BytesIO())
    pickled.seek(0)
    there_and_back = copy.deepcopy(model).cpu().float().type(torch.float64).to(backend.device, BF16)
    for other in (torch.load(pickled, weights_only=False), there_and_back):
        assert_identical(other(x), expected)
        assert_identical(as_bytes(other[0].state_dict()), state)
    assert model.half()[0].weight.dtype == model(x.half()).dtype == torch.float16


@with_kernels
@each_scheme
def test_a_state_dict_is_the_same_everywhere(backend, scheme):
    sample = load_file(ROOT / f"tests/samples/frozen-{scheme}-v1.safetensors")
    layer, other = (nn.Linear(64, 12, device=backend.device) for _ in range(2))
    layer.load_state_dict(
        {"weight": (torch.arange(768.0).view(12, 64) * 37 % 101 - 50) / 64, "bias": torch.ones(12)}
    )
    for each in (layer, other):
        twin8.freeze(each, scheme)
    assert_identical(as_bytes(layer.state_dict()), as_bytes(sample))
    address = other._codes.data_ptr()
    other.load_state_dict(sample)
    assert other._codes.data_ptr() == address
    assert_identical(other.weight.dequantize(), layer.weight.dequantize())


@each_scheme
def test_a_pickled_layer_of_version_1_loads(scheme):
    with torch.serialization.safe_globals([twin8.nn.FrozenLinear, set]):
        layer = torch.load(ROOT / "tests/samples/frozen-layers-v1.pt")[scheme]
    sample = load_file(ROOT / f"tests/samples/frozen-{scheme}-v1.safetensors")
    assert_identical(as_bytes(layer.state_dict()), as_bytes(sample))
    assert layer(torch.zeros(64)).tolist() == [1] * 12


@each_scheme
def test_a_model_frozen_on_meta_takes_a_state_dict(scheme):
    model, x = frozen(scheme, "meta"), torch.randn(3, 128, dtype=BF16)
    model.load_state_dict(frozen(scheme).state_dict(), assign=True)
    assert_identical(model(x), frozen(scheme)(x))
    model = frozen(scheme, "meta").to_empty(device="cpu")
    model.load_state_dict(frozen(scheme).state_dict())
    assert_identical(model(x), frozen(scheme)(x))


@each_scheme
def test_a_state_dict_of_another_kind_is_refused(scheme):
    for other in (small_model(), frozen("int8" if scheme == "int4" else "int4")):
        with pytest.raises(RuntimeError, match=r"0\.weight"):
            frozen(scheme).load_state_dict(other.state_dict())


def test_the_weight_can_be_read_but_not_written():
    layer = frozen("int4")[0]
    assert (layer.weight.shape, layer.weight.dtype) == ((32, 128), BF16)
    assert torch.equal(layer.weight * 1, layer.quantized_weight.dequantize(BF16))
    for write in (
        layer.reset_parameters,
        lambda: layer.weight.data.add_(1),
        lambda: layer.weight.detach().zero_(),
        lambda: layer.weight.__setitem__(0, 1),
        lambda: torch.neg(torch.ones(32, 128), out=layer.weight),
        lambda: setattr(layer.weight, "data", torch.ones(32, 128)),
        lambda: setattr(layer, "weight", nn.Parameter(torch.ones(32, 128))),
    ):
        with pytest.raises(TypeError, match="cannot be changed"):
            write()


VIEWS = {
    "row": lambda w: w[0],
    "block": lambda w: w[1:3, ::2],
    "transpose": lambda w: w.T,
    "reshaped": lambda w: w.reshape(-1),
    "a view's view": lambda w: w.data.t()[2].unsqueeze(0).detach(),
    "chunk": lambda w: w.chunk(2)[1],
    "unsafe chunk": lambda w: w.unsafe_chunk(2)[1],
    "iterated": lambda w: next(iter(w)),
    "bits": lambda w: w.view(torch.int16),
}


@unemulated
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("inference", [False, True])
def test_no_view_of_the_weight_can_be_written(backend, view, inference):
    layer = frozen("fp8", backend.device)[0]
    weight, expected = layer.weight, VIEWS[view](layer.quantized_weight.dequantize(BF16))
    with torch.inference_mode(inference):
        for part in (VIEWS[view](weight), VIEWS[view](layer.weight)):
            assert torch.equal(part, expected)
            for write in (
                lambda t: t.zero_(),
                lambda t: t.data.copy_(expected),
                lambda t: t.__setitem__(0, 1),
                lambda t: torch.neg(expected, out=t),
            ):
                with pytest.raises(TypeError, match="cannot be changed"):
                    write(part)
            assert not part.clone().zero_().any()
            assert not part.to(F32).zero_().any()


def test_a_view_of_the_weight_reads_as_a_tensor_does():
    layer = frozen("int8", dtype=F32)[0]
    row, real = layer.weight[1], layer.weight.dequantize()
    assert row.tolist() == row.numpy().tolist() == real[1].tolist()
    assert (f"{row[2]:.3f}", str(row)) == (f"{real[1, 2]:.3f}", str(real[1]))
    for other in (copy.deepcopy(row), pickle.loads(pickle.dumps(row))):
        assert torch.equal(other.neg_(), -real[1])
    with pytest.raises(ValueError, match="read-only"):
        row.numpy()[0] = 0
    x = torch.randn(3, 128, requires_grad=True)
    (x @ layer.weight.T).sum().backward()
    torch.testing.assert_close(x.grad[0], real.sum(0))


def test_a_transformer_layer_calls_its_frozen_layers():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    assert twin8.freeze(layer).converted == ["linear1", "linear2"]
    x = torch.randn(2, 5, 32)
    with torch.no_grad():
        quick = layer(x)
    assert distance(quick, layer(x)) < 1e-3


@unemulated
@pytest.mark.parametrize("scheme", ["fp8", "int4"])
@pytest.mark.heavy
def test_compiles_as_one_graph(backend, scheme):
    torch.compiler.reset()
    model, x = frozen(scheme, backend.device), backend.randn(3, 128)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_identical(compiled(x), model(x))
    with torch.no_grad():
        assert_identical(compiled(x), model(x))


@pytest.mark.gpu
@each_scheme
def test_a_first_call_can_be_captured(scheme):
    model, x = frozen(scheme, "cuda"), torch.randn(13, 128, device="cuda", dtype=BF16)
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = model(x)
    model.load_state_dict(frozen(scheme, seed=1).state_dict())
    x.neg_()
    graph.replay()
    assert_identical(y, frozen(scheme, "cuda", seed=1)(x))
