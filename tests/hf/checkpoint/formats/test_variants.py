"""Files as their makers vary them, and as they get damaged."""

import copy
import json
import os
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import twin8
from tests.hf.checkpoint.formats.test_reading import SMALL_EXPERTS
from tests.hf.checkpoint.formats.writers import FORMATS, awq, gptq, modelopt, write_llama
from tests.hf.checkpoint.support import (
    UP,
    edit_json,
    edit_tensors,
    in_one_process,
    llama,
    logits,
    real_weights,
)
from tests.hf.checkpoint.test_experts import EXPERTS, write
from tests.nn.support import assert_identical, distance
from tests.support import E4M3, NAN
from twin8.hf.checkpoint import unread

pytestmark = [in_one_process, pytest.mark.filterwarnings("ignore:twin8 does not round inputs")]

DOWN = UP.replace("up", "down")


def nested(algorithm, **more):
    told = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
    return {"producer": {"name": "modelopt", "version": "0.19.0"}, "quantization": told | more}


OLD_GPTQ = {"bits": 4, "group_size": 32, "desc_act": False, "sym": False}
OLD_AWQ = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
OWN_FILES = {
    "gptq": ("quantize_config.json", OLD_GPTQ),
    "awq": ("quant_config.json", OLD_AWQ),
    "modelopt fp8": ("hf_quant_config.json", nested("FP8")),
    "modelopt nvfp4": ("hf_quant_config.json", nested("NVFP4", group_size=16)),
}


@pytest.mark.parametrize("name", OWN_FILES)
def test_settings_that_are_only_in_the_makers_own_file(name, tmp_path):
    real, (file, told) = write_llama(tmp_path, None, FORMATS[name][1]), OWN_FILES[name]
    (tmp_path / file).write_text(json.dumps(told, indent=2), "utf-8-sig", newline="\r\n")
    assert_identical(real_weights(twin8.load(tmp_path)), real)


def test_the_convention_may_be_only_in_the_makers_own_file(tmp_path):
    told, quantize = gptq(maker="v2")
    real = write_llama(tmp_path, OLD_GPTQ | {"quant_method": "gptq"}, quantize)
    (tmp_path / "quantize_config.json").write_text(json.dumps(told))
    assert_identical(real_weights(twin8.load(tmp_path)), real)
    edit_json(tmp_path / "config.json", lambda c: c["quantization_config"].update(format="gptq"))
    with pytest.raises(ValueError, match=r"settings disagree.*gptq_v2"):
        twin8.load(tmp_path)
    edit_json(
        tmp_path / "config.json",
        lambda c: c["quantization_config"].update(checkpoint_format="gptq"),
    )
    with pytest.raises(ValueError, match=r"but quantize_config\.json has 'gptq_v2'"):
        twin8.load(tmp_path)


def test_an_old_autogptq_folder(tmp_path):
    """It has its own name for the weights, no g_idx, and biases of zeros."""
    told, quantize = gptq(has_g_idx=False)
    real = write_llama(tmp_path, told, quantize)
    edit_tensors(tmp_path, lambda t: t.update({f"{UP}.bias": torch.zeros(192)}))
    (tmp_path / "model.safetensors").rename(file := tmp_path / "gptq_model-4bit-32g.safetensors")
    assert_identical(real_weights(twin8.load(tmp_path)), real)
    file.rename(tmp_path / "mine.safetensors")
    with pytest.raises(ValueError, match=r"if mine\.safetensors holds all the weights, rename"):
        twin8.load(tmp_path)


SAVED = {"config.json", "generation_config.json", "model.safetensors"}


@pytest.mark.parametrize(
    ("name", "is_in_config", "weights"),
    [("gptq", True, "model"), ("gptq", False, "gptq_model-4bit-32g"), ("awq", False, "model")],
)
def test_a_save_replaces_the_makers_own_files(name, is_in_config, weights, tmp_path):
    (told, quantize), (file, own) = FORMATS[name], OWN_FILES[name]
    real = write_llama(tmp_path, told if is_in_config else None, quantize)
    (tmp_path / "model.safetensors").rename(tmp_path / f"{weights}.safetensors")
    (mine,) = {"quantize_config.json", "quant_config.json"} - {file}
    (tmp_path / file).write_text(json.dumps(own))
    (tmp_path / mine).write_text('{"notes": "of my script"}')
    twin8.save(twin8.load(tmp_path), tmp_path)
    assert {*os.listdir(tmp_path)} == {*SAVED, mine}
    assert_identical(real_weights(twin8.load(tmp_path)), real)


@pytest.mark.parametrize("name", ["gptq", "modelopt nvfp4"])
def test_a_save_keeps_the_makers_settings_until_it_switches(name, tmp_path, monkeypatch):
    def replace(hidden, path, replace=os.replace):
        if path.name == "config.json":  # a kill may come now
            seen.append(real_weights(twin8.load(tmp_path)))
        replace(hidden, path)

    real, (file, own) = write_llama(tmp_path, None, FORMATS[name][1]), OWN_FILES[name]
    (tmp_path / file).write_text(json.dumps(own))
    model, seen = twin8.load(tmp_path), []
    monkeypatch.setattr(os, "replace", replace)
    twin8.save(model, tmp_path)
    assert_identical(seen[0], real)
    assert {*os.listdir(tmp_path)} == SAVED


def test_a_save_spares_autogptqs_pickled_weights_their_settings(tmp_path):
    write_llama(tmp_path, *gptq())
    model = twin8.load(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.bin")
    with pytest.raises(ValueError, match=r"another format, gptq_model-4bit-32g\.bin"):
        twin8.save(model, tmp_path)


@pytest.mark.parametrize("recipe", ['{"bits": 4}', '{"bits": 3}', "[4, 8]"])
def test_a_recipe_beside_plain_weights_is_the_users_file(recipe, twin8_command, tmp_path):
    llama().save_pretrained(plain := tmp_path / "plain")
    (plain / "quantize_config.json").write_text(recipe)
    assert twin8_command("quantize", plain, tmp_path / "out")[0] == 0
    twin8.freeze(model := twin8.load(plain))
    twin8.save(model, plain)
    assert {*os.listdir(plain)} == {*SAVED, "quantize_config.json"}


def test_old_causal_masks_are_ignored_and_a_layers_bias_is_not():
    attention = torch.nn.ModuleDict({"attention": torch.nn.Linear(2, 2, bias=False)})
    model = torch.nn.Sequential(torch.nn.ModuleDict({"attention": attention, "attn": attention}))
    model._keys_to_ignore_on_load_unexpected = None

    def kept(*names):
        return unread.worth_keeping(model, {name: SimpleNamespace(name=name) for name in names})

    assert kept("0.attention.bias", "0.attention.masked_bias", "0.attn.bias") == []
    with pytest.raises(ValueError, match=r"0\.attn\.attention\.bias of the checkpoint would go"):
        kept("0.attn.attention.bias")


@pytest.mark.parametrize("claim", [{"sym": True}, {"desc_act": False}], ids=str)
def test_the_tensors_win_over_a_config_that_says_less(claim, tmp_path):
    told, quantize = gptq(desc_act=True)
    real = write_llama(tmp_path, told | claim, quantize)
    assert_identical(real_weights(twin8.load(tmp_path)), real)


def test_zero_points_that_autogptq_overwrote(tmp_path):
    write_llama(tmp_path, *gptq())
    edit_tensors(tmp_path, lambda t: t[f"{UP}.qzeros"][0, 0].bitwise_or_(-1 << 8))
    with pytest.warns(UserWarning, match=f"{UP}.qzeros looks damaged"):
        zero = twin8.load(tmp_path).get_submodule(UP).quantized_weight.zero
    assert zero[2:8, 0].tolist() == [-8] * 6


def only_down(special, usual):
    return lambda weight: (special if weight.shape[1] == 192 else usual)(weight)


def test_each_makers_rules_for_single_layers(tmp_path):
    told, usual = gptq()
    rules = told | {"dynamic": {r"+:.*\.down_proj": {"bits": 8, "group_size": 64}, "-:head": {}}}
    (by_tensor, fp8), (in_mx, mxfp4) = FORMATS["quark fp8"], FORMATS["quark mxfp4"]
    globs = by_tensor | {"layer_quant_config": {"*down_proj": in_mx["global_quant_config"]}}
    layers = {f"model.layers.0.self_attn.{each}_proj": modelopt("FP8") for each in "qkvo"}
    layers |= {UP: modelopt("FP8"), UP.replace("up", "gate"): modelopt("FP8")}
    listed = modelopt("MIXED_PRECISION") | {"quantized_layers": layers | {DOWN: modelopt("MXFP4")}}
    for told, quantize in [
        (rules, only_down(gptq(8, 64)[1], usual)),
        (globs, only_down(mxfp4, fp8)),
        (listed, only_down(mxfp4, fp8)),
    ]:
        real = write_llama(tmp_path, told, quantize)
        assert_identical(real_weights(twin8.load(tmp_path)), real)


def test_scales_of_the_kv_cache_are_said_to_be_unused(tmp_path):
    for name, scale in [("quark fp8", "k_proj.output_scale"), ("modelopt fp8", "k_proj.k_scale")]:
        real, key = write_llama(tmp_path, *FORMATS[name]), f"model.layers.0.self_attn.{scale}"
        edit_tensors(tmp_path, lambda t, key=key: t.update({key: torch.ones(())}))
        with pytest.warns(UserWarning, match="KV-cache scales are unused"):
            assert_identical(real_weights(twin8.load(tmp_path)), real)


def pack_layer(model, folder, name, form, is_transposed=False, **more):
    """Writes the model with this layer quantized, and gives the layer its real values."""
    weight = model.get_submodule(name).weight.data
    own, real = form[1](weight := weight.T if is_transposed else weight)
    weight.copy_(real)
    model.save_pretrained(folder, save_original_format=False)

    def pack(tensors):
        tensors.pop(f"{name}.weight", None)
        tensors.update({f"{name}.{key}": t for key, t in own.items()} | more)

    edit_tensors(folder, pack)
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=form[0]))


def test_gpt2s_transposed_layers(transformers, tmp_path):
    config = transformers.GPT2Config(vocab_size=64, n_embd=64, n_layer=1, n_head=2, n_positions=16)
    plain = transformers.GPT2LMHeadModel(config).eval()
    pack_layer(plain, tmp_path, "transformer.h.0.attn.c_proj", gptq(desc_act=True), True)
    assert distance(logits(twin8.load(tmp_path)), logits(plain)) < 1e-5


def test_awqs_scaled_activation(transformers, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.GPTNeoXConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    plain, mlp = transformers.GPTNeoXForCausalLM(config).eval(), "gpt_neox.layers.0.mlp"
    scales = torch.rand(64) + 0.2
    pack_layer(plain, tmp_path, f"{mlp}.dense_4h_to_h", awq(), **{f"{mlp}.act.scales": scales})
    plain.get_submodule(mlp).dense_4h_to_h.weight.data /= scales
    model = twin8.load(tmp_path)
    assert distance(logits(model), logits(plain)) < 1e-5
    with pytest.raises(ValueError, match=r"act\.scales is not in the model that its config"):
        twin8.save(model, tmp_path / "again")


def test_gptqs_experts_with_biases_of_zeros_and_orders_that_differ(tmp_path):
    plain = write(tmp_path, *gptq(desc_act=True), num_local_experts=3, **SMALL_EXPERTS)
    up = f"{EXPERTS}.1.up_proj"
    edit_tensors(tmp_path, lambda t: t.update({f"{up}.bias": torch.zeros(64)}))
    assert_identical(real_weights(twin8.load(tmp_path)), real_weights(plain))
    edit_tensors(tmp_path, lambda t: t.update({f"{up}.g_idx": t[f"{up}.g_idx"].flip(0)}))
    with pytest.raises(ValueError, match=f"{up} as one GEMM.*different activation orders"):
        twin8.load(tmp_path)
    edit_tensors(tmp_path, lambda t: t[f"{up}.bias"].fill_(1))
    with pytest.raises(ValueError, match=f"{up}.bias of the checkpoint would go unused"):
        twin8.load(tmp_path)


def of_quark(**terms):
    return lambda told: told["global_quant_config"].update(terms)


SETTING_FAULTS = [
    ("gptq", {"bits": 2}, "have 2 bits.* only with 4 or 8"),
    ("gptq", {"bits": 3}, "have 3 bits.* only with 4 or 8"),
    ("gptq", {"dynamic": {".*up_proj": {"bits": 3}}}, "have 3 bits"),
    ("gptq", {"dynamic": {"(": {}}}, "is no pattern"),
    ("gptq", {"bits": 8}, r"qweight must be int32 of shape"),
    ("gptq", {"group_size": 64}, r"scales must be floats of shape"),
    ("gptq", {"group_size": 16}, "group_size is 16"),
    ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
    ("gptq", {"is_marlin_format": True}, "packing is 'marlin'"),
    ("gptq", {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
    ("gptq", {"meta": {"rotation": "hadamard"}}, "rotation"),
    ("gptq", {"adapter": {"name": "lora", "rank": 32}}, "adapter"),
    ("gptq", {"quant_method": "awq"}, "qweight must be int32 of shape"),
    ("gptq 8 bits", {"checkpoint_format": "gptq"}, 'probably should be "gptq_v2"'),
    ("gptq reordered", {"checkpoint_format": "gptq_v2"}, 'probably should be "gptq"'),
    ("awq", {"bits": 3}, "have 3 bits.* only with 4 bits"),
    ("awq", {"version": "gemv"}, "version is 'gemv'"),
    ("awq", {"backend": "llm-awq"}, "backend is 'llm-awq'"),
    ("awq", {"pack_method": "order"}, "pack_method is 'order'"),
    ("awq", {"zero_point": False}, "zero_point is false"),
    ("awq", {"quant_method": "gptq", "sym": False}, "qweight must be int32 of shape"),
    ("quark fp8", {"export": {"weight_format": "fake_quantized"}}, "'fake_quantized'"),
    ("quark fp8", {"algo_config": [{"name": "rotation", "r4": True}]}, "r4"),
    ("quark fp8", {"global_quant_config": None}, "global_quant_config must be a JSON object"),
    ("quark fp8", of_quark(weight={"dtype": "fp8_e5m2"}), "dtype of weights is 'fp8_e5m2'"),
    ("quark fp8", of_quark(weight=[{}, {}]), "in stages"),
    ("quark fp8", of_quark(input_tensors={"dtype": "int8"}), "input_tensors of .*int8"),
    ("quark fp8", of_quark(output_tensors={"dtype": "fp8_e4m3"}), "quantized output_tensors"),
    ("quark mxfp4", of_quark(weight={"dtype": "fp4", "group_size": 16}), "scaling of fp4"),
    ("modelopt fp8", {"quant_algo": "W4A16_AWQ"}, "quant_algo is 'W4A16_AWQ'"),
    ("modelopt nvfp4", {"group_size": 32}, "group_size for NVFP4 is 32"),
    ("modelopt mxfp4", {"quant_algo": "NVFP4"}, "weight_scale_2 is missing"),
    ("modelopt nvfp4", {"quant_algo": "MXFP4"}, "weight_scale must be uint8"),
]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Each format's files, written once."""
    pytest.importorskip("transformers")
    root = tmp_path_factory.mktemp("originals")
    for name, form in FORMATS.items():
        write_llama(root / name, *form)
    return {name: {p.name: p.read_bytes() for p in (root / name).iterdir()} for name in FORMATS}


def restore(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)


@pytest.mark.parametrize(("name", "fault", "words"), SETTING_FAULTS)
def test_a_setting_that_cannot_be_honoured_is_named(name, fault, words, originals, tmp_path):
    restore(tmp_path, originals[name])
    told = copy.deepcopy(FORMATS[name][0])
    fault(told) if callable(fault) else told.update(fault)
    edit_json(tmp_path / "config.json", lambda config: config.update(quantization_config=told))
    with pytest.raises(ValueError, match=words):
        twin8.load(tmp_path)


JUNK = [None, True, False, 0, -1, 4.0, 64, "", "4", "false", [], [{}], {}, {"a": 1}]


def places_in(told):
    for key, value in told.items():
        yield told, key
        if isinstance(value, dict):
            yield from places_in(value)


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=40)
@given(st.sampled_from([*FORMATS]), st.sampled_from(JUNK), st.data())
def test_no_setting_makes_the_weights_wrong(originals, tmp_path_factory, name, junk, data):
    restore(folder := tmp_path_factory.mktemp("junk"), originals[name])
    real, told = real_weights(twin8.load(folder)), copy.deepcopy(FORMATS[name][0])
    holder, key = data.draw(st.sampled_from([*places_in(told)]))
    holder[key] = junk
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=told))
    try:
        model = twin8.load(folder)
    except ValueError:
        return
    assert_identical(real_weights(model), real)


def first_is(value):
    def change(tensor):
        tensor.view(-1)[0] = value
        return tensor

    return change


TENSOR_FAULTS = [
    ("gptq reordered", "g_idx", first_is(4), "must lie from 0 to 3, but ranges from 0 to 4"),
    ("gptq reordered", "g_idx", first_is(-1), "must lie from 0 to 3, but ranges from -1"),
    ("gptq 8 bits", "g_idx", first_is(1), "must lie from 0 to 0"),
    ("gptq", "g_idx", first_is(1), "must give each group 32 columns"),
    ("gptq", "g_idx", lambda t: t[1:], r"must have the shape \[128\]"),
    ("gptq", "g_idx", torch.Tensor.float, "must be a tensor of int32 or int64"),
    ("gptq", "scales", first_is(NAN), "has a NaN"),
    ("gptq", "qzeros", torch.Tensor.half, "must be int32"),
    ("gptq", "bias", lambda _: torch.ones(192), "of the checkpoint would go unused"),
    ("gptq", "weight", lambda _: torch.ones(192, 128), "of the checkpoint would go unused"),
    ("awq", "g_idx", lambda _: torch.zeros(128).int(), "of the checkpoint would go unused"),
    ("quark fp8", "weight", lambda t: t.to(torch.float8_e5m2), "must be float8_e4m3fn"),
    ("quark mxfp4", "weight_scale", first_is(255), "has a NaN"),
    ("modelopt nvfp4", "weight", lambda t: t.T.contiguous(), "must be uint8 of shape"),
    ("modelopt nvfp4", "weight_scale", lambda t: (-t.float()).to(E4M3), "has a NaN or a negative"),
    ("modelopt nvfp4", "pre_quant_scale", lambda _: torch.ones(128), "of the checkpoint would go"),
    ("compressed nvfp4", "weight_global_scale", first_is(0), "makes the weights overflow"),
]


@pytest.mark.parametrize(("name", "tensor", "change", "words"), TENSOR_FAULTS)
def test_a_wrong_tensor_is_named(name, tensor, change, words, originals, tmp_path):
    restore(tmp_path, originals[name])
    key = f"{UP}.{tensor}"
    edit_tensors(tmp_path, lambda tensors: tensors.update({key: change(tensors.get(key))}))
    with pytest.raises(ValueError, match=f"{key} {words}"):
        twin8.load(tmp_path)


@pytest.mark.parametrize("name", [each for each in FORMATS if " by " not in each])
def test_each_missing_tensor_is_named(name, originals, tmp_path):
    own = FORMATS[name][1](torch.ones(32, 32))[0].keys()
    needless = {"input_scale", "input_global_scale"} if "fp4" in name else set()
    for tensor in own - needless - ({"g_idx"} if "reordered" not in name else set()):
        restore(tmp_path, originals[name])
        edit_tensors(tmp_path, lambda tensors, key=f"{UP}.{tensor}": tensors.pop(key))
        with pytest.raises(ValueError, match=f"{UP}.{tensor} is missing"):
            twin8.load(tmp_path)
