"""Tiny models with twin8's attention, each beside a copy with its own "eager" attention."""

import copy
from typing import NamedTuple

import pytest
import torch

from tests.hf.fused.support import in_one_process, tiny

strict = [in_one_process, pytest.mark.filterwarnings("error:twin8")]

TOKENS = torch.randint(3, 64, (3, 12), generator=torch.Generator().manual_seed(0))
PADDINGS = {
    "sides": torch.tensor([[0] * 5 + [1] * 7, [1] * 12, [0] + [1] * 8 + [0] * 3]),
    "holes": torch.tensor([[1, 1, 0, 0] * 3, [0] * 11 + [1], [0, 1, 1] * 4]),
}
LENGTHS = [[5, 1, 6], [12], [2, 10]]
PACKINGS = {
    "positions": ["position_ids"],
    "bounds": ["position_ids", "cu_seq_lens_q", "cu_seq_lens_k"],
    "bounds alone": ["cu_seq_lens_q", "cu_seq_lens_k"],
    "indices alone": ["seq_idx"],
}

_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
_LATENT = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "head_dim": 64}
_LATENT |= {"q_lora_rank": 16, "kv_lora_rank": 16, "num_key_value_heads": 4}
FAMILIES = {
    "llama": {"head_dim": 12},  # which is no multiple of 8
    "mistral": {},
    "gemma2": {"attn_logit_softcapping": 1.0},
    "gemma3_text": {},
    "gpt_oss": {"sliding_window": 4, **_EXPERTS},
    "deepseek_v3": {"first_k_dense_replace": 2, **_LATENT},
}


class Kernels(NamedTuple):
    device: str
    dtype: torch.dtype
    most: float  # the relative error of any one token


ON_A_GPU = Kernels("cuda", torch.float16, 0.15)


def pair(family="llama", kernels=None, **changes):
    plain = tiny(family, "eager", **FAMILIES.get(family, {}) | changes).eval()
    return with_twin8(plain, kernels)


def with_twin8(plain, kernels=None):
    if kernels is not None:
        plain.to(kernels.device, kernels.dtype)
    model = copy.deepcopy(plain)
    model.set_attn_implementation("twin8")
    assert model.config._attn_implementation == "twin8"
    return model, plain


def packed(packing, lengths=LENGTHS, device="cpu"):
    flat = torch.tensor([0, *(n for row in lengths for n in row)])
    given = {
        "position_ids": [[i for n in row for i in range(n)] for row in lengths],
        "seq_idx": [[j for j, n in enumerate(row) for _ in range(n)] for row in lengths],
    }
    given = {name: torch.tensor(each) for name, each in given.items()}
    given["cu_seq_lens_q"] = given["cu_seq_lens_k"] = flat.cumsum(0).int()
    inputs = {name: given[name].to(device) for name in PACKINGS[packing]}
    return {"input_ids": TOKENS[: len(lengths)].to(device), **inputs}


def each_alone(plain, lengths=LENGTHS):
    rows = zip(TOKENS.to(plain.device), lengths, strict=False)
    return torch.stack(
        [torch.cat([plain(each[None])[0][0] for each in row.split(own)]) for row, own in rows]
    )


def worst(got, expected, is_real=None):
    """The largest relative error of any token."""
    assert got.isfinite().all()
    errors = (got - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)
    return (errors if is_real is None else errors[is_real.bool()]).max().item()
