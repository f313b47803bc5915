"""What a model does not read, and configs that ask for more than the files hold."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file

import twin8
from tests.hf.checkpoint.support import (
    UP,
    edit_json,
    edit_tensors,
    in_one_process,
    is_ignored,
    llama,
    logits,
    saved,
)
from tests.nn.support import assert_identical

pytestmark = in_one_process

ONE_LAYER = {"num_hidden_layers": 1}
ATTENTION = "model.layers.0.self_attn"


def loaded_with_warnings(folder):
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        return twin8.load(folder), [str(each.message) for each in told]


@pytest.mark.parametrize("module", ["mtp", "model.mtp_layers.0", "model.layers.1"])
def test_modules_that_the_model_lacks_are_carried_over(module, twin8_command, tmp_path):
    (model := llama(**ONE_LAYER)).save_pretrained(source := tmp_path / "source")
    extra = {
        f"{module}.fc.weight": torch.randn(8, 8).bfloat16(),
        f"{module}.norm.weight": torch.randn(8),
        f"{module}.mlp.experts.0.up_proj.weight": torch.randn(8, 8),
    }
    edit_tensors(source, lambda tensors: tensors.update(extra))
    status, told, _ = twin8_command("quantize", source, out := tmp_path / "out")
    assert status == 0
    assert f"Carried over {module}.fc.weight" in told
    written = load_file(out / "model.safetensors")
    assert_identical({name: written[name] for name in extra}, extra)
    assert is_ignored(out, f"{module}.fc")
    assert is_ignored(out, f"{module}.mlp.experts.0.up_proj")

    loaded, (warning,) = loaded_with_warnings(out)
    assert all(name in warning for name in extra)
    twin8.freeze(model)
    assert_identical(logits(loaded), logits(model))


@pytest.mark.parametrize(
    "name", [f"{ATTENTION}.q_norm.weight", f"{UP}.bias", "model.norm.bias", "lm_head.lora_A.weight"]
)
def test_an_unknown_tensor_inside_a_layer_is_an_error(name, twin8_command, tmp_path):
    llama(**ONE_LAYER).save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: torch.ones(4)}))
    with pytest.raises(ValueError, match=f"{name} of the checkpoint would go unused"):
        twin8.load(tmp_path)
    status, _, error = twin8_command("quantize", tmp_path, tmp_path / "out")
    assert status == 2
    assert name in error


def test_a_checkpoint_of_the_delayed_recipe_loads_without_its_state(tmp_path):
    twin8.convert(model := llama(**ONE_LAYER), "delayed")
    model.save_pretrained(tmp_path)
    assert f"{UP}.input_scaling.history" in load_file(tmp_path / "model.safetensors")
    loaded, told = loaded_with_warnings(tmp_path)
    assert told == []
    assert_identical(loaded.state_dict(), llama(**ONE_LAYER).state_dict())


@pytest.mark.parametrize(
    "names",
    [["k_scale", "v_scale"], ["kv_scale"], ["k_proj.output_scale"], ["v_proj.v_scale"], []],
    ids=str,
)
def test_scales_of_the_kv_cache_are_passed_over_with_a_warning(names, tmp_path):
    model = saved(tmp_path, **ONE_LAYER)
    edit_tensors(tmp_path, lambda t: t.update({f"{ATTENTION}.{n}": torch.ones(1) for n in names}))
    if len(names) != 1:
        scheme = {"kv_cache_scheme": {"num_bits": 8, "type": "float", "strategy": "tensor"}}
        edit_json(tmp_path / "config.json", lambda c: c["quantization_config"].update(scheme))
    loaded, (warning,) = loaded_with_warnings(tmp_path)
    assert "KV-cache scales are unused" in warning
    assert_identical(logits(loaded), logits(model))


@pytest.mark.parametrize("has_base", [True, False])
def test_an_adapter_is_refused_by_name(has_base, twin8_command, tmp_path):
    peft = pytest.importorskip("peft")
    if has_base:
        llama(**ONE_LAYER).save_pretrained(tmp_path)
    adapted = peft.get_peft_model(llama(**ONE_LAYER), peft.LoraConfig(init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"holds a PEFT adapter \(adapter_config\.json\)"):
        twin8.load(tmp_path)
    assert "PEFT adapter" in twin8_command("quantize", tmp_path, tmp_path / "out")[2]


def test_tensors_that_a_model_works_out_may_be_missing(transformers, tmp_path):
    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "vocab_size": 64}
    tokens = {"pad_token_id": 1, "decoder_start_token_id": 1, "max_position_embeddings": 16}
    config = transformers.MarianConfig(**sizes, **tokens, encoder_layers=1, decoder_layers=1)
    (model := transformers.MarianMTModel(config)).save_pretrained(tmp_path)
    assert "model.encoder.embed_positions.weight" not in load_file(tmp_path / "model.safetensors")
    assert_identical(twin8.load(tmp_path).state_dict(), model.state_dict())


GPT2 = {"model_type": "gpt2", "n_embd": 8, "n_head": 1}
TOO_LARGE = {
    "100000000 layers in n_layer": {**GPT2, "n_layer": 10**8},
    "100000000 labels in num_labels": {**GPT2, "num_labels": 10**8},
    "100000000 layers in text_config.num_hidden_layers": {
        "model_type": "gemma3",
        "text_config": {"num_hidden_layers": 10**8},
    },
    "100000000 depths in depths": {"model_type": "swin", "depths": [2, 10**8]},
    "far more layers than the checkpoint's 12 tensors": {
        "model_type": "switch_transformers",
        "architectures": ["SwitchTransformersModel"],
        "num_experts": 10**8,
    },
}


@pytest.mark.parametrize("words", TOO_LARGE)
def test_a_model_is_bounded_by_what_the_files_hold(words, tmp_path):
    llama(**ONE_LAYER).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(TOO_LARGE[words]))
    with pytest.raises(ValueError, match=words):
        twin8.load(tmp_path)


def test_tables_that_no_file_holds_are_bounded_too(transformers, tmp_path):
    config = transformers.GPTJConfig(n_embd=8, n_head=1, n_layer=1, rotary_dim=4, vocab_size=8)
    transformers.GPTJModel(config).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(n_positions=10**11))
    with pytest.raises(ValueError, match=r"no file holds, such as \S+\.embed_positions"):
        twin8.load(tmp_path)
