"""A fused decoder layer does only the work that is asked of it, and outlives its process."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import twin8
from tests.nn.decoder import (
    RECIPES,
    Layer,
    Norm,
    assert_agree,
    assert_layers_agree,
    converted,
    disturbed,
    gradients,
    inputs,
    ran_fused,
)
from tests.nn.support import GPU, assert_identical, states_of
from tests.nn.unrounded import no_rounding
from tests.support import SAMPLES
from twin8.distributed.fsdp import GatheredWeight
from twin8.nn import casts
from twin8.ops.cast import reference


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.lora_a = nn.Linear(base.in_features, 2, False)
        self.lora_b = nn.Linear(2, base.out_features, False)

    def forward(self, x):
        return self.base(x) + self.lora_b(self.lora_a(x)) * 0.5


class WithEveryStage(Layer):
    def __init__(self):
        super().__init__()
        self.after_attention, self.after_mlp = Norm(32), Norm(32)
        self.self_attn.k_proj = Lora(self.self_attn.k_proj)
        self.mlp.down_proj = Lora(self.mlp.down_proj)

    def forward(self, x, angles):
        x = x + self.after_attention(self.self_attn(self.input_layernorm(x), angles))
        return x + self.after_mlp(self.mlp(self.post_attention_layernorm(x)))


def trained(layer, names):
    for name, p in layer.named_parameters():
        p.requires_grad_(name in names)
    return layer


@pytest.mark.parametrize("kind", [Layer, WithEveryStage])
def test_any_subset_of_the_parameters_can_be_frozen(kind):
    plain = disturbed(kind())
    layers = {recipe: converted(plain, recipe) for recipe in RECIPES}
    names = [name for name, _ in plain.named_parameters()]

    def check(subset, recipe):
        results = []
        for layer in (trained(plain, subset), trained(layers[recipe], subset)):
            x, angles = inputs()
            y = layer(x.requires_grad_("x" in subset), angles)
            results.append(gradients(layer, y) | ({"x": x.grad} if "x" in subset else {}))
        assert ran_fused(y)
        assert_agree(*reversed(results))

    subsets = st.sets(st.sampled_from(["x", *names]), min_size=2)
    with no_rounding():
        for name in ["x", *names]:
            check({name}, "rowwise")
        settings(max_examples=25)(given(subsets, st.sampled_from(RECIPES))(check))()


@pytest.mark.parametrize(
    ("names", "transposed", "heights"),
    [
        ([], 0, []),
        (["self_attn.k_proj.weight"], 1, [16]),
        (["self_attn.k_proj.weight", "self_attn.v_proj.weight"], 1, [32]),
        (["mlp.up_proj.weight", "self_attn.o_proj.weight"], 2, [32, 48]),
    ],
)
def test_frozen_weights_cost_no_wgrad_and_no_transpose(names, transposed, heights, monkeypatch):
    layer, wgrads, recipes = trained(converted(Layer()), names), [], []
    wgrad, cast = casts.Casts.wgrad, reference.cast
    monkeypatch.setattr(casts.Casts, "wgrad", lambda *a: wgrads.append(wgrad(*a)) or wgrads[-1])
    monkeypatch.setattr(reference, "cast", lambda *a: recipes.append(a[0]) or cast(*a))
    x, angles = inputs()
    y = layer(x.requires_grad_(), angles)
    assert ran_fused(y)
    assert sum(each.padded for each in recipes) == transposed
    y.sum().backward()
    assert sum(each.padded for each in recipes) == 2 * transposed
    assert sorted(map(len, wgrads)) == heights


class SharedDropout(Layer):
    def __init__(self):
        super().__init__()
        self.lora_a, self.lora_b = nn.Linear(32, 2, False), nn.Linear(2, 48, False)

    def forward(self, x, angles):
        x = x + self.self_attn(self.input_layernorm(x), angles)
        dropped = nn.functional.dropout(normed := self.post_attention_layernorm(x), 0.5)
        gate = self.mlp.gate_proj(normed) + self.lora_b(self.lora_a(dropped)) * 2
        up = self.mlp.up_proj(normed) + self.lora_b(self.lora_a(dropped)) * 2
        return x + self.mlp.down_proj(self.mlp.act_fn(gate) * up)


def test_adapters_that_share_a_dropout_mask_are_not_fused():
    plain = disturbed(SharedDropout())
    assert_layers_agree(converted(plain), plain, False)


def test_weights_gathered_in_fp8_keep_their_own_scales():
    layer = converted(plain := disturbed(Layer()), "tensorwise")
    for i, (name, linear) in enumerate(plain.named_modules()):
        if isinstance(linear, nn.Linear):
            q = twin8.quantize(linear.weight.detach() * (1 + i % 3))
            linear.weight.data = q.dequantize()
            gathered = GatheredWeight(q.data, q.scale, torch.float32)
            layer.get_submodule(name).weight = nn.Parameter(gathered)
    assert_layers_agree(layer, plain, True)


def test_a_retained_graph_gives_the_same_gradients_again():
    layer = converted(disturbed(WithEveryStage()), "delayed")
    y, grad = layer(*inputs()), inputs()[0]
    assert ran_fused(y)
    first, second = (
        torch.autograd.grad(y, list(layer.parameters()), grad, retain_graph=True) for _ in range(2)
    )
    assert_identical(first, second)
    assert_identical(grad, inputs()[0])


def test_inference_equals_training():
    layer = converted(disturbed(WithEveryStage()))
    with torch.inference_mode():
        inferred = layer(*inputs())
    y = layer(*inputs())
    assert ran_fused(y)
    assert_identical(inferred, y.detach())


def test_delayed_scales_serve_fused_and_unfused_steps_in_turn():
    layer = converted(plain := disturbed(Layer()), "delayed", history=1)
    expected = gradients(plain, plain(*inputs()))
    for fused in (True, False, True):
        with (layer if fused else layer.self_attn).register_forward_hook(lambda *_: None):
            y = layer(*inputs())
        assert ran_fused(y) == fused
        assert_agree(gradients(layer, y), expected, 0.4)
        twin8.update_scales(layer)
        assert all(state.history[0] > 0 for state in states_of(layer))


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["gfx942", GPU], indirect=True)
def test_a_new_token_count_reuses_the_plans(backend, plans):
    plain = disturbed(WithEveryStage()).to(backend.device)
    layer, counts = converted(plain), []
    for length in (18, 21, 27, 23, 30):
        arguments = inputs(2, length, device=backend.device)
        y = layer(*arguments)
        assert ran_fused(y)
        assert_agree(gradients(layer, y), gradients(plain, plain(*arguments)), 0.4)
        counts.append(len(plans))
    assert 0 < counts[1] == counts[-1]


def test_a_layer_pickled_by_the_first_release_that_fused_one():
    layer, plain = torch.load(SAMPLES / "fused-layer-v1.pt", weights_only=False), Layer()
    plain.load_state_dict(layer.state_dict(), strict=False)
    assert {(len(each.history), each.margin) for each in states_of(layer)} == {(4, 1)}
    assert_layers_agree(layer, plain, True)
