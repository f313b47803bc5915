"""Frozen transformers models in use, the `quantize` command, and the benchmarks."""

import copy
import json

import pytest
import torch

import twin8
from tests.hf.checkpoint.support import (
    TOKENS,
    UP,
    WHOLE_STACKS,
    each_scheme,
    frozen,
    in_one_process,
    llama,
    logits,
    of_family,
    put_on_hub,
    real_weights,
    saved,
)
from tests.nn.support import assert_identical, distance, unemulated
from twin8.cli.bench import loading
from twin8.cli.bench.models import TINY

pytestmark = in_one_process


def with_real_weights(model):
    plain = llama()
    plain.load_state_dict(real_weights(model))
    return plain.to(model.device)


@unemulated
@each_scheme
def test_generation_with_a_cache_follows_the_real_weights(backend, scheme):
    model, prompt = frozen(scheme, backend.device), TOKENS[:1].to(backend.device)
    options = {"min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    made = copy.deepcopy(model).generate(prompt, max_new_tokens=4, **options)
    expected = with_real_weights(model)(made.sequences).logits[0, -5:-1]
    assert distance(torch.cat(made.logits), expected) < (0.08 if scheme == "fp8" else 1e-4)


@unemulated
@each_scheme
def test_lora_trains_over_frozen_layers(backend, scheme):
    peft = pytest.importorskip("peft")

    def gradients(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        model, tokens = peft.get_peft_model(model, config), TOKENS.to(backend.device)
        model(tokens, labels=tokens).loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    model = frozen(scheme, backend.device)
    expected = gradients(with_real_weights(model))
    assert distance(gradients(model), expected) < (0.15 if scheme == "fp8" else 1e-2)


@each_scheme
def test_the_command_equals_freeze(scheme, twin8_command, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    (model := llama(torch.bfloat16)).save_pretrained(source, max_shard_size="200KB")
    (source / "tokenizer.json").write_text("{}")
    saved(out)
    (out / "chat_template.jinja").write_text("of another model")
    status, told, _ = twin8_command("quantize", source, out, "--scheme", scheme, "--skip", UP)
    assert status == 0
    assert f"Froze 13 of 15 linear layers to {scheme}." in told
    sizes = (sum(p.stat().st_size for p in side.glob("*.safetensors")) for side in (source, out))
    assert "{:.1f} kB before, {:.1f} kB after".format(*(size / 1e3 for size in sizes)) in told
    twin8.freeze(model, scheme, skip=UP)
    assert_identical(logits(twin8.load(out)), logits(model))
    assert (out / "tokenizer.json").read_text() == "{}"
    assert not (out / "chat_template.jinja").exists()


@pytest.mark.parametrize("place", ["folder", "hub"])
def test_the_command_keeps_named_chat_templates(
    place, transformers, twin8_command, tmp_path, monkeypatch
):
    tokenizers = pytest.importorskip("tokenizers")
    source, out = tmp_path / ("c" * 40), tmp_path / "out"
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    saved(out)
    for folder, name in (out, "of_another_model"), (source, "tool_use"):
        tokenizer.chat_template = {"default": "plain", name: "other"}
        tokenizer.save_pretrained(folder)
    llama().save_pretrained(source)
    put_on_hub(source, monkeypatch)
    monkeypatch.setattr(
        "transformers.utils.hub.list_repo_templates", lambda *_, **__: ["tool_use.jinja"]
    )
    assert twin8_command("quantize", "maker/model" if place == "hub" else source, out)[0] == 0
    copied = transformers.AutoTokenizer.from_pretrained(out)
    assert copied.chat_template == {"default": "plain", "tool_use": "other"}


def test_the_command_freezes_experts_and_counts_them(twin8_command, tmp_path):
    (model := of_family("mixtral", num_hidden_layers=2)).save_pretrained(tmp_path / "plain")
    skip = "*.0.mlp.experts"
    told = twin8_command("quantize", tmp_path / "plain", tmp_path / "out", "--skip", skip)[1]
    assert "Froze 8 of 9 linear layers and the experts of 1 of 2 MoE blocks to fp8." in told
    assert "Left 147.5 kB of experts" in told  # 12 * 3 * 32 * 32 in fp32
    twin8.freeze(model, skip=skip)
    assert_identical(logits(twin8.load(tmp_path / "out")), logits(model))


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_command_leaves_all_experts_rather_than_some_in_integers(twin8_command, tmp_path):
    of_family("mixtral", num_hidden_layers=2).save_pretrained(tmp_path / "plain")
    options = "--scheme", "int8", "--skip", "*.0.mlp.experts"
    told = twin8_command("quantize", tmp_path / "plain", tmp_path / "out", *options)[1]
    assert "Froze 8 of 9 linear layers to int8." in told
    assert "Skipped 1: transformers reads experts only if they are all in one scheme" in told


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("family", WHOLE_STACKS)
def test_the_command_leaves_whole_stacks_and_says_so(family, twin8_command, tmp_path):
    (model := of_family(family)).save_pretrained(tmp_path / "plain")
    told = twin8_command("quantize", tmp_path / "plain", tmp_path / "out")[1]
    assert "Froze 4 of 5 linear layers to fp8." in told
    assert "Skipped 1: transformers reads this model's experts only as whole stacks" in told
    twin8.freeze(model, skip="*.experts")
    assert_identical(real_weights(twin8.load(tmp_path / "out")), real_weights(model))


def test_the_command_refuses_what_would_lose_a_model(twin8_command, tmp_path):
    plain, other, done = tmp_path / "plain", tmp_path / "other", tmp_path / "done"
    llama().save_pretrained(plain)
    llama().save_pretrained(other)
    saved(done)
    before = (other / "model.safetensors").read_bytes()
    for source, out, words in [
        (plain, other, "another format, which would be lost"),
        (done, tmp_path / "new", "already quantized"),
        (plain, plain / "config.json", "is a file"),
        (tmp_path / "absent", tmp_path / "new", "there is no folder"),
    ]:
        status, _, error = twin8_command("quantize", source, out)
        assert status == 2
        assert words in error
    assert (other / "model.safetensors").read_bytes() == before
    assert not (tmp_path / "new").exists()


def test_the_serving_benchmark_times_each_scheme(twin8_command, no_gpu, tmp_path):
    assert twin8_command("bench", "serving", "--json", tmp_path / "report")[0] == 0
    rows = json.loads((tmp_path / "report").read_text())["results"]
    assert [list(row["us"]) for row in rows] == [["bf16", "fp8", "int8", "int4"]] * 3


@pytest.mark.heavy
def test_the_loading_benchmark_sees_the_memory_of_a_load(twin8_command, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_SIZES", [TINY._replace(vocabulary=2**16)])
    monkeypatch.setattr(loading, "SCHEMES", ["int4"])
    assert twin8_command("bench", "loading", "--json", tmp_path / "report")[0] == 0
    (row,) = json.loads((tmp_path / "report").read_text())["results"]
    assert row["peak"] > row["bytes"] > 2**24
