"""A fused layer pads the sequence for cuDNN's attention, and nothing else can tell."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.hf.fused.support import (
    BOTH,
    PADDING,
    TOKENS,
    assert_models_agree,
    fused_calls,
    in_one_process,
    pair,
    step,
    tiny,
)
from tests.nn.decoder import assert_agree, converted, gradients, noise
from tests.nn.support import distance
from tests.nn.unrounded import no_rounding
from twin8.hf import sdpa

pytestmark = in_one_process

PADDED, AS_GIVEN = [(128, 128)] * 2, [(7, 7)] * 2


@pytest.fixture
def lengths(monkeypatch):
    """Of the queries and the keys, in each call of PyTorch's attention."""
    seen, attend = [], F.scaled_dot_product_attention

    def noted(q, k, *rest, **options):
        seen.append((q.shape[2], k.shape[2]))
        return attend(q, k, *rest, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noted)
    return seen


@pytest.fixture
def as_cudnn(monkeypatch):
    monkeypatch.setattr(sdpa, "is_cudnn_chosen", lambda *_: True)


def masks(length):
    """Each is for two sequences. With left padding, the first queries see no key."""
    everything = torch.ones(2, 1, length, length, dtype=torch.bool)
    causal, places = everything.tril(), torch.arange(length)
    return {
        "causal": causal,
        "left": causal & (places >= torch.tensor([0, 3]).view(2, 1, 1, 1)),
        "right": causal & (places < torch.tensor([length, length - 3]).view(2, 1, 1, 1)),
        "window": causal.triu(-3)[:1],
        "everything": everything,
    }


def additive(mask, dtype=torch.float32):
    return noise(*mask.shape).to(dtype).masked_fill(~mask, torch.finfo(dtype).min)


class Attention(NamedTuple):
    is_causal: bool = True
    num_key_value_groups: int = 2
    training: bool = False


def attend(pads, length, mask=None, module=None, device="cpu", dtype=torch.float32, **options):
    """The output and the gradients. Queries that see no key are left out, as padding tokens are."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward as function

    shapes = {"q": 4, "k": 2, "v": 2}
    leaves = {
        name: noise(2, length, heads, 64, seed=i).to(device, dtype).requires_grad_()
        for i, (name, heads) in enumerate(shapes.items())
    }
    heads = [each.transpose(1, 2) for each in leaves.values()]
    mask = None if mask is None else mask.to(device)
    function = sdpa.with_few_lengths(function) if pads else function
    output, weights = function(module or Attention(), *heads, mask, scaling=0.2, **options)
    assert weights is None
    if mask is not None:
        is_seen = mask if mask.dtype == torch.bool else mask > -1000
        output = output.where(is_seen.any(-1).transpose(1, 2)[..., None], 0)
    output.backward(noise(*output.shape, seed=3).to(output))
    return {"output": output.detach(), **{name: each.grad for name, each in leaves.items()}}


def mask_of(name, is_float, length, dtype=torch.float32):
    mask = masks(length).get(name)
    return additive(mask, dtype) if is_float else mask


each_mask = pytest.mark.parametrize(
    ("name", "is_float"),
    [(None, False), *((name, is_float) for name in masks(1) for is_float in (False, True))],
)


@each_mask
@pytest.mark.parametrize(("length", "padded"), [(7, 128), (129, 256)])
def test_outputs_and_gradients_stay(as_cudnn, lengths, name, is_float, length, padded):
    mask = mask_of(name, is_float, length)
    assert_agree(attend(True, length, mask), attend(False, length, mask), 1e-5)
    assert lengths == [(padded, padded), (length, length)]


@pytest.mark.parametrize(
    ("of_module", "of_call", "padded"),
    [(False, None, 7), (True, False, 7), (False, True, 128), (True, None, 128)],
)
def test_without_a_mask_it_must_be_causal(as_cudnn, lengths, of_module, of_call, padded):
    options = {"module": Attention(of_module), "is_causal": of_call}
    assert_agree(attend(True, 7, **options), attend(False, 7, **options), 1e-5)
    assert lengths[0] == (padded, padded)


@pytest.mark.parametrize(
    ("length", "options"),
    [
        (1, {}),
        (128, {}),
        (7, {"mask": PADDING.bool().view(2, 1, 1, 7)}),
        (7, {"position_bias": noise(1, 4, 7, 7)}),
    ],
)
def test_calls_that_are_left_alone(as_cudnn, lengths, length, options):
    assert_agree(attend(True, length, **options), attend(False, length, **options), 0)
    assert lengths[0] == (length, length)


def test_there_are_few_lengths_and_little_padding(as_cudnn):
    def padded(length):
        q = torch.empty(1, 1, length, 0)
        return length + sdpa._padding(Attention(), q, q, q, None)

    assert len({padded(length) for length in range(1500, 4097)}) == 13
    assert all(n <= padded(n) <= max(n + 127, n * 9 / 8) for n in range(2, 40000, 37))


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text"])
@pytest.mark.parametrize(
    "mask",
    [None, PADDING, PADDING.flip(1), masks(7)["everything"], additive(masks(7)["left"])],
    ids=["none", "left", "right", "bool", "float"],
)
def test_in_a_model(as_cudnn, lengths, family, mask):
    assert_models_agree(*pair(family), attention_mask=mask)
    assert lengths == PADDED + AS_GIVEN


def test_other_kernels_get_no_padding(lengths):
    assert_models_agree(*pair())
    assert lengths == AS_GIVEN * 2


@no_rounding()
def test_a_cache_holds_no_padding(as_cudnn, lengths):
    results = []
    for model in pair():
        cache = model(TOKENS, use_cache=True).past_key_values
        assert cache.get_seq_length() == 7
        results.append(gradients(model, model(TOKENS, past_key_values=cache).logits))
    assert lengths[:4] == PADDED + [(7, 14)] * 2
    assert_agree(*results)


def test_inference_gets_no_padding(as_cudnn, lengths):
    with torch.no_grad(), fused_calls() as calls:
        converted(tiny()).eval()(TOKENS)
    assert (len(calls), lengths) == (2, AS_GIVEN)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_drops_the_same_attention_weights(as_cudnn, lengths, reentrant):
    """The reentrant mode's first pass has no gradients, and the masks depend on the length."""
    usual, model = (converted(tiny(attention_dropout=0.3)) for _ in range(2))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_agree(step(model), step(usual, BOTH), 0)
    assert lengths == PADDED * 3


def test_where_no_kernel_takes_grouped_heads(monkeypatch):
    """PyTorch's choice then raises, but transformers repeats the heads when there is a mask."""

    def choice(q, k, *_, **__):
        if q.shape[1] != k.shape[1]:
            raise RuntimeError("No available kernel. Aborting execution.")
        return SDPBackend.EFFICIENT_ATTENTION.value

    monkeypatch.setattr(torch, "_fused_sdp_choice", choice)
    assert_models_agree(*pair(), attention_mask=PADDING)


ON_GPU = {"device": "cuda", "dtype": torch.bfloat16}


@pytest.fixture
def cudnn():
    if torch.version.hip:
        pytest.skip("needs cuDNN")
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        yield


@pytest.mark.gpu
@each_mask
@pytest.mark.parametrize(("length", "padded"), [(7, 128), (333, 384)])
def test_on_cudnn(cudnn, lengths, name, is_float, length, padded):
    mask = mask_of(name, is_float, length, torch.bfloat16)
    got = attend(True, length, mask, **ON_GPU)
    with sdpa_kernel(SDPBackend.MATH):
        assert_agree(got, attend(False, length, mask, **ON_GPU), 0.02)
    assert lengths[0] == (padded, padded)


@pytest.mark.gpu
@pytest.mark.parametrize("mask", [None, PADDING.flip(1)], ids=["none", "right"])
def test_a_model_on_cudnn(cudnn, lengths, mask):
    plain = tiny(head_dim=64).to(**ON_GPU)
    mask = None if mask is None else mask.cuda()
    got = step(converted(plain), BOTH, attention_mask=mask)
    with sdpa_kernel(SDPBackend.MATH):
        expected = step(plain, attention_mask=mask)
    assert lengths[:2] == PADDED
    assert distance(got["output"], expected["output"]) < 0.2
    assert_agree(got, expected, 0.6)


@pytest.mark.gpu
def test_with_only_the_efficient_kernel(lengths):
    mask = masks(40)["right"]
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert_agree(attend(True, 40, mask, **ON_GPU), attend(False, 40, mask, **ON_GPU), 0.02)
    assert lengths[0] == (40, 40)
