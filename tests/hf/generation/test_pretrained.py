"""A real chat model."""

import copy

import pytest
import torch

import twin8
from tests.hf.generation.support import generate
from tests.nn.support import model_and_english
from tests.support import ROOT, python

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = [pytest.mark.heavy, pytest.mark.xdist_group("smol")]


def forced_log_probabilities(model, texts, steps):
    """Of the decode steps that end each text."""

    def force(ids, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, texts[:, ids.shape[1], None], 0)

    options = {"logits_processor": [force], "eos_token_id": None, "do_sample": False}
    made = generate(model, texts[:, : -steps - 1], new=steps + 1, **options)
    return torch.stack(made.logits[1:]).log_softmax(-1)


def test_smollm2_keeps_its_predictions_with_an_fp8_cache(transformers, counts):
    plain, tokens = model_and_english(transformers, SMOL)
    texts = tokens[0].unfold(0, 256, 64)
    exact, divergences = forced_log_probabilities(plain, texts, 32), []
    for kv_cache in (None, "fp8"):
        twin8.freeze(model := copy.deepcopy(plain), kv_cache=kv_cache)
        got = forced_log_probabilities(model, texts, 32)
        divergences.append((exact.exp() * (exact - got)).sum(-1).mean().item())
    print("KL divergence from fp32: {:.4f}, and {:.4f} with an FP8 cache".format(*divergences))
    assert counts["steps"] == 64
    assert divergences[1] - divergences[0] <= 0.02


def test_the_example_streams_an_answer(transformers):
    model_and_english(transformers, SMOL)
    options = "--tokens", 8, "--kv-cache", "fp8", "What is the capital of France?"
    assert "Paris" in python("examples/stream_text.py", *options, PYTHONPATH=ROOT).stdout
