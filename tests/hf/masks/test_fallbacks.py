"""What the kernels cannot serve is still right, and comes with a warning."""

import pytest
import torch

from tests.hf.masks.support import PADDINGS, TOKENS, each_alone, packed, pair, strict, worst
from twin8.hf.masks.compact import Mask

pytestmark = strict
EMBEDDED = torch.empty(3, 12, 0)


def falls_back(words):
    return pytest.warns(UserWarning, match=f"cannot apply.*{words}")


@pytest.mark.parametrize("mask", [None, torch.ones_like(TOKENS), PADDINGS["holes"]])
def test_dropout(mask):
    model, plain = (each.train() for each in pair(attention_dropout=0.5))
    plain.set_attn_implementation("sdpa")
    with torch.random.fork_rng([]), falls_back("dropout"):
        got = model(TOKENS, attention_mask=mask).logits
    assert torch.equal(got, plain(TOKENS, attention_mask=mask).logits)


@pytest.mark.parametrize("packing", ["positions", "bounds alone", "indices alone"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_dropout_keeps_documents_apart(packing, use_cache):
    model, plain = pair("mistral", attention_dropout=1e-9)
    with falls_back("dropout"):
        got = model.train()(**packed(packing), use_cache=use_cache).logits
    assert worst(got, each_alone(plain)) < 1e-4


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss"])
def test_a_window_across_holes(unrounded, family):
    (model, plain), mask = pair(family), PADDINGS["holes"]
    with falls_back("window across padding"):
        got = model(TOKENS, attention_mask=mask).logits
    assert worst(got, plain(TOKENS, attention_mask=mask).logits, mask) < 1e-4


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_dropout_with_a_soft_cap_or_sinks(family):
    model, plain = (each.train() for each in pair(family, attention_dropout=0.5))
    with torch.random.fork_rng([]), falls_back("dropout. Such calls run eager"):
        got = model(TOKENS).logits
    assert worst(got, plain(TOKENS).logits) < 1e-4


def test_a_document_for_each_token():
    (model, plain), tokens = pair(num_hidden_layers=1), TOKENS.repeat(1, 9)
    with falls_back("so many documents"):
        got = model(tokens, position_ids=0 * tokens).logits
    assert worst(got, plain(tokens.view(-1, 1)).logits.view_as(got)) < 1e-4


def test_a_callers_causal_mask_may_be_packed(unrounded):
    (model, plain), causal = pair(), torch.ones(3, 1, 12, 12, dtype=torch.bool).tril()
    assert worst(model(**packed("positions"), attention_mask=causal)[0], each_alone(plain)) < 1e-4


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("causal", {"or_mask_function": lambda b, h, q, k: k < 3}),
        ("causal", {"and_mask_function": lambda b, h, q, k: k != q - 1}),
        ("causal", {"block_sequence_ids": torch.tensor([[-1, 0, 0, 0] + [-1] * 8] * 3)}),
        ("chunked_causal", {}),
        ("bidirectional_sliding_window", {}),
    ],
)
def test_other_mask_functions_stay_dense(transformers, kind, options):
    masks = []
    for name in ("twin8", "sdpa"):
        sizes = {"sliding_window": 4, "attention_chunk_size": 4}
        config = transformers.MistralConfig(**sizes, attn_implementation=name)
        make = getattr(transformers.masking_utils, f"create_{kind}_mask")
        masks.append(make(config, EMBEDDED, PADDINGS["sides"], None, **options))
    assert type(masks[0]) is torch.Tensor
    assert torch.equal(*masks)


def test_a_model_that_computes_on_its_mask_gets_a_tensor(transformers):
    def made(name):
        config = transformers.MistralConfig(sliding_window=4, attn_implementation=name)
        make = transformers.masking_utils.create_sliding_window_causal_mask
        return make(config, EMBEDDED, PADDINGS["sides"], None)

    uses = [
        torch.clone,
        lambda m: m[:, 0],
        lambda m: ~m,
        lambda m: 1 * m,
        lambda m: m.to(torch.half),
    ]
    uses += [lambda m: m.float(), lambda m: torch.cat([m, m]), lambda m: TOKENS[0] * m]
    assert all(torch.equal(use(made("twin8")), use(made("sdpa"))) for use in uses)
    mask = made("twin8")
    assert mask.to("cpu") is mask
    assert type(moved := mask.to("meta")) is Mask
    assert moved.seen.is_meta
    mask[..., 6] = False
    x = torch.randn(3, 1, 12, 8)
    with falls_back("not plainly causal"):
        got = transformers.AttentionInterface()["twin8"](None, x, x, x, mask)[0]
    changed = made("sdpa") & (torch.arange(12) != 6)
    expected = torch.nn.functional.scaled_dot_product_attention(x, x, x, changed)
    assert torch.equal(got, expected.transpose(1, 2))
