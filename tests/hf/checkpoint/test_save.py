import contextlib
import errno
import itertools
import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

import twin8
from tests.hf.checkpoint.support import (
    TOKENS,
    UP,
    each_scheme,
    frozen,
    in_one_process,
    llama,
    logits,
    real_weights,
    saved,
)
from tests.nn.support import GPU, assert_identical, distance
from tests.support import E4M3, E4M3FNUZ, SAMPLES

pytestmark = in_one_process


def without_negative_zero(folder):
    tensors = load_file(folder / "model.safetensors")
    fp8 = {key: t.view(torch.uint8) for key, t in tensors.items() if t.dtype == E4M3}
    return tensors | {key: t * (t != 0x80) for key, t in fp8.items()}


@each_scheme
@pytest.mark.parametrize("other", ["gfx942", GPU])
def test_every_device_writes_and_reads_the_same_checkpoint(scheme, other, emulator, tmp_path):
    small = {"dtype": torch.bfloat16, "num_hidden_layers": 1}
    here = saved(tmp_path / "here", scheme, **small)
    real, expected = real_weights(here), logits(here)
    device = "cuda" if other == "gpu" else "cpu"
    with contextlib.nullcontext() if other == "gpu" else twin8.emulate(other):
        saved(tmp_path / "there", scheme, device=device, **small)
        loaded = twin8.load(tmp_path / "here", device)
        assert_identical(real_weights(loaded), real)
        assert distance(logits(loaded), expected) < 0.04
        if other == "gfx942" and scheme == "fp8":
            assert loaded.get_submodule(UP).quantized_weight.dtype == E4M3FNUZ
    assert_identical(*(without_negative_zero(tmp_path / side) for side in ("here", "there")))
    assert len({(tmp_path / side / "config.json").read_text() for side in ("here", "there")}) == 1
    assert_identical(logits(twin8.load(tmp_path / "there")), expected)


@each_scheme
def test_a_round_trip_keeps_ties_dtype_and_generation_settings(scheme, tmp_path):
    model = frozen(scheme, dtype=torch.float16, tie_word_embeddings=True, attention_bias=True)
    model.generation_config.max_new_tokens = 5
    twin8.save(model, tmp_path / "new/folder")
    names = sorted(path.name for path in (tmp_path / "new/folder").iterdir())
    assert names == ["config.json", "generation_config.json", "model.safetensors"]
    loaded = twin8.load(tmp_path / "new/folder")
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert (loaded.dtype, loaded.training) == (torch.float16, False)
    assert loaded.generation_config.max_new_tokens == 5
    assert_identical(logits(loaded), logits(model))


def test_layers_that_a_model_keeps_in_fp32_stay_so(transformers, tmp_path):
    config = transformers.T5Config(d_model=32, d_ff=32, d_kv=8, num_layers=1, vocab_size=64)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path / "plain")
    model = transformers.T5EncoderModel.from_pretrained(tmp_path / "plain", dtype=torch.float16)
    twin8.freeze(model, "int8")
    twin8.save(model, tmp_path)
    loaded = twin8.load(tmp_path)
    assert loaded.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    assert_identical(loaded(TOKENS)[0], model(TOKENS)[0])


def test_a_subclass_with_odd_settings_loads_again(transformers, tmp_path):
    model = type("Mine", (transformers.LlamaForCausalLM,), {})(llama().config)
    model.config.label2id, model.config.id2label = {"_no": 0, "yes": 1}, {0: "_no", 1: "yes"}
    model.generation_config.cache_implementation = "static"
    model.generation_config.compile_config = transformers.CompileConfig()
    twin8.freeze(model)
    twin8.save(model, tmp_path)
    assert twin8.load(tmp_path).config.label2id == model.config.label2id
    assert model.generation_config.compile_config is not None


def test_a_converted_model_saves_without_its_scaling_state(tmp_path):
    twin8.convert(model := llama(), "delayed")
    twin8.freeze(model, skip=UP)
    twin8.save(model, tmp_path)
    assert_identical(real_weights(twin8.load(tmp_path)), real_weights(model))


def test_int4_is_packed_as_code_plus_8_from_the_lowest_bits(tmp_path):
    codes = saved(tmp_path, "int4").get_submodule(UP).quantized_weight.codes()
    word = load_file(tmp_path / "model.safetensors")[f"{UP}.weight_packed"][5, 2].item()
    assert [(word >> 4 * i & 15) - 8 for i in range(8)] == codes[5, 16:24].tolist()


@each_scheme
def test_the_saved_samples_load(scheme):
    model, expected = twin8.load(SAMPLES / f"checkpoint-{scheme}"), llama(**SAMPLE_SIZES)
    fill_as_the_samples(expected)
    twin8.freeze(expected, scheme)
    assert_identical(real_weights(model), real_weights(expected))


SAMPLE_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 8}


def fill_as_the_samples(model):
    for i, p in enumerate(model.parameters()):
        p.data = ((torch.arange(p.numel()) * 37 + i) % 101 - 50).view_as(p) / 256


@pytest.mark.parametrize(("old_shard", "new_shard"), [(2**32, 2**15), (2**15, 2**32)])
def test_a_save_that_stops_anywhere_leaves_a_whole_checkpoint(
    old_shard, new_shard, tmp_path, monkeypatch
):
    small = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
    monkeypatch.setattr("twin8.hf.checkpoint.folder.SHARD_BYTES", old_shard)
    old, new = saved(folder := tmp_path / "model", "int8", **small), frozen("fp8", **small, seed=1)
    (folder / "tokenizer.json").write_text("{}")
    monkeypatch.setattr("twin8.hf.checkpoint.folder.SHARD_BYTES", new_shard)
    moments = []

    def with_a_snapshot(change):
        def changed(*arguments, **options):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return change(*arguments, **options)

        return changed

    with monkeypatch.context() as patch:
        for name in ("replace", "link", "unlink", "fsync"):
            patch.setattr(os, name, with_a_snapshot(getattr(os, name)))
        twin8.save(new, folder)
    expected = [logits(old).tolist(), logits(new).tolist()]
    found = [expected.index(logits(twin8.load(each)).tolist()) for each in (*moments, folder)]
    assert [which for which, _ in itertools.groupby(found)] == [0, 1]

    twin8.save(new, last_cut := moments[found.index(1)])
    assert sorted(os.listdir(last_cut)) == sorted(os.listdir(folder))
    assert "tokenizer.json" in os.listdir(folder)
    assert not list(folder.glob(".*"))


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_folder_as_it_was(error, tmp_path, monkeypatch):
    def contents():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def fail(_):
        raise error

    saved(tmp_path, "int8")
    before = contents()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        saved(tmp_path, "fp8")
    assert contents() == before


def test_what_the_format_cannot_express_is_refused_by_name(transformers, tmp_path):
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 8, "n_positions": 8}
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 8}
    llama4 = transformers.Llama4ForCausalLM(transformers.Llama4TextConfig(**sizes, head_dim=2))
    grown, resized = llama(), llama()
    grown.model.extra, resized.model.layers[0].mlp.up_proj = (torch.nn.Linear(32, 8) for _ in "ab")
    for model, words in [
        (gpt2, r"transformer\.h\.0\.attn\.c_attn is a Conv1D"),
        (llama4, r"feed_forward\.experts is a Llama4TextExperts"),
        (grown, r"model\.extra is not in the model"),
        (resized, rf"{UP} has the shape \[8, 32\]"),
        (llama().to("meta"), "is on the meta device"),
    ]:
        twin8.freeze(model)
        with pytest.raises(ValueError, match=words):
            twin8.save(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_wrong_arguments(tmp_path):
    (file := tmp_path / "file").write_text("mine")
    with pytest.raises(ValueError, match="is a file"):
        saved(file)
    with pytest.raises(ValueError, match=r"call twin8\.freeze"):
        twin8.save(llama(), tmp_path)
    with pytest.raises(TypeError, match="must be a transformers model"):
        twin8.save(torch.nn.Linear(2, 2), tmp_path)
    with pytest.raises(TypeError, match="directory must be"):
        twin8.save(frozen("fp8"), None)
    assert os.listdir(tmp_path) == ["file"]


def test_the_config_says_what_readers_need(tmp_path):
    saved(tmp_path, "fp8")
    told = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    (group,) = told["config_groups"].values()
    assert (told["quant_method"], told["ignore"]) == ("compressed-tensors", ["lm_head"])
    assert (group["weights"]["strategy"], group["input_activations"]["strategy"]) == (
        "channel",
        "token",
    )
