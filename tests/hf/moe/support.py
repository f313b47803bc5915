"""Tiny mixtures of experts."""

import copy

import torch

import twin8
from tests.hf.fused.support import tiny
from twin8.nn.frozen.stack import FrozenStack

_LATENT = {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8, "num_key_value_heads": 4}
_LATENT |= {"kv_lora_rank": 32, "q_lora_rank": 32, "head_dim": 8}
MOE_FAMILIES = {
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 32},
    "mixtral": {"num_local_experts": 5, "intermediate_size": 64},
    "deepseek_v3": {
        **{"n_routed_experts": 6, "moe_intermediate_size": 32, "first_k_dense_replace": 0},
        **{"n_group": 2, "topk_group": 1, **_LATENT},
    },
    "gpt_oss": {"num_local_experts": 5, "intermediate_size": 32, "swiglu_limit": 1.5},
}
WITH_FUSED_ATTENTION = "qwen3_moe", "mixtral"


def tiny_moe(family="qwen3_moe", **changes):
    """Its experts run as the loop that defines them."""
    model = tiny(family, **{"num_experts_per_tok": 2} | MOE_FAMILIES.get(family, {}) | changes)
    model.set_experts_implementation("eager")
    return model


def experts_of(model):
    return [each for name, each in model.named_modules() if name.endswith(".experts")]


def with_real_weights(plain, frozen):
    """A copy of the plain model that has the frozen one's weights, dequantized."""
    plain = copy.deepcopy(plain)
    for name, module in frozen.named_modules():
        if isinstance(module, twin8.nn.FrozenLinear):
            plain.get_submodule(name).weight.data.copy_(module.quantized_weight.dequantize())
        elif isinstance(module, FrozenStack):
            real, owner = module.quantized_weight.dequantize(), name.rpartition(".")[0]
            is_transposed = plain.get_submodule(owner).is_transposed
            plain.get_parameter(name).data.copy_(real.mT if is_transposed else real)
    return plain


def routed_tokens(experts, counts, where="cpu", dtype=torch.float32):
    """Each token has one choice, and each expert its count of tokens."""
    seeded = torch.Generator().manual_seed(0)
    choices = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    choices = choices[torch.randperm(len(choices), generator=seeded), None]
    x = torch.randn(len(choices), experts.config.hidden_size, generator=seeded)
    weights = torch.rand(choices.shape, generator=seeded)
    return x.to(where, dtype), choices.to(where), weights.to(where, dtype)
