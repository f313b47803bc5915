"""Both ways between twin8 and transformers with the real compressed-tensors package."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

import twin8
from tests.hf.checkpoint.support import (
    UP,
    WHOLE_STACKS,
    each_scheme,
    frozen,
    in_one_process,
    llama,
    logits,
    of_family,
    real_weights,
    saved,
)
from tests.nn.support import assert_identical, distance

pytestmark = [in_one_process, pytest.mark.usefixtures("package")]


@pytest.fixture
def read(transformers):
    def by_transformers(folder):
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        assert not any(found.values())
        logits(model)  # which decompresses it
        return model

    return by_transformers


def weights_of(model):
    named = model.named_parameters()
    return {name: p.detach() for name, p in named if name.endswith((".weight", ".bias"))}


@each_scheme
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_reads_what_twin8_writes(scheme, dtype, read, tmp_path):
    odd = {"mlp_bias": True, "tie_word_embeddings": True} if dtype == torch.bfloat16 else {}
    model = saved(tmp_path, scheme, dtype=dtype, **odd)
    theirs = read(tmp_path)
    assert_identical(weights_of(theirs), real_weights(model))
    assert distance(logits(theirs), logits(model.float())) < (0.03 if scheme == "fp8" else 1e-5)


def test_it_reads_shards_with_every_scheme_and_a_plain_layer(read, tmp_path, monkeypatch):
    model = llama()
    twin8.freeze(model, "int4", skip=["*.self_attn", UP])
    twin8.freeze(model, "int8", skip=["*.layers.0"])
    twin8.freeze(model, "fp8", skip=[UP])
    monkeypatch.setattr("twin8.hf.checkpoint.folder.SHARD_BYTES", 2**17)
    twin8.save(model, tmp_path)
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 2
    assert_identical(weights_of(read(tmp_path)), real_weights(model))
    assert_identical(logits(twin8.load(tmp_path)), logits(model))


def assert_same_weights(theirs, model):
    real = real_weights(model)
    own = {name: theirs.get_parameter(name).detach() for name in real}
    # transformers 5.17 dequantizes FP8 experts to bf16, whatever the model's dtype.
    assert_identical(own, {name: real[name].to(own[name].dtype) for name in real})


@pytest.mark.filterwarnings("error:transformers cannot read")
@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "deepseek_v3", "hunyuan_v1_moe"])
@pytest.mark.parametrize("skip", [None, "*.experts"])
@each_scheme
def test_it_reads_a_mixture_of_experts(family, skip, scheme, read, tmp_path):
    twin8.freeze(model := of_family(family, hidden_size=64), scheme, skip=skip)
    twin8.save(model, tmp_path)
    assert_same_weights(read(tmp_path), model)


FIRST = "*.0.mlp.experts"


def frozen_in_steps(steps):
    model = of_family("qwen3_moe", num_hidden_layers=2)
    for scheme, skip in steps.items():
        twin8.freeze(model, scheme, skip=skip)
    return model


@pytest.mark.filterwarnings("error:transformers cannot read")
@pytest.mark.parametrize(
    "steps",
    [
        {"fp8": FIRST},
        {"int4": "*.experts", "fp8": FIRST},
        {"fp8": "*.experts", "int8": None},
        {"int4": "*.self_attn"},
    ],
    ids=str,
)
def test_it_reads_experts_beside_other_schemes(steps, read, tmp_path):
    twin8.save(model := frozen_in_steps(steps), tmp_path)
    assert_same_weights(read(tmp_path), model)


@pytest.mark.parametrize(
    "steps",
    [{"int8": FIRST}, {"int8": FIRST, "int4": None}, {"fp8": FIRST, "int4": None}],
    ids=str,
)
def test_it_reads_unlike_experts_that_were_dequantized(steps, read, tmp_path):
    with pytest.warns(UserWarning, match="saved dequantized.*all in one scheme"):
        twin8.save(model := frozen_in_steps(steps), tmp_path)
    assert_same_weights(read(tmp_path), model)


@pytest.mark.parametrize("family", WHOLE_STACKS)
def test_it_reads_whole_stacks_that_were_dequantized(family, read, tmp_path):
    twin8.freeze(model := of_family(family), "int4")
    with pytest.warns(UserWarning, match="saved dequantized"):
        twin8.save(model, tmp_path)
    assert_same_weights(read(tmp_path), model)


def compress(package, model, scheme):
    """As llm-compressor does, with the least and the largest weight as its observer."""
    quantization = package.quantization
    groups = {scheme: ["Linear"]} if isinstance(scheme, str) else {"group_0": scheme}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            terms, (down, across) = (
                layer.quantization_scheme.weights,
                [*layer.weight_scale.shape, 1][:2],
            )
            cells = layer.weight.unflatten(0, (down, -1)).unflatten(2, (across, -1))
            ends = cells.amin((1, 3)), cells.amax((1, 3))
            scale, zero = quantization.utils.calculate_qparams(*ends, terms)
            layer.weight_scale.data.copy_(scale.view_as(layer.weight_scale))
            layer.weight_zero_point.data.copy_(zero.view_as(layer.weight_zero_point))
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(1 / 32)
    compressor = package.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def write_by(package, folder, scheme, dtype):
    compressor = compress(package, model := llama(dtype, intermediate_size=256), scheme)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def ints(bits, **terms):
    return {"targets": ["Linear"], "weights": {"type": "int", "num_bits": bits, **terms}}


THEIRS = {
    **{name: name for name in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W8A16", "W4A16")},
    "W4A16_ASYM": "W4A16_ASYM",
    "static W8A8": {
        **ints(8, strategy="channel"),
        "input_activations": {"type": "int", "num_bits": 8, "strategy": "tensor", "dynamic": False},
    },
    "int4 by channel": ints(4, strategy="channel", symmetric=False),
    "int8 by tensor": ints(8, strategy="tensor"),
    "int8 in groups": ints(8, strategy="group", group_size=32, symmetric=False),
}


@pytest.mark.parametrize("name", THEIRS)
@torch.no_grad()
def test_twin8_reads_what_it_writes_and_writes_it_again(name, package, read, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    write_by(package, first, THEIRS[name], torch.float32 if "8" in name else torch.bfloat16)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        model = twin8.load(first)
    assert any("does not round inputs" in str(each.message) for each in told) == (name == "W8A8")
    assert sum(isinstance(m, twin8.nn.FrozenLinear) for m in model.modules()) == 14
    theirs = read(first)
    assert_identical(real_weights(model), weights_of(theirs))
    twin8.save(model, second)
    assert_identical(weights_of(read(second)), weights_of(theirs))

    x = torch.randn(2, 5, 128) * 8  # past a static scale's range
    ours, expected = (each.get_submodule(UP)(x) for each in (model.float(), theirs))
    assert distance(ours, expected) < (0.02 if name == "W8A8" else 2e-3)


@pytest.mark.filterwarnings("ignore:twin8 (measures|does not)", "ignore:transformers cannot read")
@pytest.mark.parametrize("name", [name for name in THEIRS if name != "static W8A8"])
@torch.no_grad()
def test_twin8_reads_the_experts_that_it_writes(name, package, tmp_path):
    """The package knows only linear layers, so each expert's matrix is given to it as one."""
    plain = of_family("mixtral", hidden_size=128, intermediate_size=256, num_local_experts=2)
    plain.save_pretrained(tmp_path)
    tensors = {key: t.clone() for key, t in load_file(tmp_path / "model.safetensors").items()}
    matrices = sorted(key for key in tensors if ".experts." in key)
    layers = torch.nn.ModuleList()
    for key in matrices:
        layers.append(torch.nn.Linear(*reversed(tensors[key].shape), bias=False))
        layers[-1].weight.copy_(tensors.pop(key))
    compressor = compress(package, layers, THEIRS[name])
    for key, layer in zip(matrices, layers, strict=True):
        own = layer.state_dict(prefix=key.removesuffix("weight"))
        tensors |= {name: t.clone(memory_format=torch.contiguous_format) for name, t in own.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    compressor.update_config(tmp_path)
    compressor.decompress_model(layers)

    real = real_weights(model := twin8.load(tmp_path))
    gate, down, up = (torch.stack([each.weight for each in layers[i::3]]) for i in range(3))
    assert_identical(real["model.layers.0.mlp.experts.gate_up_proj"], torch.cat((gate, up), 1))
    assert_identical(real["model.layers.0.mlp.experts.down_proj"], down)
    twin8.save(model, tmp_path / "again")
    assert_identical(logits(twin8.load(tmp_path / "again")), logits(model))


def test_static_w8a8_keeps_its_scheme(package, tmp_path):
    write_by(package, first := tmp_path / "first", THEIRS["static W8A8"], torch.float32)
    twin8.save(twin8.load(first), second := tmp_path / "second")
    assert_identical(*(load_file(side / "model.safetensors") for side in (first, second)))
    theirs, ours = (
        json.loads((side / "config.json").read_text())["quantization_config"]
        for side in (first, second)
    )
    assert ours["format"] == theirs["format"] == "int-quantized"
    for part in ("weights", "input_activations"):
        own = ours["config_groups"]["group_0"][part]
        assert own.items() <= theirs["config_groups"]["group_0"][part].items()


def test_it_reads_a_save_that_was_cut_short(read, tmp_path, monkeypatch):
    saved(tmp_path, "int8", seed=1)
    monkeypatch.setattr("twin8.hf.checkpoint.folder._Stage.publish", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        saved(tmp_path, "int4")
    assert_identical(weights_of(read(tmp_path)), real_weights(frozen("int4")))
