"""Each pass of a layer runs from a cached plan. Nothing but its speed may show that."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import twin8
from tests.nn.support import GPU, assert_identical, assert_near, distance, each_recipe, step
from tests.nn.test_freeze import each_scheme
from tests.nn.test_layers import assert_follows_recipe, each_layer, random_layer
from twin8.common import torch_compat
from twin8.nn import Linear
from twin8.runtime import cache, executor

pytestmark = pytest.mark.parametrize("backend", ["gfx942", GPU], indirect=True)

# Whole tiles and ragged ones, all in the same number of tiles.
ONE_RANGE = [131, 133, 160, 144, 191, 192, 131]


@pytest.fixture(autouse=True)
def planned(monkeypatch):
    """Has the function of each plan that is made."""
    functions, plan_of = [], cache.plan_of
    monkeypatch.setattr(cache, "plan_of", lambda f, *rest: functions.append(f) or plan_of(f, *rest))
    cache.forget_plans()
    return functions


def batch(backend, *shape, seed=0):
    return (1 + seed) * backend.randn(*shape, dtype=torch.float32, seed=seed)


def op_by_op(model, x, grad=None):
    """`step` without the plan of a pass, as under the profiler."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "is_watched", lambda: True)
        return step(model, x, grad)


def assert_follows(layer, x):
    """A plan with a stale size, address or setting would be far further away."""
    assert_follows_recipe(layer, x, 1e-2)


@each_recipe
@each_layer
@pytest.mark.parametrize("few_tokens", [0, 2048], ids=["recast", "kept"])
def test_a_plan_gives_the_bits_of_its_ops(backend, monkeypatch, kind, recipe, few_tokens):
    monkeypatch.setattr("twin8.nn.layer.FEW_TOKENS", few_tokens)
    model = random_layer(kind, 32, 48, recipe, backend.device)
    twin = copy.deepcopy(model)
    for seed, tokens in enumerate([16, 16, 13]):
        x = batch(backend, 2, tokens, 32, seed=seed)
        assert_identical(step(model, x), op_by_op(twin, x))
        assert_identical(model.state_dict(), twin.state_dict())
        twin8.update_scales([model, twin])


@each_recipe
@each_layer
def test_one_plan_serves_a_range_of_token_counts(backend, planned, kind, recipe):
    layer = random_layer(kind, 32, 64, recipe, backend.device)
    assert_follows(layer, batch(backend, ONE_RANGE[0], 32))
    assert planned
    planned.clear()
    for seed, tokens in enumerate(ONE_RANGE[1:]):
        assert_follows(layer, batch(backend, tokens, 32, seed=seed))
    assert not planned


@pytest.mark.parametrize("kind", ["linear", "gated"])
@pytest.mark.parametrize("sizes", [(32, 48), (72, 40)], ids=["aligned", "padded"])
def test_token_counts_may_jump_between_ranges(backend, kind, sizes):
    layer = random_layer(kind, *sizes, "rowwise", backend.device)
    for seed, tokens in enumerate([(33,), (1,), (2,), (129,), (3, 11), (128,), (33,), (1,)]):
        assert_follows(layer, batch(backend, *tokens, sizes[0], seed=seed))


@each_scheme
@torch.no_grad()
def test_one_plan_serves_a_frozen_layer_over_a_range(backend, planned, scheme):
    twin8.freeze(layer := nn.Linear(128, 64).to(backend.device, torch.bfloat16), scheme)
    x = backend.randn(max(ONE_RANGE), 128)
    whole = layer(x)
    assert distance(whole, x @ layer.weight.T + layer.bias) < 0.04
    layer(x[: ONE_RANGE[0]])
    assert planned
    planned.clear()
    for tokens in ONE_RANGE:
        assert_near([layer(x[-tokens:])], [whole[-tokens:]], 3e-3)
    assert not planned


@each_layer
def test_a_plan_reads_the_weights_of_each_call(backend, planned, kind):
    layer, x = random_layer(kind, 32, 48, "rowwise", backend.device), batch(backend, 33, 32)
    assert_follows(layer, x)
    planned.clear()
    for parameter in layer.parameters():
        parameter.data.mul_(-1.5)  # no version counter sees this
    assert_follows(layer, x)
    others = {name: torch.randn_like(each) for name, each in layer.state_dict().items()}
    layer.load_state_dict(others, assign=True)
    assert_follows(layer, x)
    assert not planned


@pytest.mark.parametrize("kind", ["linear", "gated"])
def test_modes_may_change_between_calls(backend, kind):
    model, x = random_layer(kind, 32, 48, "delayed", backend.device), batch(backend, 33, 32)
    twin = copy.deepcopy(model)
    changes = [
        lambda m: m.train(),
        lambda m: m.eval(),
        lambda m: next(m.parameters()).requires_grad_(False),
        lambda m: m.requires_grad_(False),
        lambda m: m.train().requires_grad_(),
    ]
    for change in changes:
        change(model), change(twin)
        for autocast in (False, True):
            with torch.autocast(backend.device.type, torch.bfloat16, enabled=autocast):
                assert_identical(step(model, x), op_by_op(twin, x))
        assert_identical(model.state_dict(), twin.state_dict())
        twin8.update_scales([model, twin])


def test_an_operand_that_needs_a_copy_is_copied_on_every_call(backend):
    layer = random_layer("layer", 32, 48, "rowwise", backend.device)
    layer.norm_bias.data = torch.randn(64, device=backend.device)[::2]
    for _ in range(3):
        layer.norm_bias.data.add_(1)
        assert_follows(layer, batch(backend, 32, 32))


def test_a_plan_for_tied_weights_does_not_serve_others(backend):
    tied, apart = (random_layer("gated", 32, 48, "rowwise", backend.device) for _ in range(2))
    tied.up_proj.weight = tied.gate_proj.weight
    x = batch(backend, 32, 32)
    for model in (tied, apart, tied):
        assert_identical(step(model, x), op_by_op(model, x))


def test_inputs_of_one_shape_may_differ_in_layout(backend):
    model, flat = Linear(32, 32, device=backend.device), batch(backend, 1025)
    views = flat[:-1].view(32, 32), flat[1:].view(32, 32), flat[:-1].view(32, 32).T
    for x in views * 2:
        dense = x.clone(memory_format=torch.contiguous_format)
        assert_near(step(model, x, x), op_by_op(model, dense, dense), 1e-6)


def test_a_dispatch_mode_still_sees_every_gemm(backend):
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.append(op.name())
            return op(*args, **kwargs or {})

    model, x, names = Linear(32, 32, device=backend.device), batch(backend, 32, 32), []
    expected = step(model, x)
    with Listing():
        got = step(model, x)
    assert names.count("twin8::linear") == 3
    assert_identical(got, expected)


def test_a_plan_frees_large_temporaries_as_it_goes(backend, monkeypatch):
    made, peak = [], 0

    def counted(shape, strides, dtype):
        nonlocal peak
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=backend.device)
        made.append((weakref.ref(tensor), tensor.nbytes))
        peak = max(peak, sum(size for reference, size in made if reference() is not None))
        return tensor

    monkeypatch.setattr(executor, "_MOST_POOLED_BYTES", 1024)
    monkeypatch.setattr(torch_compat, "strided_allocator", lambda _: counted)
    model = random_layer("gated", 128, 256, "tensorwise", backend.device)
    x = batch(backend, 128, 128)
    step(model, x)  # with the checks at first use, which allocate too
    loss = model(x.requires_grad_()).sum()
    made.clear()
    peak = 0
    loss.backward()
    total = sum(size for _, size in made)
    cache.forget_plans()  # they hold the counting allocator
    assert 0 < peak < 0.8 * total
