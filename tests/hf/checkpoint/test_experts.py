"""Checkpoints with a quantized matrix for each expert, written out here from their formats."""

import contextlib
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import twin8
from tests.hf.checkpoint.support import (
    WHOLE_STACKS,
    each_scheme,
    edit_json,
    edit_tensors,
    in_one_process,
    is_ignored,
    largest_float_in_loading,
    logits,
    of_family,
    real_weights,
)
from tests.hf.checkpoint.test_load import BLOCKS, FBGEMM, FP8, in_blocks, in_fp8
from tests.hf.checkpoint.test_save import fill_as_the_samples, without_negative_zero
from tests.nn.support import GPU, assert_identical, distance
from tests.support import SAMPLES
from twin8.nn.frozen.stack import FrozenStack

pytestmark = in_one_process
quiet = pytest.mark.filterwarnings("error::UserWarning")

WIDE = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 256}
WIDE |= {"head_dim": 64, "qk_rope_head_dim": 64}
EXPERTS = "model.layers.0.mlp.experts"
UP = f"{EXPERTS}.3.up_proj"


def group(targets, inputs=None, **weights):
    stored = "pack-quantized" if weights["type"] == "int" else "float-quantized"
    return {"targets": targets, "format": stored, "weights": weights, "input_activations": inputs}


def compressed(*groups):
    numbered = {f"group_{i}": each for i, each in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": numbered}


def words_of(codes, bits):
    """Each row in int32 words, offset to unsigned, lowest bits first."""
    shifted = (codes + 2 ** (bits - 1)).unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)
    return shifted.sum(2).to(torch.int32)


def in_ints(bits, size=None, has_zeros=False):
    def quantize(weight):
        width, half = size or weight.shape[1], 2 ** (bits - 1)
        grid = len(weight), weight.shape[1] // width
        codes, zero = (torch.randint(-half, half, shape) for shape in (weight.shape, grid))
        scale, zero = (torch.rand(grid) + 1) / (32 * half), zero * has_zeros
        own = {"weight_packed": words_of(codes, bits), "weight_shape": torch.tensor(weight.shape)}
        if has_zeros:
            own["weight_zero_point"] = words_of(zero.T, bits).T.contiguous()
        real = (codes - zero.repeat_interleave(width, 1)) * scale.repeat_interleave(width, 1)
        return own | {"weight_scale": scale}, real

    return quantize


E4M3_TERMS = {"type": "float", "num_bits": 8}
BY_TOKEN = {**E4M3_TERMS, "strategy": "token", "dynamic": True}
INT8, INT4 = {"type": "int", "num_bits": 8, "strategy": "channel"}, {"type": "int", "num_bits": 4}
FORMATS = {
    "blocks": (BLOCKS, in_blocks),
    "tensor": (FP8, in_fp8(())),
    "channel": (
        compressed(group(["Linear"], BY_TOKEN, **E4M3_TERMS, strategy="channel")),
        in_fp8((-1, 1)),
    ),
    "int8": (compressed(group(["Linear"], **INT8)), in_ints(8)),
    "int4": (compressed(group(["Linear"], **INT4, group_size=64)), in_ints(4, 64)),
    "zero points": (
        compressed(group(["Linear"], **INT4, group_size=32, symmetric=False)),
        in_ints(4, 32, True),
    ),
}


def write(folder, told, quantize, family="qwen3_moe", only=r"\.experts\.|[qkvo]_proj", **sizes):
    """Gives the plain model that transformers makes of the quantized matrices' real values."""
    (model := of_family(family, **WIDE | sizes)).save_pretrained(folder)
    real = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    tensors = dict(real)
    for key in (key for key in real if re.search(only, key)):
        own, real[key] = quantize(tensors.pop(key))
        tensors |= {key.removesuffix("weight") + name: each for name, each in own.items()}
    save_file(real, folder / "model.safetensors", {"format": "pt"})
    plain = type(model).from_pretrained(folder)
    plain.load_state_dict({k: t.clone() for k, t in plain.state_dict().items()}, assign=True)
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=told))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return plain


def stacks_of(model):
    return [name for name, each in model.named_modules() if isinstance(each, FrozenStack)]


def told_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@quiet
@pytest.mark.parametrize(
    ("family", "name"),
    [("qwen3_moe", name) for name in FORMATS]
    + [(f, n) for f in ("mixtral", "deepseek_v3", "nemotron_h") for n in ("blocks", "int4")],
)
def test_each_experts_matrices_load(family, name, tmp_path):
    plain = write(tmp_path, *FORMATS[name], family)
    model = twin8.load(tmp_path)
    assert len(stacks_of(model)) == 2
    assert_identical(real_weights(model), real_weights(plain))
    is_fp8 = name in ("blocks", "tensor", "channel")
    assert distance(logits(model), logits(plain)) < (0.15 if is_fp8 else 1e-4)


@pytest.mark.parametrize("name", ["blocks", "channel", "int8", "int4", "zero points"])
def test_a_save_gives_back_the_tensors_that_were_loaded(name, tmp_path, recwarn):
    write(first := tmp_path / "first", *FORMATS[name], "mixtral")
    twin8.save(model := twin8.load(first), second := tmp_path / "second")
    assert_identical(without_negative_zero(second), without_negative_zero(first))
    assert_identical(logits(twin8.load(second)), logits(model))
    assert any("have zero points" in str(w.message) for w in recwarn) == (name == "zero points")


@quiet
@pytest.mark.parametrize("only", [r"\.experts\.|[qkvo]_proj", r"\.1\.mlp\.experts\."])
def test_transformers_reads_blocks_that_were_saved_again(only, tmp_path):
    pytest.importorskip("accelerate")
    from transformers import FineGrainedFP8Config

    plain = write(tmp_path, *FORMATS["blocks"], only=only, num_hidden_layers=2)
    twin8.save(twin8.load(tmp_path), tmp_path)
    told = told_in(tmp_path)
    assert told.items() >= BLOCKS.items()
    assert {"lm_head", "model.layers.1.mlp.gate"} <= {*told["modules_to_not_convert"]}
    assert (EXPERTS in told["modules_to_not_convert"]) == ("proj" not in only)
    options = {"quantization_config": FineGrainedFP8Config(dequantize=True), "dtype": torch.float32}
    theirs = type(plain).from_pretrained(tmp_path, **options)
    assert_identical(real_weights(theirs), real_weights(plain))


def test_integer_experts_of_an_odd_height_load_and_save(tmp_path):
    plain = write(tmp_path, *FORMATS["int8"], moe_intermediate_size=20)
    assert_identical(real_weights(model := twin8.load(tmp_path)), real_weights(plain))
    twin8.save(model, tmp_path)
    assert_identical(real_weights(twin8.load(tmp_path)), real_weights(plain))


def test_blocks_beside_another_scheme_are_saved_with_a_warning(tmp_path):
    write(tmp_path, *FORMATS["blocks"], only=r"\.experts\.")
    twin8.freeze(model := twin8.load(tmp_path), "int8")
    with pytest.warns(UserWarning, match="cannot read the experts.*block scales"):
        twin8.save(model, tmp_path)
    assert_identical(logits(twin8.load(tmp_path)), logits(model))


@pytest.mark.parametrize("name", ["blocks", "int4"])
def test_only_some_layers_experts_may_be_quantized(name, tmp_path):
    plain = write(tmp_path, *FORMATS[name], only=r"\.1\.mlp\.experts\.", num_hidden_layers=2)
    model = twin8.load(tmp_path)
    assert {name.split(".")[2] for name in stacks_of(model)} == {"1"}
    assert_identical(real_weights(model), real_weights(plain))


@pytest.mark.parametrize("target", [r"re:.*\.w\d$", r"re:.*mlp\.experts\.\d+\.(gate|up|down)_proj"])
def test_a_config_may_target_experts_by_either_name(target, tmp_path):
    told = compressed(group(["Linear"], **INT8), group([target], **INT4, group_size=64))
    plain = write(tmp_path, told, in_ints(4, 64), "mixtral", only=r"\.experts\.")
    assert_identical(real_weights(twin8.load(tmp_path)), real_weights(plain))


def test_static_input_scales_of_experts_give_way_with_a_warning(tmp_path):
    told, quantize = {**FP8, "activation_scheme": "static"}, in_fp8((), input_scale=torch.zeros(()))
    plain = write(tmp_path, told, quantize, only=r"\.experts\.")
    with pytest.warns(UserWarning, match="each row of the experts' inputs.*a static scale"):
        model = twin8.load(tmp_path)
    assert distance(logits(model), logits(plain)) < 0.1


@pytest.mark.parametrize("name", ["tensor", "zero points"])
@pytest.mark.filterwarnings("ignore:transformers cannot read")
def test_gate_and_up_take_turns_if_the_module_says_so(name, tmp_path, monkeypatch):
    plain = write(tmp_path, *FORMATS[name])
    in_turns = property(lambda _: False, lambda *_: None)
    monkeypatch.setattr(type(plain.get_submodule(EXPERTS)), "is_concatenated", in_turns, False)
    key, model = f"{EXPERTS}.gate_up_proj", twin8.load(tmp_path)
    real, expected = real_weights(model)[key], plain.get_parameter(key).detach()
    assert_identical(torch.cat((real[:, ::2], real[:, 1::2]), 1), expected)
    twin8.save(model, tmp_path)
    assert_identical(real_weights(twin8.load(tmp_path))[key], real)


@pytest.mark.parametrize("name", ["blocks", "zero points"])
def test_no_expert_is_ever_built_in_full_precision(name, tmp_path):
    write(tmp_path, *FORMATS[name])
    # The embeddings, a quarter of one expert's matrix.
    assert largest_float_in_loading(tmp_path) == 64 * 128


def without(part):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if re.search(part, key)]


def unquantized(part):
    def change(tensors):
        without(part + r".*scale")(tensors)
        tensors.update({key: t.float() for key, t in tensors.items() if re.search(part, key)})

    return change


def one_more(tensors):
    tensors.update(
        {k.replace(".11.", ".12."): t.clone() for k, t in tensors.items() if ".11." in k}
    )


TENSOR_FAULTS = {
    f"is missing {UP}$": without(UP),
    rf"is missing {EXPERTS}\.11\.": without(r"\.11\."),
    f"missing the quantized matrices of {EXPERTS}.down_proj": without("down_proj"),
    "gate_up_proj (needs 24 matrices|cannot be made of)": without("up_proj"),
    "needs 12 matrices for its 12 experts, and cannot be made of the 13": one_more,
    f"{UP}.weight_scale is missing": without(f"{UP}.weight_scale"),
    f"{UP} is not quantized, but {EXPERTS}.0.gate_proj is": unquantized(UP),
    f"{EXPERTS}.0.down_proj is not quantized": unquantized("down_proj"),
    f"{UP}.weight has a NaN": lambda t: t[f"{UP}.weight"].view(torch.uint8)[3].fill_(255),
    rf"{UP}.weight must be .* \[256, 128\]": lambda t: t.update(
        {f"{UP}.weight": t[f"{UP}.weight"][:128]}
    ),
    f"{UP}.input_scale of the checkpoint would go unused": lambda t: t.update(
        {f"{UP}.input_scale": torch.ones(())}
    ),
    f"{UP}.bias of the checkpoint would go unused": lambda t: t.update(
        {f"{UP}.bias": torch.ones(256)}
    ),
}


@pytest.mark.parametrize("words", TENSOR_FAULTS)
def test_a_faulty_expert_is_named(words, tmp_path):
    write(tmp_path, *FORMATS["blocks"])
    edit_tensors(tmp_path, TENSOR_FAULTS[words])
    with pytest.raises(ValueError, match=words):
        twin8.load(tmp_path)


STATIC_INT8 = {"type": "int", "num_bits": 8, "strategy": "tensor", "dynamic": False}
SCHEME_FAULTS = {
    r"0\.gate_proj\.weight has the shape \[192, 128\].*divide each matrix": FORMATS["blocks"],
    f"0.gate_proj and {UP} have different schemes": (
        compressed(group(["Linear"], **INT8), group([UP], **INT4, group_size=64)),
        in_ints(8),
    ),
    "0.gate_proj is quantized, but no group": (
        compressed(group(["lm_head"], **INT8), group([UP], **INT4, group_size=64)),
        in_ints(8),
    ),
    "0.gate_proj.*static int8": (compressed(group(["Linear"], STATIC_INT8, **INT8)), in_ints(8)),
    "0.gate_proj.*activation_scale_ub": (FBGEMM, in_fp8((-1, 1))),
    "0.gate_proj.*their inputs are not": (compressed(group(["Linear"], **E4M3_TERMS)), in_fp8(())),
}


@pytest.mark.parametrize("words", SCHEME_FAULTS)
def test_a_scheme_that_experts_cannot_have_is_named(words, tmp_path):
    write(tmp_path, *SCHEME_FAULTS[words], only=r"\.experts\.", moe_intermediate_size=192)
    with pytest.raises(ValueError, match=words):
        twin8.load(tmp_path)


@pytest.mark.parametrize("family", WHOLE_STACKS)
def test_a_quantized_whole_stack_is_refused(family, tmp_path):
    write(tmp_path, FP8, in_fp8(()), family, only=r"(down_proj|output_linear\.weight)$")
    with pytest.raises(ValueError, match=r"down_proj|output_linear"):
        twin8.load(tmp_path)


def bits_for_vllm(folder, experts):
    """It asks about three matrices of the first expert: by name or pattern, and then by class."""
    groups = told_in(folder)["config_groups"].values()
    bits = {target: each["weights"]["num_bits"] for each in groups for target in each["targets"]}
    found = set()
    for name in (f"{experts}.0.{role}_proj" for role in ("gate", "up", "down")):
        named = (t for t in bits if t == name or (t[:3] == "re:" and re.match(t[3:], name)))
        found.add(None if is_ignored(folder, name) else bits[next(named, "Linear")])
    (only,) = found
    return only


def test_the_config_gives_serving_engines_each_layers_scheme(tmp_path):
    model = of_family("mixtral", num_hidden_layers=12, num_local_experts=2)
    twin8.freeze(model, "int4", skip=["*.mlp"])
    twin8.freeze(model, "fp8", skip=["*.1.mlp"])
    twin8.save(model, tmp_path)
    layers = [f"model.layers.{number}.block_sparse_moe" for number in range(12)]
    assert [bits_for_vllm(tmp_path, f"{each}.experts") for each in layers] == [8, None, *[8] * 10]
    assert all(is_ignored(tmp_path, f"{each}.gate") for each in layers)
    assert_identical(logits(twin8.load(tmp_path)), logits(model))


@each_scheme
@pytest.mark.parametrize("other", ["gfx942", GPU])
def test_every_device_writes_and_reads_the_same_experts(scheme, other, emulator, tmp_path):
    def saved(side, device):
        twin8.freeze(model := of_family("mixtral", num_local_experts=2).to(device), scheme)
        twin8.save(model, tmp_path / side)
        return real_weights(model)

    real, device = saved("here", "cpu"), "cuda" if other == "gpu" else "cpu"
    with contextlib.nullcontext() if other == "gpu" else twin8.emulate(other):
        saved("there", device)
        assert_identical(real_weights(twin8.load(tmp_path / "here", device)), real)
    assert_identical(*(without_negative_zero(tmp_path / side) for side in ("here", "there")))


@quiet
def test_experts_that_came_as_stacks_are_split_if_readers_can_stack_them(tmp_path):
    of_family("qwen3_moe").save_pretrained(tmp_path, save_original_format=False)
    assert f"{EXPERTS}.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    twin8.freeze(model := twin8.load(tmp_path))
    twin8.save(model, tmp_path)
    assert f"{UP}.weight_scale" in load_file(tmp_path / "model.safetensors")
    assert_identical(logits(twin8.load(tmp_path)), logits(model))


@pytest.mark.parametrize("family", WHOLE_STACKS)
def test_whole_stacks_are_saved_dequantized_with_a_warning(family, tmp_path):
    twin8.freeze(model := of_family(family, intermediate_size=64), "int8")
    with pytest.warns(UserWarning, match=r"layers\.0\..*\.experts are saved dequantized"):
        twin8.save(model, tmp_path)
    assert_identical(real_weights(twin8.load(tmp_path)), real_weights(model))
    assert is_ignored(tmp_path, f"{EXPERTS}.0.gate_proj")
    twin8.freeze(model := of_family(family), skip="*.self_attn")
    with pytest.raises(ValueError, match="nothing would be saved quantized"):
        twin8.save(model, tmp_path)


def test_whole_stacks_that_are_published_transposed_save_too(transformers, tmp_path):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 64, "num_experts": 2, "vocab_size": 8}
    text = {**sizes, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    twin8.freeze(model := transformers.Qwen3VLMoeModel(config))
    with pytest.warns(UserWarning, match="saved dequantized"):
        twin8.save(model, tmp_path)
    assert_identical(real_weights(twin8.load(tmp_path)), real_weights(model))


def test_the_saved_sample_with_quantized_experts_loads():
    fill_as_the_samples(expected := of_family("mixtral", num_local_experts=2, vocab_size=8))
    twin8.freeze(expected, "int4")
    loaded = twin8.load(SAMPLES / "checkpoint-mixtral-experts-v2")
    assert len(stacks_of(loaded)) == 2
    assert_identical(real_weights(loaded), real_weights(expected))
