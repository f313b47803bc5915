"""Checkpoints of other programs, written out here from their formats, and damaged ones."""

import json
import pickle

import pytest
import torch

import twin8
from tests.hf.checkpoint.support import (
    UP,
    edit_json,
    edit_tensors,
    in_one_process,
    largest_float_in_loading,
    llama,
    logits,
    put_on_hub,
    real_weights,
    saved,
    write_foreign,
)
from tests.nn.support import assert_identical, distance, rounded, with_kernels
from tests.support import E4M3, NAN
from twin8.hf.checkpoint import load
from twin8.nn.frozen import joining

pytestmark = in_one_process

FP8, FBGEMM = {"quant_method": "fp8"}, {"quant_method": "fbgemm_fp8"}
BLOCKS = {**FP8, "activation_scheme": "dynamic", "weight_block_size": [128, 128], "fmt": "e4m3"}
ONE_LAYER = {"num_hidden_layers": 1}


def in_fp8(shape, dtype=torch.float32, **more):
    """`shape` is that of the scale, with -1 for one a row."""

    def quantize(weight):
        peak = weight.abs().amax(1, keepdim=True) if -1 in shape else weight.abs().amax()
        scale = (peak / 448).to(dtype)
        codes = (weight / scale.float()).clamp(-448, 448).to(E4M3)
        own = {"weight": codes, "weight_scale": scale.reshape(shape)}
        return own | {key: t.clone() for key, t in more.items()}, codes.float() * scale.float()

    return quantize


def in_blocks(weight):
    scale = torch.rand([-(-size // 128) for size in weight.shape]) / 1000 + 1e-3
    spread = scale.kron(torch.ones(128, 128))[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(E4M3)
    return {"weight": codes, "weight_scale_inv": scale}, codes.float() * spread


@pytest.mark.parametrize("shape", [(), (1,), (-1,), (-1, 1)], ids=str)
@pytest.mark.parametrize(
    "dtype",
    [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e8m0fnu],
    ids=str,
)
def test_scales_of_every_shape_and_dtype(shape, dtype, tmp_path):
    told = FBGEMM if -1 in shape else FP8
    real = write_foreign(tmp_path, told, in_fp8(shape, dtype), **ONE_LAYER)
    assert_identical(real_weights(twin8.load(tmp_path)), real)


def by_static_scale(x):
    return (x * 64).clamp(-448, 448).to(E4M3).double() / 64


def as_transformers_names_them(weight):
    own, real = in_fp8(())(weight)
    scales = {"weight_scale_inv": own["weight_scale"], "activation_scale": torch.tensor(1 / 64)}
    return {"weight": own["weight"], **scales}, real


INPUTS = {
    "renamed": (
        {**FP8, "activation_scheme": "static"},
        as_transformers_names_them,
        by_static_scale,
    ),
    "dynamic": (FP8, in_fp8(()), lambda x: rounded(x, "rowwise")),
    "static": (
        {**FP8, "activation_scheme": "static"},
        in_fp8((), input_scale=torch.tensor(1 / 64)),
        by_static_scale,
    ),
    "bounded": (
        {**FBGEMM, "activation_scale_ub": 3.0},
        in_fp8((-1, 1)),
        lambda x: rounded(x.clamp(-3, 3), "rowwise"),
    ),
    "blocks": (
        BLOCKS,
        in_blocks,
        lambda x: torch.cat([rounded(part, "rowwise") for part in x.split(128, 1)], 1),
    ),
}


@with_kernels
@pytest.mark.parametrize("name", INPUTS)
def test_inputs_are_rounded_as_the_checkpoint_says(backend, name, tmp_path):
    told, quantize, round_input = INPUTS[name]
    real = write_foreign(tmp_path, told, quantize, **ONE_LAYER)
    model, down = twin8.load(tmp_path, backend.device), UP.replace("up", "down")
    assert_identical(real_weights(model), real)
    x = backend.randn(5, 192, dtype=torch.float32) * 5
    expected = round_input(x.cpu()) @ real[f"{down}.weight"].double().T
    assert distance(model.get_submodule(down)(x), expected) < 5e-4

    plain = llama(**ONE_LAYER)
    plain.load_state_dict(real)
    assert distance(logits(model), logits(plain)) < 0.2


def test_a_bound_is_not_dropped_by_saving(tmp_path):
    write_foreign(tmp_path, FBGEMM, in_fp8((-1, 1)))
    with pytest.raises(ValueError, match="q_proj bounds its input"):
        twin8.save(twin8.load(tmp_path), tmp_path)


def test_a_plain_checkpoint_loads_as_it_is(tmp_path):
    (model := llama(torch.bfloat16)).save_pretrained(tmp_path, max_shard_size="100KB")
    assert_identical(logits(twin8.load(tmp_path)), logits(model))


def test_no_weight_is_ever_built_in_full_precision(tmp_path):
    for scheme in ("fp8", "int4"):
        saved(tmp_path, scheme)
        assert largest_float_in_loading(tmp_path) == 64 * 128  # the embeddings


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding, tmp_path, monkeypatch):
    monkeypatch.setattr("twin8.hf.checkpoint.folder.SHARD_BYTES", 2**17)
    model = saved(tmp_path)
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert_identical(logits(twin8.load(str(tmp_path))), logits(model))


def test_a_name_on_the_hub(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    model = saved(commit := tmp_path / ("c" * 40))
    asked = put_on_hub(commit, monkeypatch)
    assert_identical(logits(twin8.load("maker/model")), logits(model))
    assert {*asked[1:]} == {("maker/model", commit.name)}
    monkeypatch.setattr(hub, "hf_hub_download", lambda *_, **__: {}["offline"])
    with pytest.raises(ValueError, match=r"maker/model is no folder.*could not be fetched"):
        twin8.load("maker/model")


@pytest.mark.parametrize("size", [64, 96, 160, 256])
def test_integer_groups_of_any_multiple_of_32(size, tmp_path):
    def quantize(weight):
        group_of_column = torch.arange(weight.shape[1]) // size
        grid = len(weight), int(group_of_column[-1]) + 1
        codes, zero = (torch.randint(-128, 128, shape) for shape in (weight.shape, grid))
        scale = torch.rand(grid)
        own = {"weight": codes.char(), "weight_scale": scale, "weight_zero_point": zero.char()}
        return own, (codes - zero[:, group_of_column]) * scale[:, group_of_column]

    weights = {"type": "int", "num_bits": 8, "group_size": size, "symmetric": False}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    told = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    # Wide enough to be read in several runs of rows, and with a partial last group.
    real = write_foreign(
        tmp_path, {**told, "config_groups": groups}, quantize, intermediate_size=2200, **ONE_LAYER
    )
    assert_identical(real_weights(model := twin8.load(tmp_path)), real)
    with pytest.raises(ValueError, match="down_proj has 2200 columns, which groups of"):
        twin8.save(model, tmp_path / "again")


def group_of(config):
    return config["quantization_config"]["config_groups"]["group_0"]


def method(**told):
    return lambda config: config.update(quantization_config=told)


CONFIG_FAULTS = {
    "quant_method is 'bitsandbytes'": method(quant_method="bitsandbytes"),
    r"weight_block_size is \[64, 64\]": method(**FP8, weight_block_size=[64, 64]),
    "activation_scale_ub is -1": method(**FBGEMM, activation_scale_ub=-1),
    "input_scale is missing": method(**FP8, activation_scheme="static"),
    "has no quantization_config": lambda c: c.pop("quantization_config"),
    "transform_config": lambda c: c["quantization_config"].update(transform_config={"a": 1}),
    "version 3.*update twin8": lambda c: c["quantization_config"].update(twin8_version=3),
    "type of weights is 'fp6'": lambda c: group_of(c)["weights"].update(num_bits=6),
    f"group_size is {2**70}": lambda c: group_of(c)["weights"].update(
        type="int", strategy="group", group_size=2**70
    ),
    "format is 'marlin-24'": lambda c: group_of(c).update(format="marlin-24"),
    "input_activations": lambda c: group_of(c)["input_activations"].update(type="int"),
    "model_type 'mine'.*never runs": lambda c: c.update(model_type="mine", auto_map={"a": "b.c"}),
    r"architectures \['pipeline'\]": lambda c: c.update(architectures=["pipeline"]),
    r"embed_tokens.weight has the shape \[64, 128\]": lambda c: c.update(vocab_size=65),
    "1000000000 layers": lambda c: c.update(num_hidden_layers=10**9),
    "outside the checkpoint's folder": lambda c: c.update(transformers_weights="../a.safetensors"),
}

SCALE = f"{UP}.weight_scale"
TENSOR_FAULTS = {
    f"{SCALE} is missing": lambda t: t.pop(SCALE),
    f"{UP}.input_scale of the checkpoint would go unused": {f"{UP}.input_scale": torch.ones(())},
    f"{UP}.output_scale of the checkpoint would go unused": {f"{UP}.output_scale": torch.ones(1)},
    "lm_head.weight must be float8_e4m3fn": {"lm_head.weight_scale": torch.ones(1)},
    rf"{SCALE} must be floats of shape .*\[192, 1\], but": {SCALE: torch.ones(192, 2)},
    f"{SCALE} has a NaN": {SCALE: torch.full((192, 1), NAN)},
    f"{UP}.weight has a NaN": lambda t: t[f"{UP}.weight"].view(torch.uint8)[3].fill_(255),
    "zero_point is not zero": {f"{UP}.weight_zero_point": torch.ones(192, 1)},
    "missing model.norm.weight": lambda t: t.pop("model.norm.weight"),
    "embed_tokens is a quantized Embedding": {
        "model.embed_tokens.weight": torch.ones(64, 128).to(E4M3)
    },
}


@pytest.mark.parametrize("words", [*CONFIG_FAULTS, *TENSOR_FAULTS])
def test_what_cannot_be_honoured_is_named(words, tmp_path):
    saved(tmp_path, **ONE_LAYER)
    if words in CONFIG_FAULTS:
        edit_json(tmp_path / "config.json", CONFIG_FAULTS[words])
    else:
        fault = TENSOR_FAULTS[words]
        edit_tensors(tmp_path, fault if callable(fault) else lambda tensors: tensors.update(fault))
    with pytest.raises(ValueError, match=words):
        twin8.load(tmp_path)


def test_modelopts_own_file_is_noticed(tmp_path):
    write_foreign(tmp_path, None, in_fp8(()))
    (tmp_path / "hf_quant_config.json").write_text("{}")
    with pytest.raises(ValueError, match="ModelOpt"):
        twin8.load(tmp_path)


def test_damaged_files_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr("twin8.hf.checkpoint.folder.SHARD_BYTES", 2**16)
    saved(folder := tmp_path / "model", **ONE_LAYER)
    shard, index = min(folder.glob("model-*")), folder / "model.safetensors.index.json"

    def moved_to(name):
        return index.read_bytes().replace(
            json.dumps(shard.name).encode(), json.dumps(name).encode()
        )

    (outside := tmp_path / shard.name).write_bytes(whole := shard.read_bytes())
    for path, content, words in [
        (shard, None, f"the shard {shard.name}, which .* is missing"),
        (shard, whole[:-1], f"{shard.name} is not a whole.*truncated"),
        (shard, whole[:20], "truncated"),
        (shard, b"", "it is empty"),
        (shard, b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (index, moved_to(f"../{shard.name}"), "outside the checkpoint's folder"),
        (index, moved_to(str(outside)), "outside the checkpoint's folder"),
        (index, b"{}", "has no weight_map"),
        (index, None, r"has no model\.safetensors or"),
        (folder / "config.json", b'{"a": ', r"config\.json is not valid JSON"),
        (folder / "config.json", None, r"has no config\.json"),
    ]:
        before = path.read_bytes()
        path.unlink() if content is None else path.write_bytes(content)
        with pytest.raises(ValueError, match=words):
            twin8.load(folder)
        path.write_bytes(before)


def test_a_pickle_is_never_opened(tmp_path):
    llama().config.save_pretrained(tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps({}))
    with pytest.raises(ValueError, match="never unpickles"):
        twin8.load(tmp_path)


def test_wrong_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        twin8.load(tmp_path / "absent")
    with pytest.raises(ValueError, match="is a file; give the folder"):
        twin8.load(__file__)
    with pytest.raises(ValueError, match=r"PyTorch finds \d+ GPUs"):
        twin8.load(tmp_path, "cuda:99")
    with pytest.raises(TypeError, match="expected a folder or a name"):
        twin8.load(None)


def test_memory_is_released_between_one_layers_joins_and_the_next(tmp_path, monkeypatch):
    twin8.freeze(model := llama(num_hidden_layers=3, num_attention_heads=2), "int8")
    twin8.save(model, tmp_path)
    events, join = [], joining._join
    monkeypatch.setattr(joining, "_join", lambda *args: events.append("join") or join(*args))
    monkeypatch.setattr(load, "_release_freed_memory", lambda: events.append("release"))
    twin8.load(tmp_path)
    assert events[events.index("join") :] == ["join", "join", "release"] * 3
