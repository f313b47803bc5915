"""Finds the layers that serving engines join into one GEMM, and so need in one scheme."""

from collections import defaultdict
from typing import Any

import torch

from twin8.common.torch_compat import children_of

Module = torch.nn.Module

# The sets that vLLM joins, by the names that their layers have in memory.
_SPELLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("c_fc_0", "c_fc_1"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("q_a_proj", "kv_proj"),
    ("kv_proj", "gate_proj"),
    ("wq_a", "wkv"),
    ("wkv", "wgate"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def joined_sets(model: Module) -> list[list[str]]:
    """The full names of the linear layers of each set, frozen or not."""
    names = {module: name for name, module in model.named_modules()}
    sets = []
    for parent in names:
        for spelling in _SPELLINGS:
            by_width = defaultdict(list)  # in cross-attention, q may read another input
            for own_name in spelling:
                layer: Any = children_of(parent).get(own_name)
                layer = getattr(layer, "base_layer", layer)  # under an adapter
                if isinstance(layer, torch.nn.Linear):
                    by_width[layer.in_features].append(names[layer])
            sets += [members for members in by_width.values() if len(members) > 1]
    return sets
