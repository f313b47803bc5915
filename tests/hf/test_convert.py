"""Converted models under transformers, PEFT and Accelerate."""

import copy
import json
import runpy
from pydoc_data.topics import topics

import pytest
import torch

import twin8
from tests.nn.support import (
    RECIPES,
    assert_near,
    distance,
    each_recipe,
    model_and_english,
    step,
    unemulated,
)
from tests.support import ROOT

pytestmark = pytest.mark.xdist_group("transformers")

TOKENS = torch.randint(64, (2, 24), generator=torch.Generator().manual_seed(0))
MOST_DIVERGENCE = {"rowwise": 0.035, "tensorwise": 0.035, "fp8": 0.035, "int8": 5e-3, "int4": 0.15}


@pytest.fixture
def llama(transformers):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def loss_and_gradients(model, device="cpu"):
    model.zero_grad()
    loss = model(TOKENS.to(device), labels=TOKENS.to(device), use_cache=False).loss
    loss.backward()
    return [loss, *(p.grad for p in model.parameters() if p.requires_grad)]


@unemulated
@each_recipe
def test_llama_trains_generates_and_saves(backend, recipe, llama, tmp_path):
    model = llama.to(backend.device)
    expected = loss_and_gradients(copy.deepcopy(model), backend.device)
    report = twin8.convert(model, recipe)
    assert (len(report.converted), report.skipped) == (14, {"lm_head": "the output head"})
    assert report.fused == [f"model.layers.{i}{part}" for i in range(2) for part in ("", ".mlp")]
    model.gradient_checkpointing_enable()
    assert_near(loss_and_gradients(model, backend.device), expected, 0.2)
    prompt = TOKENS[:1].to(backend.device)
    assert model.eval().generate(prompt, max_new_tokens=3, min_new_tokens=3).shape == (1, 27)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert all(torch.equal(p.cpu(), loaded.get_parameter(n)) for n, p in model.named_parameters())


@unemulated
@each_recipe
def test_conv1d_equals_a_linear_with_its_weight_transposed(backend, recipe, transformers):
    conv = transformers.pytorch_utils.Conv1D(48, 32).to(backend.device)
    layer = twin8.nn.Linear(32, 48, recipe=recipe, device=backend.device)
    layer.load_state_dict({"weight": conv.weight.T, "bias": conv.bias})
    twin8.convert(conv, recipe)
    assert isinstance(conv, transformers.pytorch_utils.Conv1D)
    x = backend.randn(2, 9, 32, dtype=torch.float32)
    y, of_x, of_weight, of_bias = step(conv, x)
    assert_near([y, of_x, of_weight.T, of_bias], step(layer, x), 1e-5)
    assert of_weight.is_contiguous()


@unemulated
@pytest.mark.parametrize("converted_first", [True, False])
def test_lora(backend, converted_first, llama):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config).to(backend.device)

    plain = adapted(copy.deepcopy(llama))
    model = llama if converted_first else adapted(llama)
    report = twin8.convert(model)
    model = adapted(model) if converted_first else model
    assert len(report.converted) == 14
    assert list(report.skipped.values()).count("an adapter") == (0 if converted_first else 8)
    got = loss_and_gradients(model, backend.device)
    assert_near(got, loss_and_gradients(plain, backend.device), 0.2)
    merged = model.merge_and_unload()
    assert (
        distance(merged(TOKENS.to(backend.device)).logits, plain(TOKENS.to(backend.device)).logits)
        < 0.1
    )


def test_a_task_head_is_left_alone(llama, transformers):
    report = twin8.convert(transformers.LlamaForSequenceClassification(llama.config))
    assert report.skipped == {"score": "the output head"}


def test_autotuning_does_not_fill_a_cache(llama, transformers):
    cache = transformers.DynamicCache()
    twin8.convert(llama.eval(), autotune={"input_ids": TOKENS, "past_key_values": cache})
    assert cache.get_seq_length() == 0


def test_layers_under_accelerates_hooks_really_change(llama):
    hooks = pytest.importorskip("accelerate.hooks")
    hooked = copy.deepcopy(llama)
    for module in hooked.modules():
        hooks.add_hook_to_module(module, hooks.ModelHook())
    assert len(twin8.convert(hooked).converted) == len(twin8.convert(llama, fuse=False).converted)
    assert torch.equal(hooked(TOKENS).logits, llama(TOKENS).logits)


@pytest.mark.heavy
def test_gpt2_keeps_its_predictions(transformers):
    plain, tokens = model_and_english(transformers)
    with torch.no_grad():
        expected = plain(tokens).logits.log_softmax(-1)
        for recipe, most in MOST_DIVERGENCE.items():
            model = copy.deepcopy(plain)
            report = (twin8.convert if recipe in RECIPES else twin8.freeze)(model, recipe)
            got = model(tokens).logits.log_softmax(-1)
            assert (len(report.converted), list(report.skipped)) == (48, ["lm_head"])
            divergence = (expected.exp() * (expected - got)).sum(-1).mean().item()
            print(f"KL divergence, {recipe}: {divergence:.4f}")
            assert most / 35 < divergence <= most


@pytest.mark.parametrize(("op", "words"), [("llama", "with AdamW"), ("autotune", "of 14")])
def test_the_benchmarks_of_whole_models_run(transformers, twin8_command, no_gpu, op, words):
    status, out, _ = twin8_command("bench", op)
    assert status == 0
    assert words in out


@pytest.mark.heavy
def test_the_example_learns(transformers, tmp_path, monkeypatch):
    text, losses = tmp_path / "text.txt", tmp_path / "losses.json"
    text.write_text(topics["objects"], encoding="utf-16", newline="\r\n")
    small = ["--steps=12", "--width=64", "--layers=1", "--length=16", "--batch=4", "--recipe"]
    monkeypatch.setattr("sys.argv", ["train", str(text), *small, *RECIPES, "--json", str(losses)])
    runpy.run_path(str(ROOT / "examples/train_llama.py"), run_name="__main__")
    results = json.loads(losses.read_text())["recipes"]
    assert list(results) == RECIPES
    assert all(each["held_out"] < 0.8 * each["losses"][0] for each in results.values())


def test_the_example_packs_documents(transformers):
    packed = runpy.run_path(str(ROOT / "examples/train_llama.py"))["packed"]
    given = packed(torch.tensor([[*b"a.\nb\nc.\nd"]]))
    assert given["position_ids"].tolist() == [[0, 1, 2, 0, 1, 2, 3, 4, 0]]
    assert (given["labels"] < 0).nonzero()[:, 1].tolist() == [3, 8]
