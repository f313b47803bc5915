"""Frozen models under Trainer, PEFT and Accelerate."""

import copy
import os
import pickle

import pytest
import torch
from safetensors.torch import load_file

import twin8
from tests.hf.checkpoint.support import TOKENS, each_scheme, frozen, in_one_process, llama
from tests.nn.support import assert_identical, unemulated

pytestmark = [in_one_process, pytest.mark.filterwarnings("error:.*full fine-tune")]


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def backward(model):
    model(TOKENS, labels=TOKENS).loss.backward()


def lora(peft, **options):
    return peft.LoraConfig(target_modules=["q_proj", "down_proj"], **options)


@pytest.mark.parametrize("origin", ["freeze", "load", "deepcopy", "pickle"])
def test_a_full_fine_tune_warns_once(origin, tmp_path):
    twin8.freeze(model := llama().requires_grad_(False))
    assert not any(each.requires_grad for each in model.parameters())
    model.requires_grad_()
    if origin == "load":
        twin8.save(model, tmp_path)
        model = twin8.load(tmp_path)
    elif origin != "freeze":
        model = copy.deepcopy(model) if origin == "deepcopy" else pickle.loads(pickle.dumps(model))
    model.train()(TOKENS)
    with pytest.warns(UserWarning, match="14 frozen layers, 93% of .* full fine-tune") as warned:
        backward(model)
    assert len(warned) == 1
    backward(model)


def test_training_an_adapter_or_a_head_is_quiet(peft):
    backward(peft.get_peft_model(frozen("fp8"), lora(peft)).train())
    (with_norms := frozen("fp8")).add_adapter(lora(peft))
    backward(with_norms.requires_grad_().train())
    (head_only := frozen("fp8")).model.requires_grad_(False)
    backward(head_only.train())


def trainer_of(model, folder, transformers):
    options = {"max_steps": 2, "save_steps": 1, "learning_rate": 0.01, "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, report_to=[], disable_tqdm=True, **options)
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    return transformers.Trainer(model, arguments, train_dataset=rows)


@pytest.mark.parametrize("part", ["", "model.layers"])
def test_trainer_saves_an_added_adapter(part, peft, transformers, tmp_path):
    twin8.freeze((model := llama()).get_submodule(part))
    restored = copy.deepcopy(model)
    model.add_adapter(lora(peft))
    trainer_of(model, tmp_path, transformers).train()
    (file,) = (tmp_path / "checkpoint-2").glob("*.safetensors")
    assert all("lora_" in name for name in load_file(file))
    untrained = restored(TOKENS).logits
    restored.load_adapter(str(file.parent))
    assert_identical(restored(TOKENS).logits, model.eval()(TOKENS).logits)
    assert not torch.equal(restored(TOKENS).logits, untrained)


def test_trainer_resumes_a_peft_model(peft, transformers, tmp_path):
    whole, resumed = (peft.get_peft_model(frozen("fp8"), lora(peft)) for _ in range(2))
    trainer_of(whole, tmp_path, transformers).train()
    trainer_of(resumed, tmp_path, transformers).train(str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(list(resumed.parameters()), list(whole.parameters()))


def test_frozen_weights_in_an_adapter_are_refused_before_any_file_is_written(peft, tmp_path):
    (model := frozen("fp8")).add_adapter(lora(peft, modules_to_save=["o_proj"]))
    for options in ({}, {"state_dict": model.state_dict()}):
        with pytest.raises(TypeError, match="skip the adapter's modules_to_save"):
            model.save_pretrained(tmp_path, **options)
    assert not os.listdir(tmp_path)


@unemulated
@each_scheme
@pytest.mark.parametrize("where", ["cpu", "disk"])
@torch.no_grad()
def test_accelerate_offloads_with_buffers(backend, scheme, where, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, tokens = frozen(scheme), TOKENS.to(backend.device)
    expected = copy.deepcopy(model).to(backend.device)
    for layer in expected.model.layers:  # Accelerate's hooks suspend the fused path too
        layer.mlp.down_proj.register_forward_hook(lambda *_: None)
    options = {"execution_device": backend.device, "offload_buffers": True}
    if where == "cpu":
        accelerate.cpu_offload(model, **options)
    else:
        accelerate.disk_offload(model, tmp_path, **options)
    for _ in range(2):
        assert_identical(model(tokens).logits, expected(tokens).logits)
