"""Real batches stay in twin8's kernels, with no warning and no dense mask."""

import pytest
import torch

from tests.hf.fused.support import BOTH, step, tiny
from tests.hf.generation.support import PADDING, assert_right, cache_keyword, frozen, generate
from tests.hf.masks.support import (
    FAMILIES,
    LENGTHS,
    PACKINGS,
    PADDINGS,
    TOKENS,
    each_alone,
    packed,
    pair,
    strict,
    with_twin8,
    worst,
)
from tests.nn.decoder import assert_agree, converted, disturbed
from tests.nn.support import distance, unemulated
from tests.nn.unrounded import no_rounding

pytestmark = strict


@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch_trains(kernels, family):
    tokens, mask = TOKENS.to(kernels.device), PADDINGS["sides"].to(kernels.device)
    results = []
    for model in pair(family, kernels):
        logits = model.train()(tokens, attention_mask=mask).logits
        logits[mask.bool()].float().sin().mean().backward()
        own = model.model.layers[0].self_attn.parameters()
        results.append((logits, [each.grad for each in own if each.ndim > 1 or len(each) == 4]))
    (got, gradients), (expected, exact) = results
    assert worst(got, expected, mask) < kernels.most
    assert max(map(distance, gradients, exact)) < 2 * kernels.most  # the sinks' too


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_oss"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_after_padding_on_either_side(kernels, family, cache):
    model, plain = pair(family, kernels)
    tokens, mask = TOKENS.to(kernels.device), PADDINGS["sides"].to(kernels.device)
    options = {"cache_implementation": cache, "disable_compile": True, "suppress_tokens": [0]}
    options["prefix_allowed_tokens_fn"] = lambda row, before: [3 + row + len(before)]
    got, expected = (generate(each, tokens, mask, 3, **options).logits for each in (model, plain))
    assert worst(torch.stack(got), torch.stack(expected)) < kernels.most


@pytest.mark.parametrize(("family", "padding"), [("llama", "holes"), ("gemma2", "sides")])
@pytest.mark.parametrize("kind", ["DynamicCache", "StaticCache"])
@torch.no_grad()
def test_a_prompt_in_pieces(kernels, family, padding, kind, transformers):
    model, plain = pair(family, kernels)
    tokens, mask = TOKENS.to(kernels.device), PADDINGS[padding].to(kernels.device)
    size = {"max_cache_len": 15} if kind == "StaticCache" else {}
    cache = {cache_keyword(model): getattr(transformers, kind)(config=model.config, **size)}
    pieces = [
        model(tokens[:, first:end], attention_mask=mask[:, :end], **cache).logits
        for first, end in [(0, 2), (2, 7), (7, 8), (8, 12)]
    ]
    expected = plain(tokens, attention_mask=mask).logits
    assert worst(torch.cat(pieces, 1), expected, mask) < kernels.most


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
@torch.no_grad()
def test_packed_documents_equal_each_alone(kernels, packing, family):
    model, plain = pair(family, kernels)
    expected = each_alone(plain)
    for batch, use_cache in [(1, True), (1, False), (3, True), (3, False)]:
        got = model(**packed(packing, LENGTHS[:batch], kernels.device), use_cache=use_cache).logits
        assert worst(got, expected[:batch]) < kernels.most


@pytest.mark.parametrize("packing", PACKINGS)
@torch.no_grad()
def test_packed_rows_may_be_padded_too(unrounded, compact, packing):
    (model, plain), mask = pair("mistral"), torch.ones_like(TOKENS)
    mask[0, :5] = mask[2, 9:] = 0
    given = packed(packing)
    if "position_ids" in given:
        given["position_ids"] = given["position_ids"].where(mask.bool(), -1)
    assert worst(model(**given, attention_mask=mask)[0], each_alone(plain), mask) < 1e-4


@torch.inference_mode()
def test_packing_with_a_cache(unrounded, compact, transformers):
    model, plain = pair()
    alone, name = each_alone(plain, LENGTHS[:1]), cache_keyword(model)
    positions, bounds = torch.arange(12)[None], packed("bounds", LENGTHS[:1])
    model(TOKENS[:1], position_ids=positions)
    positions.copy_(bounds["position_ids"])
    cache = transformers.StaticCache(config=model.config, max_cache_len=20)
    for given in ({"input_ids": TOKENS[:1], "position_ids": positions}, bounds):
        assert worst(model(**given, **{name: cache}).logits, alone) < 1e-4
        cache.reset()
    cache = transformers.DynamicCache()
    plain(TOKENS[:1, :2], **{name: cache})
    got = model(TOKENS[:1, 2:], position_ids=positions[:, 2:], **{name: cache}).logits
    assert worst(got, alone[:, 2:]) < 1e-4
    with pytest.raises(ValueError, match="no earlier keys in a cache"):
        model(**bounds, **{name: cache})
    with pytest.raises(ValueError, match="to end at the number of tokens"):
        model(**bounds | {"input_ids": TOKENS[:1, :11], "position_ids": None})


@torch.no_grad()
def test_the_positions_of_padding_start_no_document(unrounded, compact):
    (model, plain), mask = pair(), PADDINGS["holes"]
    given = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1) * mask}
    assert worst(model(TOKENS, **given).logits, plain(TOKENS, **given).logits, mask) < 1e-4


@pytest.mark.parametrize("padding", PADDINGS)
@torch.no_grad()
def test_an_encoder_and_cross_attention(kernels, padding, transformers):
    sizes = {"vocab_size": 64, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    config = transformers.BartConfig(**sizes, attn_implementation="eager")
    models = with_twin8(disturbed(transformers.BartModel(config)).eval(), kernels)
    tokens, mask = TOKENS.to(kernels.device), PADDINGS[padding].to(kernels.device)
    got, expected = (each(tokens, mask, decoder_input_ids=tokens[:, :5]) for each in models)
    for name in ("last_hidden_state", "encoder_last_hidden_state"):  # padding's own tokens too
        assert worst(got[name], expected[name]) < kernels.most


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_in_fused_layers_with_and_without_checkpointing(unrounded, compact, family, reentrant):
    ours = tiny(family, "twin8").train()
    model = converted(ours)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    fused = BOTH if reentrant is None else None
    positions = {"position_ids": packed("positions")["position_ids"]}
    for given in (positions, {"attention_mask": PADDINGS["sides"]}):
        with no_rounding():
            got = step(model, fused, TOKENS, **given, use_cache=False)
        assert_agree(got, step(ours, None, TOKENS, **given, use_cache=False), 1e-4)


@unemulated
def test_in_fused_layers_with_the_real_kernels(backend, compact):
    plain = tiny(head_dim=64, attention="eager", num_hidden_layers=1).to(backend.device, torch.half)
    model, plain = with_twin8(plain)
    positions = packed("positions", device=backend.device)["position_ids"]
    got = step(converted(model), [True], TOKENS, position_ids=positions)
    assert distance(got["output"], each_alone(plain)) < 0.2


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_a_frozen_model_generates_in_a_graph(where, counts, compact, family, request):
    if where.type == "cpu":
        request.getfixturevalue("unrounded")
    cap = {"attn_logit_softcapping": 0.5} if family == "gemma2" else {}
    model = frozen(family, where=where, attention="twin8", **cap)
    made = generate(model, mask=PADDING)
    assert (counts["steps"], counts["captures"]) == (7, 1)
    model.set_attn_implementation("eager")
    assert_right(model, made, PADDING, None if where.type == "cpu" else 0.15)
