import itertools

import pytest
import torch

from tests.hf.masks.support import ON_A_GPU, Kernels
from tests.ops.attention.support import exact
from twin8.hf import attention as hf_attention
from twin8.hf.masks.compact import Mask


def _exact_varlen(q, k, v, of_queries, of_keys, *_, **options):
    assert of_queries.dtype == of_keys.dtype == torch.int32
    assert of_queries.diff().min() >= 0 <= of_keys.diff().min()
    out = q.new_zeros((*q.shape[:2], v.shape[2]))
    spans = (
        itertools.starmap(slice, itertools.pairwise(x.tolist())) for x in (of_queries, of_keys)
    )
    for rows, keys in zip(*spans, strict=True):
        own = [x.transpose(0, 1)[None] for x in (q[rows], k[keys], v[keys])]
        if own[0].numel() and own[1].numel():
            shift = own[1].shape[2] - own[0].shape[2]
            out[rows] = exact(*own, q_offset=shift, **options)[0][0].transpose(0, 1)
    return out


@pytest.fixture
def unrounded(monkeypatch):
    """FP8's error could hide a small mistake."""
    monkeypatch.setattr(hf_attention, "attention", lambda *qkv, **rest: exact(*qkv, **rest)[0])
    monkeypatch.setattr(hf_attention, "varlen_attention", _exact_varlen)


@pytest.fixture
def compact(monkeypatch, transformers):
    def refuse(*_, **__):
        pytest.fail("a dense mask was built")

    def only_for_eager(*arguments, **options):
        is_ours = options["config"]._attn_implementation == "twin8"
        return (refuse if is_ours else sdpa_mask)(*arguments, **options)

    sdpa_mask = transformers.masking_utils.sdpa_mask
    monkeypatch.setattr(Mask, "dense", refuse)
    monkeypatch.setattr(transformers.masking_utils, "sdpa_mask", only_for_eager)


@pytest.fixture(params=["unrounded", "reference", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernels(request, compact):
    if request.param == "unrounded":
        request.getfixturevalue("unrounded")
        return Kernels("cpu", torch.float32, 1e-4)
    if request.param == "reference":
        return Kernels("cpu", torch.float32, 0.15)
    return ON_A_GPU
