"""gpt-oss's whole stacks in MXFP4, against transformers' own decoder."""

import importlib

import pytest
import torch
from safetensors.torch import load_file

import twin8
from tests.hf.checkpoint.formats.test_reading import GPU, assert_runs_like
from tests.hf.checkpoint.support import (
    edit_json,
    edit_tensors,
    in_one_process,
    of_family,
    real_weights,
)
from tests.hf.checkpoint.test_experts import EXPERTS, stacks_of, told_in
from tests.nn.support import assert_identical

pytestmark = in_one_process

BLOCKS, SCALES = f"{EXPERTS}.down_proj_blocks", f"{EXPERTS}.down_proj_scales"


@pytest.fixture
def plain(tmp_path):
    """The model that transformers decodes from the checkpoint that this writes."""
    decode = importlib.import_module("transformers.integrations.mxfp4").convert_moe_packed_tensors
    model = of_family("gpt_oss", hidden_size=96, intermediate_size=64, num_local_experts=4)
    packed = {}
    for name in ("gate_up_proj", "down_proj"):
        model.get_parameter(f"{EXPERTS}.{name}_bias").data.normal_(std=0.1)
        count, k, rows = (stack := model.get_parameter(key := f"{EXPERTS}.{name}")).shape
        blocks = torch.randint(256, (count, rows, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 123, (count, rows, k // 32), dtype=torch.uint8)
        stack.data.copy_(decode(blocks, scales, dtype=torch.float32))
        packed |= {f"{key}_blocks": blocks, f"{key}_scales": scales}

    def pack(tensors):
        del tensors[f"{EXPERTS}.gate_up_proj"], tensors[f"{EXPERTS}.down_proj"]
        tensors.update(packed)

    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path, pack)
    told = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    edit_json(tmp_path / "config.json", lambda config: config.update(quantization_config=told))
    return model


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("device", ["cpu", GPU])
def test_it_loads_and_is_saved_as_it_came(plain, device, tmp_path):
    model = twin8.load(tmp_path, device)
    assert len(stacks_of(model)) == 2
    assert_identical(real_weights(model), real_weights(plain))
    assert_runs_like(model, plain, "mxfp4")
    twin8.save(model, again := tmp_path / "again")
    assert told_in(again)["quant_method"] == "mxfp4"
    assert_identical(*(load_file(each / "model.safetensors") for each in (again, tmp_path)))
    assert_identical(real_weights(twin8.load(again)), real_weights(plain))


def test_transformers_reads_the_save(plain, transformers, tmp_path):
    twin8.save(twin8.load(tmp_path), again := tmp_path / "again")
    theirs = type(plain).from_pretrained(
        again, dtype=torch.float32, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    assert_identical(real_weights(theirs), real_weights(plain))


def test_beside_frozen_layers_the_experts_are_saved_dequantized(plain, tmp_path):
    twin8.freeze(model := twin8.load(tmp_path), "int8")
    with pytest.warns(UserWarning, match="saved dequantized"):
        twin8.save(model, tmp_path / "again")
    assert_identical(real_weights(twin8.load(tmp_path / "again")), real_weights(model))


FAULTS = {
    f"{SCALES} is missing": lambda t: t.pop(SCALES),
    f"{BLOCKS} is missing": lambda t: t.pop(BLOCKS),
    f"missing the quantized matrices of {EXPERTS}.down_proj": lambda t: [
        t.pop(each) for each in (BLOCKS, SCALES)
    ],
    rf"{BLOCKS} must be uint8 of shape \[4, 96": lambda t: t.update({BLOCKS: t[BLOCKS][:3]}),
    f"{SCALES} has a NaN": lambda t: t[SCALES][2, 5].fill_(255),
    f"{EXPERTS}.down_proj of the checkpoint would go unused": lambda t: t.update(
        {f"{EXPERTS}.down_proj": torch.ones(4, 64, 96)}
    ),
}


@pytest.mark.parametrize("words", FAULTS)
def test_faults_are_named(words, plain, tmp_path):
    edit_tensors(tmp_path, FAULTS[words])
    with pytest.raises(ValueError, match=words):
        twin8.load(tmp_path)
