"""QLoRA: adapters that are merged into frozen layers."""

import copy

import pytest
import torch

import twin8
from tests.hf.checkpoint.support import TOKENS, UP, each_scheme, frozen, in_one_process, llama
from tests.hf.fused.support import fused_calls
from tests.nn.support import assert_identical

pytestmark = in_one_process


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def adapted(peft, model, config=None):
    config = config or peft.LoraConfig(target_modules=["q_proj", "up_proj"])
    return disturbed(peft.get_peft_model(model, config))


@torch.no_grad()
def disturbed(model):
    for each in filter(lambda each: each.requires_grad, model.parameters()):
        each += 0.05 * torch.randn_like(each)
    return model.eval()


@each_scheme
def test_train_merge_save_and_load(scheme, peft, tmp_path):
    model = peft.prepare_model_for_kbit_training(frozen(scheme))
    before, schemes = model(TOKENS, labels=TOKENS).loss, repr(model)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 5e-4)
    for _ in range(4):
        optimizer.zero_grad()
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    with torch.no_grad():
        gain = before - model(TOKENS, labels=TOKENS).loss
        merged = model.merge_and_unload()
        with fused_calls() as calls:
            result = merged(TOKENS, labels=TOKENS)
        assert len(calls) == 2
        assert repr(merged) == schemes
        assert gain > 0.05
        assert (before - result.loss) / gain == pytest.approx(1, abs=0.15)
        merged.save_pretrained(tmp_path)
        assert_identical(twin8.load(tmp_path)(TOKENS).logits, result.logits)
    with pytest.raises(TypeError, match="cannot be changed"):
        merged.get_submodule(UP).weight.data += 1


@pytest.mark.parametrize("kind", ["dora", "bias", "ia3", "conv1d", "conv1d frozen later"])
@torch.no_grad()
def test_each_kind_of_adapter_keeps_its_outputs(kind, peft, transformers):
    if kind.startswith("conv1d"):
        config = transformers.GPT2Config(vocab_size=64, n_embd=64, n_layer=1, n_head=2)
        model, names = transformers.GPT2LMHeadModel(config).eval(), ["c_attn", "c_proj"]
    else:
        model, names = llama(mlp_bias=True), ["up_proj", "down_proj"]
    base, is_later = model(TOKENS).logits, kind.endswith("later")
    options = {"use_dora": kind == "dora", "lora_bias": kind == "bias", "fan_in_fan_out": is_later}
    config = peft.LoraConfig(target_modules=names, **options)
    if kind == "ia3":
        config = peft.IA3Config(target_modules=names, feedforward_modules=names[1:])
    if not is_later:
        twin8.freeze(model, "int8")
    model = adapted(peft, model, config)
    if is_later:
        twin8.freeze(model, "int8")
    expected = model(TOKENS).logits
    merged = model.merge_and_unload(safe_merge=True)
    assert (merged(TOKENS).logits - expected).norm() < 0.2 * (base - expected).norm()


@torch.no_grad()
def test_a_refused_merge_changes_nothing_and_unload_gives_the_base_back(peft):
    model = adapted(peft, frozen("int4"))
    expected = model(TOKENS).logits
    with pytest.raises(TypeError, match=r"use merge_and_unload"):
        model.merge_adapter()
    assert_identical(model(TOKENS).logits, expected)
    model.base_model.model.model.layers[0].self_attn.q_proj.lora_B.default.weight[0] = torch.nan
    with pytest.raises(ValueError, match="NaNs detected"):
        model.merge_and_unload()
    assert_identical(model.unload()(TOKENS).logits, frozen("int4")(TOKENS).logits)


def test_peft_counts_frozen_weights(peft):
    plain, ours = adapted(peft, llama()), adapted(peft, frozen("int4"))
    assert ours.get_nb_trainable_parameters() == plain.get_nb_trainable_parameters()


@pytest.mark.gpu
@each_scheme
@torch.no_grad()
def test_a_merge_on_a_gpu_keeps_the_outputs(scheme, peft):
    base, tokens = frozen(scheme, "cuda", dtype=torch.bfloat16), TOKENS.cuda()
    model = adapted(peft, copy.deepcopy(base))
    expected = model(tokens).logits.float()
    error = model.merge_and_unload()(tokens).logits - expected
    assert error.norm() < 0.4 * (base(tokens).logits - expected).norm()
