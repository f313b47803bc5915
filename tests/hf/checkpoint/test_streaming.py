"""`twin8 quantize` writes what `freeze` and `save` would, without ever holding the model."""

import json
import shutil
import weakref

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save

import twin8
from tests.hf.checkpoint.support import (
    UP,
    edit_json,
    edit_tensors,
    in_one_process,
    llama,
    of_family,
    saved,
)
from tests.hf.checkpoint.test_files import SMALL, contents
from tests.nn.support import assert_identical
from twin8.common.tensor_files import Entry, entries_of
from twin8.hf.checkpoint.save import write_model
from twin8.hf.checkpoint.shard import Shard

pytestmark = in_one_process


@pytest.fixture
def check_equal(transformers, twin8_command, tmp_path):
    def check(source, scheme, skip=None, group_size=None):
        flags = ["--skip", skip] * bool(skip) + ["--group-size", group_size] * bool(group_size)
        out, expected = tmp_path / "out", tmp_path / "expected"
        assert twin8_command("quantize", source, out, "--scheme", scheme, *flags)[0] == 0
        (kind,) = json.loads((source / "config.json").read_text())["architectures"]
        model = getattr(transformers, kind).from_pretrained(source)
        twin8.freeze(model, scheme, skip=skip, group_size=group_size)
        twin8.save(model, expected)
        assert_identical(*(load_file(each / "model.safetensors") for each in (out, expected)))
        assert (out / "config.json").read_text() == (expected / "config.json").read_text()

    return check


@pytest.mark.parametrize(
    ("family", "scheme", "skip", "as_published"),
    [
        ("mixtral", "int4", None, True),
        ("mixtral", "fp8", None, False),  # whole stacks, which are written a matrix at a time
        ("qwen2_moe", "fp8", "*.experts", True),
        ("nemotron_h", "int8", None, True),
        ("deepseek_v3", "fp8", None, True),
        ("gpt_oss", "int8", "*.experts", True),
        ("llava", "fp8", None, True),
    ],
)
def test_each_kind_of_model(family, scheme, skip, as_published, check_equal, tmp_path):
    model = of_family(family).half()
    model.save_pretrained(tmp_path / "plain", save_original_format=as_published)
    check_equal(tmp_path / "plain", scheme, skip)


@pytest.mark.parametrize(("scheme", "group_size"), [("fp8", None), ("int8", 64), ("int4", 32)])
def test_groups_and_a_dtype_other_than_the_files(
    scheme, group_size, check_equal, tmp_path, monkeypatch
):
    monkeypatch.setattr("twin8.ops.int_gemm.packing._ON_A_CPU", 1)  # several runs of rows
    llama(num_hidden_layers=1, attention_bias=True).save_pretrained(tmp_path / "plain")
    edit_json(tmp_path / "plain/config.json", lambda config: config.update(dtype="bfloat16"))
    check_equal(tmp_path / "plain", scheme, group_size=group_size)


@pytest.mark.parametrize("factor", [None, 1, 2])
def test_a_tied_head_that_is_absent_or_equal_or_different(factor, check_equal, tmp_path):
    def add_head(tensors):
        tensors["lm_head.weight"] = factor * tensors["model.embed_tokens.weight"]

    llama(**SMALL, tie_word_embeddings=True).save_pretrained(tmp_path / "plain")
    if factor:
        edit_tensors(tmp_path / "plain", add_head)
    check_equal(tmp_path / "plain", "fp8")
    assert ("lm_head.weight" in entries_of(tmp_path / "out/model.safetensors")) == (factor == 2)


@pytest.mark.parametrize("flags", [[], ["--skip", "*.experts"]])
def test_each_tensor_is_read_once_and_freed_before_the_next(
    flags, twin8_command, tmp_path, monkeypatch
):
    def read(entry, read=Entry.read):
        assert not [name for name, storage in reads if storage()]
        tensor = read(entry)
        reads.append((entry.name, weakref.ref(tensor.untyped_storage())))
        return tensor

    of_family("mixtral").save_pretrained(plain := tmp_path / "plain")
    edit_tensors(plain, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(8, 8)}))
    reads = []
    monkeypatch.setattr(Entry, "read", read)
    assert twin8_command("quantize", plain, tmp_path / "out", *flags)[0] == 0
    assert sorted(name for name, _ in reads) == sorted(entries_of(plain / "model.safetensors"))


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_bad_weight_that_is_found_late_changes_nothing(
    value, twin8_command, tmp_path, monkeypatch
):
    llama(**SMALL).save_pretrained(plain := tmp_path / "plain")
    edit_tensors(plain, lambda tensors: tensors[f"{UP}.weight"][-1, -1].fill_(value))
    saved(tmp_path / "out", **SMALL)
    before = contents(tmp_path)
    monkeypatch.setattr("twin8.hf.checkpoint.folder.SHARD_BYTES", 2**12)
    for out in ("out", "new/out"):
        status, _, error = twin8_command("quantize", plain, tmp_path / out)
        assert status == 2
        assert f"the weight of {UP} has a NaN or an Inf" in error
    assert contents(tmp_path) == before


@pytest.mark.parametrize("change", ["replaced", "removed"])
def test_an_original_that_changes_meanwhile_replaces_nothing(
    change, twin8_command, tmp_path, monkeypatch
):
    def read(entry, read=Entry.read):
        if entry.name == f"{UP}.weight":
            entry.path.unlink()
            if change == "replaced":
                shutil.copy2(tmp_path / "other/model.safetensors", entry.path)
        return read(entry)

    llama(**SMALL, seed=1).save_pretrained(tmp_path / "other")
    llama(**SMALL).save_pretrained(tmp_path / "plain")
    saved(out := tmp_path / "out", **SMALL)
    before = contents(out)
    monkeypatch.setattr(Entry, "read", read)
    status, _, error = twin8_command("quantize", tmp_path / "plain", out)
    assert status == 2
    assert "changed while the checkpoint was being read" in error
    assert contents(out) == before


def test_shards_have_the_size_that_is_asked_for(tmp_path):
    model = saved(tmp_path / "whole", **SMALL)
    write_model(model, tmp_path / "split", {}, None, shard_bytes=20_000)
    shards = [load_file(path) for path in (tmp_path / "split").glob("*.safetensors")]
    assert len(shards) > 2
    assert max(sum(tensor.nbytes for tensor in each.values()) for each in shards) <= 20_000
    whole = load_file(tmp_path / "whole/model.safetensors")
    assert_identical({name: t for each in shards for name, t in each.items()}, whole)


@pytest.mark.parametrize("seed", range(4))
def test_a_shard_holds_what_safetensors_would_write_and_is_aligned(seed, tmp_path, monkeypatch):
    torch.manual_seed(seed)
    monkeypatch.setattr("twin8.hf.checkpoint.shard._BYTES_AT_ONCE", 7)
    dtypes = [torch.float8_e4m3fn, torch.bfloat16, torch.bool, torch.int64, torch.float32]
    tensors = {"scalar": torch.tensor(1.5), "spread": torch.ones(()).expand(1)}
    for i, shape in enumerate(torch.randint(6, (15, 2)).tolist()):
        tensors[f'"é{i}'] = (9 * torch.rand(shape)).to(dtypes[i % 5]).T
    with (tmp_path / "spool").open("w+b") as spool:
        shard = Shard(spool)
        for name, tensor in tensors.items():
            shard.add(name, tensor)
        shard.move_to(path := tmp_path / "ours")
    dense = {name: t.new_empty(t.shape).copy_(t) for name, t in tensors.items()}
    with safe_open(path, "pt") as file:
        assert save(load_file(path), file.metadata()) == save(dense, {"format": "pt"})
    assert not any(each.start % each.dtype.itemsize for each in entries_of(path).values())


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
def test_quantized_tensors_are_refused_even_if_the_config_hides_them(
    scheme, twin8_command, tmp_path
):
    saved(done := tmp_path / "done", scheme, **SMALL)
    edit_json(done / "config.json", lambda config: config.pop("quantization_config"))
    status, _, error = twin8_command("quantize", done, tmp_path / "out")
    assert status == 2
    assert "weight_scale" in error
