"""PEFT's LoRA leaves a decoder layer fused."""

import copy

import pytest
import torch

import twin8
from tests.hf.fused.support import (
    BOTH,
    NEITHER,
    TOKENS,
    assert_models_agree,
    fused_calls,
    in_one_process,
    step,
    tiny,
)
from tests.nn.decoder import RECIPES, assert_agree, converted
from tests.nn.support import GPU, assert_identical, distance, unemulated
from tests.nn.unrounded import no_rounding

pytestmark = in_one_process


@pytest.fixture(autouse=True)
def peft():
    return pytest.importorskip("peft")


def lora(**options):
    import peft

    usual = {"r": 4, "lora_alpha": 2, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(**usual | options)


def adapted(model, **options):
    import peft

    torch.manual_seed(0)
    return peft.get_peft_model(model, lora(**options))


def pair(family="llama", recipe="rowwise", dtype=torch.float32, **options):
    """Both with adapters. The converted one has run fused without them."""
    model = converted(plain := tiny(family).to(dtype), recipe)
    model(TOKENS)
    return adapted(model, **options), adapted(plain, **options)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_added_after_convert(family, recipe):
    model, plain = pair(family, recipe)
    for _ in range(1 + (recipe == "delayed")):
        assert_models_agree(model, plain)
        twin8.update_scales(model)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": ["k_proj", "up_proj"]},
        {"target_modules": ["o_proj", "gate_proj"], "bias": "all"},
        {"target_modules": ["down_proj"]},
        {"use_rslora": True, "rank_pattern": {"k_proj": 1}, "alpha_pattern": {"up_proj": 5}},
    ],
)
def test_added_before_convert(options):
    model = copy.deepcopy(plain := adapted(tiny(), **options))
    assert "fused decoder layers: 2 of 2" in str(twin8.convert(model))
    assert_models_agree(model, plain)


def test_trained_norms_beside_the_adapters():
    assert_models_agree(*pair("qwen3", modules_to_save=["input_layernorm", "q_norm"]), NEITHER)


@pytest.mark.parametrize("autocast", [False, True])
def test_fp32_adapters_on_a_bf16_model(autocast):
    model, plain = pair(dtype=torch.bfloat16)
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        assert_models_agree(model, plain, most=0.1)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("backend", "recipe"),
    [("gfx942", "rowwise"), *(pytest.param("gpu", each, marks=GPU.marks) for each in RECIPES)],
    indirect=["backend"],
)
def test_with_kernels(backend, recipe):
    model, plain = (each.to(backend.device) for each in pair("llama", recipe, torch.bfloat16))
    got, expected = step(model, BOTH), step(plain)
    assert distance(got["output"], expected["output"]) < 0.2
    assert_agree(got, expected, 0.7)


def test_several_adapters_and_a_choice_among_them():
    models = pair()
    for model in models:
        torch.manual_seed(1)
        model.add_adapter("other", lora(r=2, target_modules=["k_proj", "down_proj"]))
    for active in ("default", "other", ["default", "other"], ["other", "default"], "default"):
        for model in models:
            model.base_model.set_adapter(active)
        assert_models_agree(*models)


@no_rounding()
def assert_logits_agree(model, plain, calls=2, **arguments):
    with fused_calls() as made:
        got = model(TOKENS, **arguments).logits
    assert distance(got, plain(TOKENS, **arguments).logits) < 1e-4
    assert len(made) == calls


def test_disabled():
    model, plain = pair()
    assert_models_agree(model, plain)
    with model.disable_adapter():
        assert_logits_agree(model, tiny())
    assert_models_agree(model, plain)


def test_merged_and_unmerged():
    model, plain = pair()
    assert_models_agree(model, plain)
    model.merge_adapter()
    assert_logits_agree(model, plain)
    model.unmerge_adapter()
    assert_models_agree(model, plain)
    model.merge_adapter()
    with model.disable_adapter(), no_rounding():  # PEFT's forward unmerges them
        assert distance(model(TOKENS).logits, tiny()(TOKENS).logits) < 1e-4
    assert_models_agree(model, plain)
    assert_logits_agree(model.merge_and_unload(), plain)


def test_a_changed_scaling(peft):
    models = pair()
    assert_models_agree(*models)
    for model in models:
        model.get_decoder().layers[0].self_attn.v_proj.scaling["default"] = 3
        model.get_decoder().layers[1].mlp.up_proj.scale_layer(0.25)
    assert_models_agree(*models)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}])
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_other_kinds_are_right_though_unfused(options):
    assert_models_agree(*pair(**options), NEITHER)


def test_an_adapter_for_each_row():
    model, plain = (each.eval() for each in pair())
    assert_logits_agree(model, plain, 0, adapter_names=["default", "__base__"])
    assert_logits_agree(model, plain)


class Masked(torch.nn.Module):
    def __init__(self, kept, p):
        super().__init__()
        self.kept, self.p = kept, p

    def forward(self, x):
        return x * self.kept / (1 - self.p)


@no_rounding()
def test_dropout_equals_the_plain_models_with_the_same_masks(monkeypatch):
    model, plain = pair(lora_dropout=0.25)
    masks, draw = [], torch.Tensor.bernoulli_
    monkeypatch.setattr(torch.Tensor, "bernoulli_", lambda *a: masks.append(draw(*a)) or a[0])
    got = step(model, BOTH)

    order = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    for i, layer in enumerate(plain.get_decoder().layers):
        children = dict([*layer.self_attn.named_children(), *layer.mlp.named_children()])
        for name, kept in zip(order, masks[7 * i : 7 * i + 7], strict=True):
            children[name].lora_dropout["default"] = Masked(kept, 0.25)
    assert_agree(got, step(plain))

    rows = torch.stack([each.flatten()[:448].float() for each in masks])
    assert abs(rows.mean() - 0.75) < 0.02
    assert (rows.corrcoef() - torch.eye(14)).abs().max() < 0.2


def test_dropout_follows_the_mode_and_the_seed():
    model, plain = pair(lora_dropout=0.25)
    assert_identical(step(model, BOTH), step(model, BOTH))
    assert not torch.equal(model(TOKENS).logits, model(TOKENS).logits)
    assert_models_agree(model.eval(), plain.eval())


@pytest.mark.parametrize("reentrant", [False, True])
@unemulated
def test_recomputation_draws_the_same_masks(backend, reentrant):
    model = pair(lora_dropout=0.25)[0].to(backend.device)
    model.set_attn_implementation("eager")
    expected = step(model, BOTH)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    with fused_calls() as calls:
        assert_identical(step(model), expected)
    assert len(calls) >= 2


@pytest.mark.heavy
def test_compiles_as_one_graph():
    torch.compiler.reset()
    model = converted(adapted(tiny(num_hidden_layers=1)))
    expected = model(TOKENS, use_cache=False).logits
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert distance(compiled(TOKENS, use_cache=False).logits, expected) < 0.1
