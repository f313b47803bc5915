"""What a pass asks of the host, and what happens where the host cannot look."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.hf.generation.support import generate
from tests.hf.masks.support import (
    ON_A_GPU,
    PADDINGS,
    TOKENS,
    each_alone,
    packed,
    pair,
    strict,
    worst,
)
from twin8.hf import attention as hf_attention
from twin8.hf.masks import layout, sharing

pytestmark = strict
CALLS = {
    "plain": {"input_ids": TOKENS},
    "padded": {"input_ids": TOKENS, "attention_mask": PADDINGS["sides"]},
    "bounds": packed("bounds"),
    "positions": packed("positions"),
}


class Syncs(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, _, args=(), kwargs=None):
        self.count += function.__name__ in ("tolist", "item", "nonzero", "__int__", "__bool__")
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("given", "syncs"),
    [
        (CALLS["padded"], 1),
        (CALLS["positions"], 1),
        (CALLS["bounds"], 0),
        ({"input_ids": TOKENS[:, :1], "attention_mask": PADDINGS["sides"][:, :1]}, 0),
    ],
)
@torch.no_grad()
def test_two_kinds_of_layer_share_at_most_one_sync(compact, monkeypatch, given, syncs):
    kinds = ["sliding_attention", "full_attention"] * 2
    model, _ = pair("gemma2", num_hidden_layers=4, layer_types=kinds)
    for name in ("attention", "varlen_attention"):
        monkeypatch.setattr(hf_attention, name, lambda q, *_, **__: q.clone())
    monkeypatch.setattr("twin8.hf.masks.documents.check_bounds", lambda *_: None)  # only on a CPU
    layouts = []
    monkeypatch.setattr(sharing, "layout_of", lambda *x: layouts.append(x) or layout.layout_of(*x))
    with Syncs() as seen:
        model(**given)
    assert seen.count == syncs
    assert len(layouts) <= 2


@pytest.mark.parametrize(
    ("call", "use_cache"), [("plain", True), ("plain", False), ("padded", True), ("bounds", False)]
)
@torch.no_grad()
def test_a_model_compiles_to_one_graph(call, use_cache):
    torch.compiler.reset()
    model, _ = pair("mistral", num_hidden_layers=1)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    got, expected = (each(**CALLS[call], use_cache=use_cache).logits for each in (compiled, model))
    assert worst(got, expected, CALLS[call].get("attention_mask")) < 1e-5


def test_a_graph_that_may_break_counts_its_documents():
    torch.compiler.reset()
    model, _ = pair(num_hidden_layers=1)
    given = {"input_ids": TOKENS.repeat(1, 3), "position_ids": torch.arange(36)[None] % 2}
    compiled = torch.compile(model, backend="eager")
    got, expected = (each(**given, use_cache=False).logits for each in (compiled, model))
    assert worst(got, expected) < 1e-5


@torch.no_grad()
def test_a_graph_misses_no_document_and_no_hole(unrounded, compact, monkeypatch):
    monkeypatch.setattr(sharing, "can_read", lambda _: False)  # as in a capture
    model, plain = pair("mistral")
    for call in (packed("positions") | {"use_cache": False}, packed("indices alone")):
        assert worst(model(**call).logits, each_alone(plain)) < 1e-4
    with pytest.raises(RuntimeError, match="cannot find packed documents"):
        model(**packed("positions"), use_cache=True)
    with pytest.raises(RuntimeError, match="no room for so many documents"):
        model(TOKENS, position_ids=0 * TOKENS, use_cache=False)
    with pytest.raises(RuntimeError, match="window across padding"):
        model(TOKENS, attention_mask=PADDINGS["holes"])


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize("call", CALLS)
@torch.no_grad()
def test_a_captured_graph_follows_its_inputs(compact, call):
    model, _ = pair("llama", ON_A_GPU)
    given = {name: each.cuda() for name, each in CALLS[call].items()}
    model(**given, use_cache=False)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = model(**given, use_cache=False).logits
    others = packed("bounds", [[3, 9], [4, 4, 4], [12]]) | {"attention_mask": PADDINGS["holes"]}
    for name, each in given.items():
        each.copy_(others[name])
    graph.replay()
    assert worst(got, model(**given, use_cache=False).logits, given.get("attention_mask")) < 0.01


@pytest.mark.gpu
@pytest.mark.heavy
def test_generate_compiles_with_a_static_cache(compact):
    models = pair("llama", ON_A_GPU, num_hidden_layers=1)
    options = {"prefix_allowed_tokens_fn": lambda row, before: [3 + row + len(before)]}
    got = generate(models[0], TOKENS, PADDINGS["sides"], cache_implementation="static", **options)
    expected = generate(models[1], TOKENS, PADDINGS["sides"], **options)
    assert worst(torch.stack(got.logits), torch.stack(expected.logits)) < 0.15
