"""The numbers that the layers compute, and what they keep."""

import copy
import pickle

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import twin8
from tests.nn.support import (
    RECIPES,
    assert_identical,
    assert_near,
    each_recipe,
    every_layer,
    in_float64,
    step,
    unemulated,
    with_kernels,
)
from twin8.nn import GatedMLP, Linear, NormLinear
from twin8.nn.layer import FEW_TOKENS

LAYERS = {
    "linear": lambda k, n, **rest: Linear(k, n, **rest),
    "rms": lambda k, n, **rest: NormLinear(k, n, bias=False, **rest),
    "layer": lambda k, n, **rest: NormLinear(k, n, norm="layer", eps=1e-3, **rest),
    "gated": lambda k, n, **rest: GatedMLP(k, n, **rest),
}
each_layer = pytest.mark.parametrize("kind", LAYERS)


def random_layer(kind, k, n, recipe, device, dtype=torch.float32):
    torch.manual_seed(k + n)
    layer = LAYERS[kind](k, n, recipe=recipe)
    for name, parameter in layer.named_parameters():
        if name.startswith("norm"):
            nn.init.uniform_(parameter, 0.5, 1.5)
    return layer.to(device, dtype)


def assert_follows_recipe(layer, x, most):
    with torch.no_grad():
        inferred = layer(x)
    grad = torch.randn(inferred.shape).to(inferred)
    results = step(layer, x, grad)
    assert_near(results, in_float64(layer, x, grad), most)
    assert torch.equal(results[0], inferred)
    assert {each.dtype for each in results} == {x.dtype}


@with_kernels
@each_recipe
@each_layer
def test_fprop_dgrad_and_wgrad_follow_the_recipe(backend, kind, recipe):
    """GEMMs that were not in FP8 would be 3% away."""
    layer = random_layer(kind, 72, 40, recipe, backend.device)
    most = 1e-2 if backend.name == "gpu" and kind == "gated" else 1e-3  # accumulation moves codes
    assert_follows_recipe(layer, backend.randn(3, 11, 72, dtype=torch.float32), most)


@unemulated
@each_recipe
@each_layer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_layers_of_whole_tiles(backend, kind, recipe, dtype):
    layer = random_layer(kind, 256, 384, recipe, backend.device, dtype)
    assert_follows_recipe(
        layer, backend.randn(256, 256, dtype=dtype), 0.04 if kind == "gated" else 0.01
    )


@with_kernels
@pytest.mark.parametrize(("kind", "n"), [("layer", 200), ("gated", 200), ("gated", 256)])
def test_blockwise_over_several_ragged_blocks(backend, monkeypatch, kind, n):
    """With a width of 200, blocks straddle gate and up. A wrong block would be 3% away."""
    layer = random_layer(kind, 264, n, "blockwise", backend.device)
    x = backend.randn(3, 47, 264, dtype=torch.float32)
    for few_tokens in (0, FEW_TOKENS):
        monkeypatch.setattr("twin8.nn.layer.FEW_TOKENS", few_tokens)
        assert_follows_recipe(layer, x, 0.015 if backend.name == "gpu" else 3e-3)


@settings(max_examples=40)
@given(
    st.sampled_from(["linear", "gated"]),
    st.sampled_from(RECIPES),
    st.lists(st.integers(1, 5), max_size=3),
    st.integers(1, 40),
    st.integers(1, 40),
)
def test_any_token_count_and_width(kind, recipe, leading, k, n):
    assume(kind == "linear" or k > 1)  # single products of codes make ties, which fp32 may break
    layer = random_layer(kind, k, n, recipe, "cpu")
    assert_follows_recipe(layer, torch.randn(*leading, k), 1e-3)


@with_kernels
@pytest.mark.parametrize("recipe", ["rowwise", "delayed"])
@pytest.mark.parametrize(("tokens", "k", "n"), [(1, 17, 3), (257, 33, 1)])
def test_odd_sizes_and_views(backend, recipe, tokens, k, n):
    x = backend.randn(k, tokens, dtype=torch.float32).T
    for kind in ("linear", "gated"):
        assert_follows_recipe(random_layer(kind, k, n, recipe, backend.device), x, 0.02)


@pytest.mark.parametrize("act", ["gelu", "relu"])
def test_other_gates(act):
    assert_follows_recipe(GatedMLP(32, 48, act=act), torch.randn(20, 32), 1e-3)


@with_kernels
@each_recipe
@each_layer
def test_an_empty_batch_gives_zero_gradients(backend, kind, recipe):
    layer = random_layer(kind, 16, 32, recipe, backend.device)
    y, of_x, *of_parameters = step(layer, backend.randn(0, 16, dtype=torch.float32))
    assert (y.shape, of_x.shape) == ((0, 16 if kind == "gated" else 32), (0, 16))
    assert_identical(of_parameters, [torch.zeros_like(p) for p in layer.parameters()])


@unemulated
@each_recipe
def test_an_infinite_gradient_reaches_the_weights(backend, recipe):
    model, x = every_layer(recipe, backend.device), backend.randn(8, 32, dtype=torch.float32)
    step(model, x)
    twin8.update_scales(model)
    grad = torch.ones(8, 16, device=backend.device)
    grad[3, 5] = torch.inf
    step(model, x, grad)
    assert not any(p.grad.isfinite().all() for p in model.parameters() if p.ndim == 2)


@with_kernels
@each_recipe
@each_layer
def test_each_gradient_is_the_same_when_it_alone_is_wanted(backend, kind, recipe):
    layer = random_layer(kind, 32, 48, recipe, backend.device)
    x = backend.randn(32, 32, dtype=torch.float32)
    y, *expected = step(layer, x)
    leaves = [x, *layer.parameters()]
    for wanted, gradient in zip(leaves, expected, strict=True):
        for leaf in leaves:
            leaf.requires_grad_(leaf is wanted)
        assert torch.equal(*torch.autograd.grad(layer(x), wanted, y.sin()), gradient)


def saved_by(call, parameters):
    """Without the scales, which are small."""
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.setdefault(id(t), t), lambda t: t
    ):
        call()
    own = {id(each) for each in parameters}
    return sorted(
        (t.itemsize, t.numel()) for t in saved.values() if id(t) not in own and t.numel() > 1024
    )


@each_recipe
def test_activations_are_saved_in_fp8(recipe):
    tokens = FEW_TOKENS + 1
    x = torch.randn(tokens, 32, requires_grad=True)
    layer, mlp = Linear(32, 48, recipe=recipe), GatedMLP(32, 48, recipe=recipe)
    padded = FEW_TOKENS + 128  # the K of wgrad
    assert saved_by(lambda: layer(x), layer.parameters()) == [(1, padded * 32)]
    of_mlp = [(1, padded * 32), (1, padded * 48), (4, tokens * 2 * 48)]
    assert saved_by(lambda: mlp(x), mlp.parameters()) == of_mlp
    assert saved_by(lambda: layer.requires_grad_(False)(x), layer.parameters()) == []


@with_kernels
@each_recipe
@each_layer
def test_a_kept_weight_gives_the_gradients_of_one_cast_again(backend, monkeypatch, kind, recipe):
    layer = random_layer(kind, 32, 48, recipe, backend.device)
    x = backend.randn(32, 32, dtype=torch.float32)
    kept = step(layer, x)
    monkeypatch.setattr("twin8.nn.layer.FEW_TOKENS", 0)
    assert_identical(step(layer, x), kept)


def test_only_a_weight_that_learns_from_few_tokens_is_kept():
    layer, x = Linear(32, 48), torch.randn(2, FEW_TOKENS // 2, 32, requires_grad=True)
    assert saved_by(lambda: layer(x), layer.parameters()) == [(1, 32 * 48), (1, x.numel())]
    assert saved_by(lambda: layer.requires_grad_(False)(x), layer.parameters()) == []


@unemulated
@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise"])
def test_layers_that_read_one_tensor_save_one_copy(backend, recipe):
    layers = nn.ModuleList(Linear(32, 16, recipe=recipe) for _ in range(3)).to(backend.device)
    x = backend.randn(50, 32, dtype=torch.float32)
    assert saved_by(lambda: [each(x) for each in layers], layers.parameters()) == [(1, 128 * 32)]

    def gradients(inputs):
        outputs = [each(given()).sum() for each, given in zip(layers, inputs, strict=True)]
        return torch.autograd.grad(outputs, [each.weight for each in layers])

    apart = gradients([x.clone] * 3)
    assert_identical(gradients([lambda: x] * 3), apart)
    doubled = gradients([lambda: x, lambda: x.mul_(2), lambda: x])
    assert_identical(doubled, [apart[0], 2 * apart[1], 2 * apart[2]])
    x.data.mul_(2)  # unseen, but after the backward pass
    assert_identical(gradients([lambda: x] * 3), [4 * each for each in apart])


def test_a_layer_does_not_reuse_its_own_copy_of_an_input():
    layer, x = Linear(32, 16), torch.ones(8, 32)
    unused = layer(x)
    x.data.mul_(2)
    layer(x).sum().backward()
    assert unused.requires_grad
    torch.testing.assert_close(layer.weight.grad, torch.full((16, 32), 16.0))


@each_recipe
def test_it_is_an_ordinary_linear(recipe):
    torch.manual_seed(0)
    plain = nn.Linear(8, 4)
    torch.manual_seed(0)
    layer = Linear(8, 4, recipe=recipe)
    assert isinstance(layer, nn.Linear)
    assert {type(each) for each in layer.parameters()} == {nn.Parameter}
    assert torch.equal(layer.weight, plain.weight)
    assert (list(layer.state_dict()) == ["weight", "bias"]) == (recipe != "delayed")
    assert not any(layer.load_state_dict(nn.Linear(8, 4).state_dict()))
    assert recipe in repr(layer)
    layer(torch.ones(2, 8)).relu_().sum().backward()  # its output is no view


@each_recipe
def test_copies_and_pickles_compute_the_same(recipe):
    model, x = every_layer(recipe, "cpu"), torch.randn(5, 32)
    step(model, 8 * x)
    twin8.update_scales(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert [type(each) for each in twin] == [type(each) for each in model]
        assert_identical(step(twin, x), step(model, x))


@each_recipe
@each_layer
def test_built_on_the_meta_device(kind, recipe):
    real, x = random_layer(kind, 32, 48, recipe, "cpu"), torch.randn(5, 32)
    plain = {name: each.detach() for name, each in real.named_parameters()}
    filled, assigned = (LAYERS[kind](32, 48, recipe=recipe, device="meta") for _ in range(2))
    assert all(each.is_meta for each in step(filled, x.to("meta")))
    filled.to_empty(device="cpu")
    for name, parameter in filled.named_parameters():
        parameter.data.copy_(plain[name])
    assigned.load_state_dict(plain, assign=True)
    assert_identical(filled.state_dict(), real.state_dict())
    assert_identical([step(filled, x), step(assigned, x)], [step(real, x)] * 2)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: Linear(4, 4, recipe="mxfp8"), ValueError, "recipe must be"),
        (lambda: GatedMLP(4, 4, act="tanh"), ValueError, "act must be"),
        (lambda: NormLinear(4, 4, norm="batch"), ValueError, "norm must be"),
        (lambda: NormLinear(4, 4, eps=-1), ValueError, "eps must be"),
        (lambda: Linear(4, 4)(torch.ones(2, 5)), ValueError, r"\[..., 4\], got \[2, 5\]"),
        (lambda: GatedMLP(4, 8)(torch.ones(())), ValueError, r"\[..., 4\], got \[\]"),
        (lambda: Linear(4, 4)(torch.ones(4).half()), TypeError, "float16 and the weight.*autocast"),
        (lambda: Linear(4, 4)(torch.ones(4).long()), TypeError, "the input must be a float32"),
        (lambda: Linear(4, 4).double()(torch.ones(4)), TypeError, "the weight must be a float32"),
        (lambda: Linear(4, 4, device="meta")(torch.ones(4)), ValueError, "the weight is on meta"),
    ],
)
def test_wrong_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_second_derivative_is_refused():
    x = torch.ones(4, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(Linear(4, 4)(x).sum(), x, create_graph=True)
