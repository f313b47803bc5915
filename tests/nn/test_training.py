"""The layers among the tools of a training loop."""

import copy
import functools

import pytest
import safetensors.torch
import torch
from torch.utils.checkpoint import checkpoint

import twin8
from tests.nn.support import (
    Mlp,
    assert_identical,
    assert_near,
    distance,
    each_recipe,
    every_layer,
    plain_model,
    states_of,
    step,
    unemulated,
    with_kernels,
)
from tests.support import SAMPLES
from twin8.nn import GatedMLP, Linear


def batches(backend, count):
    return [(1 + i) * backend.randn(24, 32, dtype=torch.float32, seed=i) for i in range(count)]


def train(model, inputs, optimizer=None, call=None):
    seen = []
    for x in inputs:
        seen.append(step(model, x, call=call))
        if optimizer:
            optimizer.step()
        twin8.update_scales(model)
    return seen, model.state_dict()


@unemulated
@each_recipe
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_a_recompute_changes_no_bit(backend, recipe, reentrant, training):
    plain, again = (every_layer(recipe, backend.device).train(training) for _ in range(2))
    call, inputs = (
        functools.partial(checkpoint, again, use_reentrant=reentrant),
        batches(backend, 3),
    )
    assert_identical(train(again, inputs, call=call), train(plain, inputs))


@with_kernels
def test_a_delayed_scale_covers_every_microbatch(backend):
    layer = Linear(16, 16, recipe="delayed", device=backend.device)
    ones = torch.ones(4, 16, device=backend.device)
    for size in (8, 1):
        step(layer, size * ones, size * ones)
    twin8.update_scales(layer)
    scales = [state.scale.item() for state in states_of(layer)]
    assert scales == pytest.approx([8 / 448, 8 / 57344])
    with torch.no_grad():
        assert_identical(layer(100 * ones), layer(8 * ones))  # so it is the scale in use


@with_kernels
@pytest.mark.parametrize("make", [Linear, GatedMLP, twin8.nn.NormLinear])
@pytest.mark.parametrize("first", [None, 0.0, torch.inf])
def test_a_tiny_gradient_survives_until_a_scale_is_known(backend, make, first):
    """A first step with a zero or infinite gradient, as LoRA or loss scaling has, sets no scale."""
    layer, x = make(32, 32, recipe="delayed", device=backend.device), batches(backend, 1)[0]
    if first is not None:
        step(layer, x, torch.full_like(x, first))
        twin8.update_scales(layer)
    of_one, tiny = (step(layer, x, torch.full_like(x, size)) for size in (1, 2**-20))
    assert_near([each * 2**20 for each in tiny[1:]], of_one[1:], 1e-6)
    twin8.update_scales(layer)
    assert_near(step(layer, x, torch.ones_like(x)), of_one, 1e-6)


@unemulated
def test_loading_other_weights_leaves_no_stale_scale(backend):
    model, fresh = (every_layer("delayed", backend.device, seed) for seed in (0, 1))
    (x,) = batches(backend, 1)
    train(model, [x / 1000])
    model.load_state_dict({}, strict=False)
    assert all(state.history[0] > 0 for state in states_of(model))
    model.load_state_dict(dict(fresh.named_parameters()))
    assert_identical(step(model, x), step(fresh, x))


def test_a_plain_distributed_checkpoint_leaves_no_stale_scale(tmp_path):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    model, fresh, x = (
        every_layer("delayed", "cpu"),
        every_layer("delayed", "cpu", 1),
        torch.ones(32),
    )
    train(model, [x / 1000])
    dcp.save(dict(fresh.named_parameters()), checkpoint_id=tmp_path, no_dist=True)
    state = {name: t for name, t in model.state_dict().items() if "_scaling." not in name}
    dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
    model.load_state_dict(state)
    assert_identical(step(model, x), step(fresh, x))


@unemulated
def test_delayed_scales_from_an_unfused_step_cover_a_fused_one(backend):
    mlp, (x,) = GatedMLP(32, 48, recipe="delayed", device=backend.device), batches(backend, 1)
    mlp.up_proj.weight.data /= 200
    with mlp.up_proj.register_forward_hook(lambda *_: None):
        (unfused,), _ = train(mlp, [x])
    assert_near(step(mlp, x), unfused, 0.2)  # with gate's scale, up's gradient is 0.96 away


def test_half_of_a_scaling_state_is_an_error():
    layer = Linear(4, 4, recipe="delayed")
    state = layer.state_dict()
    del state["grad_scaling.history"]
    with pytest.raises(RuntimeError, match=r"Missing key.*grad_scaling.history"):
        layer.load_state_dict(state)


def test_validation_leaves_the_scaling_state_alone():
    model = every_layer("delayed", "cpu").eval()
    with torch.no_grad():
        model(torch.randn(4, 32))
    assert not any(state.amax for state in states_of(model))


@unemulated
@each_recipe
@pytest.mark.parametrize("make", [Linear, GatedMLP])
@pytest.mark.parametrize("training", [True, False])
def test_no_update_leaves_a_stale_weight(backend, recipe, make, training):
    layer = make(32, 32, recipe=recipe, device=backend.device).train(training)
    weight, (x,) = [p for p in layer.parameters() if p.ndim == 2][-1], batches(backend, 1)
    optimizer = torch.optim.AdamW([weight], lr=0.1, fused=True)
    for update in (optimizer.step, lambda: weight.data.mul_(-100)):
        before = step(layer, x, x)
        update()
        fresh = make(32, 32, recipe=recipe, device=backend.device)
        fresh.load_state_dict(layer.state_dict())
        assert_identical(step(layer, x, x), step(fresh, x, x))
        assert min(map(distance, before[:2], step(layer, x, x))) > 0.3


@unemulated
@each_recipe
def test_a_frozen_model_in_eval_mode_passes_input_gradients(backend, recipe):
    model, (x,) = every_layer(recipe, backend.device), batches(backend, 1)
    expected = step(model, x)[:2]
    assert_near(step(model.eval().requires_grad_(False), x), expected, 1e-5)


@unemulated
@each_recipe
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(backend, recipe, dtype):
    model, (x,) = every_layer(recipe, backend.device), batches(backend, 1)
    y, *gradients = step(model, x, call=torch.autocast(backend.device.type, dtype)(model))
    assert (y.dtype, {each.dtype for each in gradients}) == (dtype, {torch.float32})
    assert_near([y, *gradients], step(model, x), 0.3)


def test_changing_the_models_dtype_leaves_scales_alone():
    model = every_layer("delayed", "cpu")
    before = copy.deepcopy(train(model, [torch.randn(8, 32)])[1])
    after = model.to(torch.bfloat16).state_dict()
    scaling = [name for name in before if "_scaling." in name]
    assert len(scaling) == 36
    assert_identical([after[name] for name in scaling], [before[name] for name in scaling])
    assert model(torch.randn(8, 32).bfloat16()).dtype == torch.bfloat16


@unemulated
@each_recipe
def test_resuming_changes_no_bit(backend, recipe, tmp_path):
    def start(seed):
        model = every_layer(recipe, backend.device, seed)
        return model, torch.optim.AdamW(model.parameters(), lr=0.01)

    inputs = batches(backend, 4)
    (whole, optimizer), (first, its_optimizer), (second, resumed) = start(0), start(0), start(1)
    seen, final = train(whole, inputs, optimizer)
    safetensors.torch.save_file(train(first, inputs[:2], its_optimizer)[1], tmp_path / "model")
    second.load_state_dict(safetensors.torch.load_file(tmp_path / "model"))
    resumed.load_state_dict(its_optimizer.state_dict())
    assert_identical(train(second, inputs[2:], resumed), (seen[2:], final))


def test_a_saved_checkpoint_of_the_first_version_loads():
    model = torch.nn.Sequential(twin8.nn.NormLinear(4, 4, recipe="delayed", norm="layer"))
    saved = safetensors.torch.load_file(SAMPLES / "delayed-layer-v1.safetensors")
    model.load_state_dict(saved)
    assert_identical(dict(model.state_dict()), saved)
    assert model[0].grad_scaling.history[:2].tolist() == [0.5, 0]


@with_kernels
@each_recipe
def test_fp8_stays_near_full_precision(backend, recipe):
    plain, converted = (plain_model().to(backend.device) for _ in range(2))
    twin8.convert(converted, recipe)
    (x,), grad = batches(backend, 1), backend.randn(24, 15, dtype=torch.float32)
    for _ in range(2):
        assert_near(step(converted, x, grad), step(plain, x, grad), 0.2)
        twin8.update_scales(converted)


@pytest.mark.heavy
@unemulated
@each_recipe
def test_compiles_as_one_graph(backend, recipe):
    torch._dynamo.reset()
    eager, traced = (every_layer(recipe, backend.device) for _ in range(2))
    inputs = [x[: 24 - 5 * i] for i, x in enumerate(batches(backend, 3))]
    compiled = torch.compile(traced, fullgraph=True, dynamic=True, backend="aot_eager")
    got, expected = train(traced, inputs, call=compiled), train(eager, inputs)
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.heavy
@unemulated
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("is_converted", [False, True], ids=["GatedMLP", "converted"])
def test_a_fused_mlp_compiles_as_one_graph_of_its_fused_ops(backend, is_converted, dynamic):
    """Called in turn, its layers would round the gate's product to 16 bits, and differ."""
    torch._dynamo.reset()
    mlp = (Mlp if is_converted else GatedMLP)(32, 48).to(backend.device, torch.bfloat16)
    if is_converted:
        twin8.convert(mlp)
    compiled = torch.compile(mlp, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for tokens in (12, 7):
        x = backend.randn(2, tokens, 32)
        assert_identical(step(mlp, x, call=compiled), step(mlp, x))
    with torch.no_grad():
        assert_identical(compiled(x), mlp(x))


@pytest.mark.heavy
def test_a_norm_that_runs_twice_compiles_with_dynamic_shapes():
    torch._dynamo.reset()
    model, x = torch.nn.Sequential(*[twin8.nn.NormLinear(16, 16)] * 2), torch.randn(5, 16)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_near(step(model, x, call=compiled), step(model, x), 1e-5)


@pytest.mark.heavy
@unemulated
@pytest.mark.parametrize("recipe", ["rowwise", "delayed"])
def test_compiles_with_recomputation_and_autocast(backend, recipe):
    def call(model, x):
        with torch.autocast(backend.device.type, torch.bfloat16):
            return checkpoint(model, x, use_reentrant=False)

    torch._dynamo.reset()
    eager = GatedMLP(32, 48, recipe=recipe, device=backend.device)
    traced, inputs = copy.deepcopy(eager), batches(backend, 2)
    compiler = "inductor" if backend.name == "gpu" else "aot_eager"
    compiled = torch.compile(call, fullgraph=True, backend=compiler)
    got = train(traced, inputs, call=functools.partial(compiled, traced))
    expected = train(eager, inputs, call=functools.partial(call, eager))
    assert_identical(got, expected)


@pytest.mark.gpu
@each_recipe
def test_a_whole_step_replays_in_a_graph(recipe):
    eager, captured = (every_layer(recipe, "cuda") for _ in range(2))
    inputs = [(1 + i) * torch.randn(24, 32, device="cuda") for i in range(3)]
    static, graph = torch.zeros_like(inputs[0]), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        train(every_layer(recipe, "cuda"), inputs[:1])
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        (results,), state = train(captured, [static])
    for x in inputs:
        static.copy_(x)
        graph.replay()
        (expected,), expected_state = train(eager, [x])
        assert_identical((results, state), (expected, expected_state))


@pytest.mark.gpu
def test_a_graph_saves_its_own_copy_of_an_input():
    first, second = (Linear(32, 16, device="cuda") for _ in range(2))
    static, graph, stream = (
        torch.ones(8, 32, device="cuda"),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.autograd.grad(second(static).sum(), second.weight)
        earlier = first(static)
    with torch.cuda.graph(graph, stream=stream):
        (gradient,) = torch.autograd.grad(second(static).sum(), second.weight)
    static.fill_(2)
    graph.replay()
    assert earlier.requires_grad
    torch.testing.assert_close(gradient, torch.full_like(gradient, 16))
