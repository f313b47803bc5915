"""Makes transformers' all-to-all of tokens an FP8 one, for converted and frozen experts."""

import functools
import sys
from types import ModuleType
from typing import Any

import torch

from twin8.distributed.dtensor import dtensors, from_local
from twin8.nn.moe.dispatch import ExpertRanks
from twin8.nn.moe.experts import Experts

Tensor = torch.Tensor


def install(_: ModuleType) -> None:
    """Releases without this class, such as 5.17, exchange no tokens."""
    theirs = sys.modules.get("transformers.distributed.expert_parallel")
    if (kind := getattr(theirs, "AllToAllEP", None)) is None:
        return
    call = kind.__call__

    @functools.wraps(call)
    def exchange(self: Any, *arguments: Any, **keywords: Any) -> Any:
        is_ours = isinstance(getattr(self.experts_forward, "__self__", None), Experts)
        return (_in_fp8 if is_ours else call)(self, *arguments, **keywords)

    kind.__call__ = exchange


def _in_fp8(own: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    """The ranks of a tensor-parallel group have the same tokens, so each sends a part of them."""
    experts, mesh = own.experts_forward.__self__, own.tp_mesh
    experts._share()  # it refuses experts that the plan could not split
    count = own.num_local_experts * own.ep_mesh.size()
    # transformers has FSDP2 divide the experts' gradients.
    ranks = ExpertRanks(own.ep_mesh.get_group(), hidden_states.device, count, averages=False)
    arguments = hidden_states, top_k_index, top_k_weights
    if mesh.size() == 1:
        return experts._dispatched(ranks, *arguments)
    api = dtensors()
    shared = (api.DTensor.from_local(each, mesh, [api.Replicate()]) for each in arguments)
    parts = (each.redistribute(mesh, [api.Shard(0)]).to_local() for each in shared)
    output = experts._dispatched(ranks, *parts)
    return from_local(output, mesh, [api.Shard(0)], hidden_states.shape).full_tensor()
