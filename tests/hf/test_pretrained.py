"""`save_pretrained` and the counts of a frozen transformers model."""

import itertools
import os

import pytest
import torch

import twin8
from tests.hf.checkpoint.support import TOKENS, frozen, in_one_process, llama, of_family
from tests.nn.support import assert_identical

pytestmark = in_one_process


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("origin", ["freeze", "a part", "load", "config"])
def test_it_writes_what_save_writes(origin, tmp_path, transformers):
    (model := of_family("mixtral")).save_pretrained(tmp_path / "plain")
    twin8.freeze(model.model.layers if origin == "a part" else model)
    if origin == "load":
        twin8.save(model, tmp_path / "first")
        model = twin8.load(tmp_path / "first")
    elif origin == "config":
        model = type(model).from_pretrained(
            tmp_path / "plain", quantization_config=twin8.Twin8Config()
        )
    twin8.save(model, tmp_path / "save")
    model.save_pretrained(tmp_path / "own", state_dict=model.state_dict(), is_main_process=True)
    assert files_in(tmp_path / "own") == files_in(tmp_path / "save")
    assert_identical(twin8.load(tmp_path / "own")(TOKENS).logits, model(TOKENS).logits)


def test_arguments_are_honoured_or_refused(tmp_path):
    model = frozen("int4")
    model.save_pretrained(tmp_path, False)
    other = model.state_dict() | {"model.norm.weight": torch.zeros(128)}
    refused = {"variant": "a", "push_to_hub": True, "save_original_format": False}
    for name, value in (*refused.items(), ("state_dict", other), ("state_dict", {})):
        with pytest.raises(ValueError, match=name):
            model.save_pretrained(tmp_path, **{name: value})
    assert not os.listdir(tmp_path)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) == 3
    assert_identical(twin8.load(tmp_path)(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize(
    "make", [lambda: llama(tie_word_embeddings=True), lambda: of_family("gpt_oss")]
)
def test_frozen_weights_count_as_parameters_that_do_not_learn(make):
    plain, model = make(), make()
    for name in twin8.freeze(model, "int4").converted:
        for own, each in plain.get_submodule(name).named_parameters():
            each.requires_grad_("bias" in own)
    for options in itertools.product((False, True), repeat=2):
        assert model.num_parameters(*options) == plain.num_parameters(*options)
    buffers = plain.get_memory_footprint() - plain.get_memory_footprint(False)
    assert model.get_memory_footprint() - model.get_memory_footprint(False) == buffers
