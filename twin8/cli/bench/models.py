"""Hugging Face models with random weights, for the benchmarks."""

import importlib
from typing import Any, NamedTuple

import torch

from twin8.common.errors import SetupError

Tensor = torch.Tensor


class Workload(NamedTuple):
    family: str
    layers: int
    hidden: int
    batch: int
    length: int
    training: bool = True
    vocabulary: int = 32000

    def __str__(self) -> str:
        mode = "training" if self.training else "inference"
        return f"{self.family} {self.layers}x{self.hidden}, {self.batch}x{self.length}, {mode}"


LLAMA_8B = Workload("Llama", 4, 4096, 2, 4096)
QWEN_MOE = Workload("Qwen3-MoE", 4, 2048, 4, 4096, vocabulary=12672)  # of Qwen3-30B-A3B
TINY = Workload("Llama", 2, 64, 2, 32, vocabulary=256)


def build(work: Workload, where: torch.device, **others: int) -> tuple[Any, dict[str, Tensor]]:
    """`others` replace settings of a Llama."""
    try:
        transformers = importlib.import_module("transformers")
    except ImportError as error:
        raise SetupError(
            "this benchmark needs transformers. Run: pip install transformers"
        ) from error
    heads, sizes = max(work.hidden // 128, 4), {"vocab_size": work.vocabulary, "use_cache": False}
    if work.family == "GPT-2":
        sizes |= {"n_embd": work.hidden, "n_layer": work.layers, "n_head": work.hidden // 64}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    elif work.family == "Qwen3-MoE":
        sizes |= {"hidden_size": work.hidden, "moe_intermediate_size": work.hidden * 3 // 8}
        sizes |= {"num_attention_heads": 2 * heads, "num_key_value_heads": heads // 4}
        sizes |= {"num_experts": work.hidden // 16, "num_experts_per_tok": 8, "head_dim": 128}
        sizes |= {"num_hidden_layers": work.layers, "norm_topk_prob": True}
        config = transformers.Qwen3MoeConfig(**sizes, experts_implementation="grouped_mm")
    else:
        sizes |= {"hidden_size": work.hidden, "intermediate_size": work.hidden * 7 // 2}
        sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads // 4}
        config = transformers.LlamaConfig(**sizes | others, num_hidden_layers=work.layers)
    with where:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(work.vocabulary, (work.batch, work.length))
    return model.train(work.training), {"input_ids": tokens, "labels": tokens}
