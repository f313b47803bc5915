"""Models whose published tensors are not those in memory, against transformers' own writer."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file

import twin8
from tests.hf.checkpoint.support import (
    FAMILIES,
    UP,
    WHOLE_STACKS,
    edit_json,
    edit_tensors,
    in_one_process,
    is_ignored,
    llama,
    logits,
    of_family,
    real_weights,
)
from tests.hf.checkpoint.test_save import fill_as_the_samples
from tests.nn.support import assert_identical
from tests.support import SAMPLES

pytestmark = in_one_process

each_family = pytest.mark.parametrize("family", FAMILIES)
EXPERT = "model.layers.0.block_sparse_moe.experts.{}.w1.weight"


@each_family
def test_plain_checkpoints_load(family, tmp_path):
    (model := of_family(family)).save_pretrained(tmp_path)
    loaded = twin8.load(tmp_path)
    assert_identical(loaded.state_dict(), model.state_dict())
    assert_identical(logits(loaded), logits(model))


@pytest.mark.parametrize(
    ("family", "skip"),
    [(family, None) for family in FAMILIES if family not in WHOLE_STACKS]
    + [(family, "*.experts") for family in FAMILIES if family != "llava"],
)
def test_a_save_has_the_published_tensors_and_names_all_that_are_plain(family, skip, tmp_path):
    (model := of_family(family)).save_pretrained(tmp_path / "plain")
    twin8.freeze(model, "fp8", skip=skip)
    twin8.save(model, out := tmp_path / "out")
    published, ours = (load_file(side / "model.safetensors") for side in (tmp_path / "plain", out))
    quantized = {name.removesuffix("_scale") for name in ours if name.endswith(".weight_scale")}
    assert ours.keys() == published.keys() | {f"{name}_scale" for name in quantized}
    assert any(".experts." in name for name in quantized) == (not skip and family != "llava")
    for name, tensor in published.items():
        layer = name.rpartition(".")[0]
        if name in quantized:
            assert not is_ignored(out, layer)
            continue
        assert_identical(ours[name], tensor)
        if ".experts." in name:  # vLLM asks under this name, whatever the files call it
            assert is_ignored(out, name.partition(".experts.")[0] + ".experts.0.gate_proj")
        elif tensor.ndim == 2 and name.endswith(".weight") and "embed" not in name:
            assert is_ignored(out, layer)
    assert_identical(real_weights(twin8.load(out)), real_weights(model))


def test_the_command_gives_back_the_names_that_it_read(twin8_command, tmp_path):
    of_family("mixtral").save_pretrained(tmp_path / "plain")
    assert twin8_command("quantize", tmp_path / "plain", tmp_path / "out")[0] == 0
    assert EXPERT.format(11) in load_file(tmp_path / "out/model.safetensors")


@pytest.mark.parametrize("version", [1, 2])
def test_the_saved_samples_of_a_mixtral_load(version, tmp_path):
    sizes = {"num_local_experts": 2, "vocab_size": 8, "intermediate_size": 8}
    fill_as_the_samples(expected := of_family("mixtral", **sizes))
    twin8.freeze(expected, "int8", skip="*.experts")
    loaded = twin8.load(SAMPLES / f"checkpoint-mixtral-v{version}")
    assert_identical(real_weights(loaded), real_weights(expected))
    twin8.save(loaded, tmp_path)
    assert EXPERT.format(1) in load_file(tmp_path / "model.safetensors")


EXPERT_FAULTS = {
    "missing number 3": lambda t: t.update({EXPERT.format(12): t.pop(EXPERT.format(3))}),
    "gate_up_proj cannot be made of": lambda t: t.pop(EXPERT.format(11)),
    "w1 is quantized, but config.json has no": lambda t: t.update(
        {EXPERT.format(0): t[EXPERT.format(0)].char()}
    ),
    "0.w1.extra of the checkpoint would go unused": lambda t: t.update(
        {EXPERT.format(0).replace("weight", "extra"): torch.ones(1)}
    ),
}


@pytest.mark.parametrize("words", EXPERT_FAULTS)
def test_experts_that_cannot_be_stacked_are_named(words, tmp_path):
    of_family("mixtral").save_pretrained(tmp_path)
    edit_tensors(tmp_path, EXPERT_FAULTS[words])
    with pytest.raises(ValueError, match=words):
        twin8.load(tmp_path)


def test_frozen_layers_that_are_published_joined_keep_their_names(transformers, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 64}
    model = transformers.NomicBertModel(
        transformers.NomicBertConfig(**sizes, num_attention_heads=2)
    )
    model.save_pretrained(tmp_path / "plain")
    assert any("Wqkv" in name for name in load_file(tmp_path / "plain/model.safetensors"))
    loaded = twin8.load(tmp_path / "plain")
    assert_identical(loaded.state_dict(), model.state_dict())
    twin8.freeze(loaded, "int4")
    with pytest.warns(UserWarning, match=r"layers\.0\.self_attn\.q_proj, .* keep the names"):
        twin8.save(loaded, tmp_path / "out")
    assert_identical(real_weights(twin8.load(tmp_path / "out")), real_weights(loaded))


def test_names_that_only_the_users_key_mapping_explains_are_not_written(transformers, tmp_path):
    def renamed(tensors):
        for name in list(tensors):
            tensors[name.replace("model.layers", "net.blocks")] = tensors.pop(name)

    llama().save_pretrained(tmp_path / "plain")
    edit_tensors(tmp_path / "plain", renamed)
    mapping = {"net.blocks": "model.layers"}
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "plain", key_mapping=mapping)
    twin8.freeze(model)
    with pytest.warns(UserWarning, match="keep the names"):
        twin8.save(model, tmp_path / "out")
    assert_identical(real_weights(twin8.load(tmp_path / "out")), real_weights(model))


def test_schemes_are_found_by_either_name(tmp_path):
    twin8.freeze(model := of_family("llava"), "int8", skip=["*.mlp"])
    twin8.freeze(model, "fp8")
    twin8.save(model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    names = [
        "model.language_model.layers.0.mlp.up_proj",
        "language_model.model.layers.0.mlp.up_proj",
    ]
    groups = config["quantization_config"]["config_groups"].values()
    assert any({*names} <= {*group["targets"]} for group in groups)

    def only_published(config):
        for group in config["quantization_config"]["config_groups"].values():
            group["targets"] = [name for name in group["targets"] if not name.startswith("model.")]

    edit_json(tmp_path / "config.json", only_published)
    assert_identical(real_weights(twin8.load(tmp_path)), real_weights(model))


def test_a_save_warns_of_layers_that_serving_engines_cannot_join(tmp_path):
    twin8.freeze(model := llama(), "int8", skip=[UP, "*.1.self_attn.k_proj"])
    twin8.freeze(model, "fp8", skip=[UP])
    with pytest.warns(UserWarning, match="schemes differ") as told:
        twin8.save(model, tmp_path)
    (message,) = (str(each.message) for each in told)
    assert UP in message
    assert "layers.1.self_attn.k_proj" in message
    assert "layers.0.self_attn" not in message
    twin8.freeze(model := llama(), "int8", skip=["*.down_proj"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        twin8.save(model, tmp_path)
