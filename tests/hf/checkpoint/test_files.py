"""What a save may replace, and what a reader sees while one runs or after it was killed."""

import errno
import json
import os
import shutil

import pytest
from safetensors.torch import load_file

import twin8
from tests.hf.checkpoint.support import edit_json, frozen, in_one_process, llama, logits, saved
from tests.nn.support import assert_identical
from twin8.common.tensor_files import Entry
from twin8.hf.checkpoint.shard import Shard

pytestmark = in_one_process

SMALL = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}


def contents(folder):
    return {
        path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")
    }


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def source(tmp_path):
    llama(**SMALL).save_pretrained(tmp_path / "source")
    return fill(tmp_path / "source", {"tokenizer.json": '"new"'})


NO_CHECKPOINT = [
    {"config.json": '{"learning_rate": 0.1}'},
    {"config.json": '{"model_type": "llama", "learning_rate": 0.1}'},
    {"config.json": "// mine\n{}"},
    {"config.json": '{"model_type": "my_cnn"}', "model.safetensors": "mine"},
    {"pytorch_model.bin": "", "config.json": '{"model_type": "a", "transformers_version": "4"}'},
    {"model.safetensors": "mine"},
    {"model-00001-of-00002.safetensors": "mine"},
    {"generation_config.json": '{"mine": 1}'},
    {"adapter_config.json": "{}"},
]
NO_CHECKPOINTS_TOKENIZER = [
    {"vocab.txt": "mine", "chat_template.jinja": "mine"},
    {"chat_template.jinja": "mine"},
    {"tokenizer.json": "mine"},
    {"additional_chat_templates/mine.jinja": "mine"},
]


@pytest.mark.parametrize("files", NO_CHECKPOINT, ids=str)
def test_save_replaces_only_a_checkpoint(files, tmp_path):
    before = contents(fill(tmp_path, files))
    with pytest.raises(ValueError, match=next(iter(files))):
        saved(tmp_path, **SMALL)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("files", NO_CHECKPOINT + NO_CHECKPOINTS_TOKENIZER, ids=str)
def test_the_command_refuses_before_any_work(files, source, twin8_command, tmp_path, monkeypatch):
    before = contents(out := fill(tmp_path / "out", files))
    monkeypatch.setattr(Entry, "read", lambda _: pytest.fail("a tensor was read"))
    status, _, error = twin8_command("quantize", source, out)
    assert status == 2
    assert next(iter(files)) in error
    assert contents(out) == before


def test_save_goes_beside_a_tokenizer_and_the_models_own_config(tmp_path):
    (model := frozen("fp8", **SMALL)).config.save_pretrained(fill(tmp_path, {"vocab.txt": "mine"}))
    twin8.save(model, tmp_path)
    assert_identical(logits(twin8.load(tmp_path)), logits(model))
    assert (tmp_path / "vocab.txt").read_text() == "mine"


def test_the_command_goes_beside_files_that_it_does_not_change(source, twin8_command, tmp_path):
    out = fill(tmp_path / "out", {"notes.txt": "mine", "tokenizer.json": '"new"'})
    assert twin8_command("quantize", source, out)[0] == 0
    assert (out / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("spelling", ["source/new/..", "link", "link/a/b/../..", "source/."])
def test_the_source_is_never_the_output(spelling, source, twin8_command, tmp_path):
    (tmp_path / "link").symlink_to(source)
    before = contents(source)
    status, _, error = twin8_command("quantize", source, f"{tmp_path}/{spelling}")
    assert status == 2
    assert "the original model's own folder" in error
    assert contents(source) == before


def test_links_are_replaced_and_never_written_through(source, twin8_command, tmp_path):
    saved(other := tmp_path / "other", "int8", **SMALL)
    fill(other, {"tokenizer.json": "old", "additional_chat_templates/tools.jinja": "old"})
    fill(source, {"additional_chat_templates/tools.jinja": "new"})
    (out := tmp_path / "out").mkdir()
    for path in other.iterdir():
        (out / path.name).symlink_to(path)
    before = contents(other)
    assert twin8_command("quantize", source, out)[0] == 0
    assert contents(other) == before
    assert not any(path.is_symlink() for path in out.rglob("*"))
    assert (out / "additional_chat_templates/tools.jinja").read_text() == "new"


def test_nothing_of_the_earlier_checkpoint_stays(transformers, twin8_command, tmp_path):
    saved(out := tmp_path / "out", **SMALL)
    (out / "model.safetensors").rename(out / "part_0.safetensors")
    index = {
        "weight_map": dict.fromkeys(load_file(out / "part_0.safetensors"), "part_0.safetensors")
    }
    fill(out, {"model.safetensors.index.json": json.dumps(index), "hf_quant_config.json": "{}"})
    fill(out, {"tokenizer.json": "old", "README.md": "mine"})
    # It has neither a tokenizer nor a generation config.
    transformers.LlamaModel(llama(**SMALL).config).save_pretrained(tmp_path / "bare")
    assert twin8_command("quantize", tmp_path / "bare", out)[0] == 0
    assert sorted(os.listdir(out)) == ["README.md", "config.json", "model.safetensors"]


def test_a_failed_switch_puts_the_earlier_tokenizer_back(
    source, twin8_command, tmp_path, monkeypatch
):
    def replace(hidden, path, replace=os.replace):
        if path.name == "config.json":
            raise OSError(errno.EIO, "I/O error")
        replace(hidden, path)

    saved(out := tmp_path / "out", **SMALL)
    before = contents(fill(out, {"tokenizer.json": "old"}))
    monkeypatch.setattr(os, "replace", replace)
    assert twin8_command("quantize", source, out)[0] == 2
    assert contents(out) == before


def test_no_moment_pairs_weights_with_another_models_files(
    source, twin8_command, tmp_path, monkeypatch
):
    def replace(hidden, path, replace=os.replace):
        look()
        replace(hidden, path)
        look()

    def look():
        model, tokenizer = twin8.load(out), out / "tokenizer.json"
        is_new = "int4" in repr(model)
        assert model.generation_config.max_new_tokens == (None if is_new else 5)
        seen.add((is_new, tokenizer.exists() and json.loads(tokenizer.read_text())))

    out, old, seen = tmp_path / "out", frozen("int8", **SMALL), set()
    old.generation_config.max_new_tokens = 5
    twin8.save(old, out)
    fill(out, {"tokenizer.json": '"old"'})
    monkeypatch.setattr(os, "replace", replace)
    assert twin8_command("quantize", source, out, "--scheme", "int4")[0] == 0
    assert seen == {(False, "old"), (False, False), (True, False), (True, "new")}


@pytest.mark.parametrize("writer", ["twin8", "another program"])
@pytest.mark.parametrize("reads_before", [0, 5, 18])
def test_a_load_that_overlaps_a_save_is_an_error(writer, reads_before, tmp_path, monkeypatch):
    def read(entry, read=Entry.read):
        reads.append(entry)
        if len(reads) == reads_before + 1 and writer == "twin8":
            twin8.save(new, folder)
        elif len(reads) == reads_before + 1:
            shutil.copyfile(tmp_path / "new/model.safetensors", folder / "model.safetensors")
        return read(entry)

    saved(folder := tmp_path / "model", **SMALL)
    new, reads = saved(tmp_path / "new", seed=1, **SMALL), []
    monkeypatch.setattr(Entry, "read", read)
    with pytest.raises(ValueError, match="changed while the checkpoint was being read"):
        twin8.load(folder)
    assert_identical(logits(twin8.load(folder)), logits(new))


def test_the_next_save_first_clears_what_a_killed_one_left(tmp_path, monkeypatch):
    def killed(shard, path, move_to=Shard.move_to):
        move_to(shard, path)
        shutil.copytree(tmp_path / "model", tmp_path / "killed")
        raise KeyboardInterrupt

    def with_room(shard, path, move_to=Shard.move_to):
        assert not left.exists()
        return move_to(shard, path)

    model = saved(fill(tmp_path / "model", {".tmp_notes": "mine"}), **SMALL)
    monkeypatch.setattr(Shard, "move_to", killed)
    with pytest.raises(KeyboardInterrupt):
        twin8.save(model, tmp_path / "model")
    (left,) = (tmp_path / "killed").glob(".saving-*.safetensors")
    monkeypatch.setattr(Shard, "move_to", with_room)
    twin8.save(model, tmp_path / "killed")
    assert contents(tmp_path / "killed") == contents(tmp_path / "model")
    assert [path.name for path in (tmp_path / "model").glob(".*")] == [".tmp_notes"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_reads_what_load_reads(encoding, twin8_command, tmp_path):
    (model := llama(**SMALL)).save_pretrained(source := tmp_path / "source", max_shard_size="40KB")
    edit_json(source / "model.safetensors.index.json", lambda index: index.pop("metadata"))
    for path in source.glob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert twin8_command("quantize", source, tmp_path / "out")[0] == 0
    twin8.freeze(model)
    assert_identical(logits(twin8.load(tmp_path / "out")), logits(model))
