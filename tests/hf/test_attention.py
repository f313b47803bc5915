import copy
import re
import warnings

import pytest
import torch
import torch.distributed as dist

import twin8
from tests.hf.checkpoint.support import TOKENS, in_one_process, llama
from tests.nn.support import distance, model_and_english, unemulated
from tests.ops.attention.support import both_passes, errors, exact, in_float64, operands
from tests.support import python
from twin8.hf import attention as hf_attention

pytestmark = [in_one_process, pytest.mark.filterwarnings("error:twin8")]


@pytest.fixture
def calls(monkeypatch):
    made = []
    for name in ("attention", "varlen_attention"):

        def record(*given, attend=getattr(twin8, name), **options):  # noqa: B008
            made.append(given)
            return attend(*given, **options)

        monkeypatch.setattr(hf_attention, name, record)
    return made


def with_and_without(plain, device="cpu"):
    for name, p in plain.named_parameters():
        p.data *= 4 if re.search("[qkvo]_proj", name) else 1  # so that attention matters
    model = copy.deepcopy(plain.to(device))
    model.set_attn_implementation("twin8")
    return model, plain


@unemulated
@pytest.mark.parametrize("head_size", [32, 128])
def test_a_llama_trains(backend, head_size, calls):
    results, tokens = [], TOKENS.to(backend.device)
    for model in with_and_without(llama(head_dim=head_size), backend.device):
        with torch.autocast(backend.device.type, torch.bfloat16):
            made = model(tokens, labels=tokens)
        made.loss.backward()
        results.append((made.logits, model.model.layers[0].self_attn.k_proj.weight.grad))
    assert len(calls) == 2
    assert all(1e-3 < distance(*pair) < 0.15 for pair in zip(*results, strict=True))


@unemulated
@pytest.mark.parametrize("kind", ["DynamicCache", "StaticCache"])
@torch.no_grad()
def test_cached_decoding_equals_the_whole_sequence(backend, kind, transformers, calls):
    model, _ = with_and_without(llama(torch.float16, num_hidden_layers=1), backend.device)
    size = {"max_cache_len": 20} if kind == "StaticCache" else {}
    tokens, cache = (
        TOKENS.to(backend.device),
        getattr(transformers, kind)(config=model.config, **size),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # of the name that older releases need
        steps = [
            model(part, past_key_values=cache).logits for part in tokens.split([5, 1, 4, 1, 1], 1)
        ]
    assert len(calls) == 5
    assert distance(torch.cat(steps, 1), model(tokens).logits) < 5e-3


def test_generate_and_an_encoder(transformers, calls):
    model, _ = with_and_without(llama())
    options = {"max_new_tokens": 4, "min_new_tokens": 4}
    made = model.generate(TOKENS[:1], **options)
    assert torch.equal(made, model.generate(TOKENS[:1], use_cache=False, **options))
    sizes = {"hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 64, "vocab_size": 64}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1, initializer_range=0.1)
    model, plain = with_and_without(transformers.BertModel(config).eval())
    assert distance(model(TOKENS)[0], plain(TOKENS)[0]) < 0.03
    assert len(calls) == 17


def test_pytorchs_context_parallel_is_refused():
    from torch.distributed.tensor.experimental import context_parallel

    model, _ = with_and_without(llama())
    refused = pytest.raises(ValueError, match="only this rank's keys")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh, tokens = dist.DeviceMesh("cpu", [0]), TOKENS.clone()
        with context_parallel(mesh, buffers=[tokens], buffer_seq_dims=[1]), refused:
            model(tokens)
    finally:
        dist.destroy_process_group()
    model(TOKENS)


def test_models_that_would_misread_its_masks_are_refused(transformers):
    config = transformers.BloomConfig(vocab_size=64, n_layer=1, attn_implementation="twin8")
    with pytest.raises(ValueError, match="or flash attention, and those of BloomConfig do not"):
        transformers.BloomForCausalLM(config)(TOKENS)


@pytest.mark.parametrize("name", ["indices", "block_indices", "position_bias"])
def test_other_ways_to_change_the_scores_are_refused(transformers, name):
    attend, x = transformers.AttentionInterface()["twin8"], torch.ones(1, 1, 2, 64)
    with pytest.raises(ValueError, match="cannot apply"):
        attend(torch.nn.Identity(), x, x, x, None, **{name: x})


def test_keys_may_share_a_large_part_and_no_token_sees_ahead(transformers):
    def attend(q, k, v):
        return transformers.AttentionInterface()["twin8"](None, q, k, v, None, is_causal=True)[0]

    q, k, v, shared = operands("cpu", 40, heads=(2, 2), dtype=torch.float32)
    k += 100 * shared[:, :, :1]
    got, expected = attend(q, k, v), exact(q.double(), k.double(), v.double(), is_causal=True)[0]
    assert distance(got, expected.transpose(1, 2)) < 0.07
    for first in (1, 2, 30):
        later = torch.arange(40)[:, None] >= first
        changed = attend(q, k + later * shared[:, :, 1:2], v)
        assert torch.equal(changed[:, :first], got[:, :first])


def test_a_callers_mask_is_read_afresh_and_may_be_learned(calls):
    model, plain = with_and_without(llama())
    size = TOKENS.shape[1]
    causal = torch.full((len(TOKENS), 1, size, size), -torch.inf).triu(1)
    with torch.inference_mode():
        mask = causal.clone()
        model(TOKENS, attention_mask=mask)
        mask[1, :, 2:, :2] = -torch.inf
        with pytest.warns(UserWarning, match="cannot apply a mask"):
            got = model(TOKENS, attention_mask=mask).logits
        assert torch.equal(got, plain(TOKENS, attention_mask=mask).logits)
    with pytest.warns(UserWarning, match="cannot apply a mask"):
        model(TOKENS, attention_mask=causal.requires_grad_(), labels=TOKENS).loss.backward()
    assert causal.grad.any()
    assert len(calls) == 2


@pytest.mark.heavy
@pytest.mark.parametrize(
    "order", ["twin8, transformers.modeling_utils", "transformers.modeling_utils, twin8"]
)
def test_importing_twin8_registers_it(order):
    found = "transformers.AttentionInterface(), transformers.AttentionMaskInterface()"
    assert (
        python("-c", f"import {order}; print(['twin8' in x for x in ({found})])").stdout
        == "[True, True]\n"
    )


@pytest.mark.heavy
def test_gpt2s_real_operands(transformers, calls):
    model, tokens = model_and_english(transformers)
    with torch.no_grad():
        expected = model(tokens).logits.log_softmax(-1)
        model.set_attn_implementation("twin8")
        divergence = (expected.exp() * (expected - model(tokens).logits.log_softmax(-1))).sum(-1)
    grad = torch.randn(calls[0][0].shape, generator=torch.Generator().manual_seed(0))
    passes = ([run(*x, grad, is_causal=True) for run in (both_passes, in_float64)] for x in calls)
    by_layer = torch.tensor([errors(*pair) for pair in passes])
    print(f"KL divergence {divergence.mean():.4f}; errors of out, dq, dk, dv by layer:\n{by_layer}")
    assert divergence.mean() < 0.035
    assert (by_layer.median(0).values < torch.tensor([0.07, 0.12, 0.12, 0.12])).all()
