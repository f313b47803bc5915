"""Experts that are split among ranks, by `ExpertParallel` or by one of transformers' plans."""

import inspect
from types import FunctionType
from typing import Any

import torch

from twin8.common.tensor import ceil_div
from twin8.common.torch_compat import local_part, pre_hooks_of
from twin8.distributed.dtensor import dtensors, from_local, is_distributed

Tensor = torch.Tensor
Module = torch.nn.Module

SHARE = "_share_of_experts"  # the parameter by which frozen experts tell how they are split


def check_by_expert(name: str, weight: Any) -> None:
    """Of a DTensor. Every rank comes to the same verdict."""
    if len(weight.placements) != 1 or not is_by_expert(weight):
        raise ValueError(
            f"twin8 takes experts that are split by Shard(0) on a 1-D mesh, but their {name} has "
            f"the placements {weight.placements}; use twin8.distributed.ExpertParallel, or leave "
            "them out with skip"
        )
    check_count(len(weight), weight.device_mesh.size())


def is_by_expert(weight: Any) -> bool:
    return type(weight.placements[0]).__name__ == "Shard" and weight.placements[0].dim == 0


def check_count(experts: int, ranks: int) -> None:
    if ceil_div(experts, ranks) * (ranks - 1) >= experts:
        raise ValueError(
            f"{experts} experts, in runs of {ceil_div(experts, ranks)}, leave the last of {ranks} "
            "ranks with none; use fewer ranks for expert parallelism"
        )


def share_of(weight: Any) -> Any:
    """An empty DTensor that tells whether a stack of weights is cut between experts or within."""
    empty = local_part(weight).new_empty((len(weight), 0))
    placement = dtensors().Shard(0 if is_by_expert(weight) else 1)
    return dtensors().distribute_tensor(empty, weight.device_mesh, [placement], src_data_rank=None)


def cut_like(share: Any, own: Tensor) -> Any:
    """The DTensor of which this rank holds `own`."""
    shape = len(share), *own.shape[1:]
    return from_local(own.contiguous(), share.device_mesh, share.placements, shape)


def own_part(share: Any, stack: Any) -> Tensor:
    """This rank's experts, of a DTensor or of a tensor that has them all."""
    mesh = share.device_mesh
    if len(stack) != len(share):
        raise ValueError(f"a stack of {len(share)} experts has the shape {list(stack.shape)}")
    if is_distributed(stack):
        return stack.redistribute(mesh, share.placements).to_local()  # type: ignore[no-any-return]
    return stack.chunk(mesh.size())[mesh.get_local_rank()]  # type: ignore[no-any-return]


def check_replaced(experts: Module, _: object) -> None:
    """`ExpertParallel`'s hook. Like any, it also keeps `generate` from capturing a graph."""
    if "_recipe" not in vars(experts):
        raise TypeError(
            "ExpertParallel runs only converted or frozen experts, and this "
            f"{type(experts).__name__} is neither; call twin8.convert or twin8.freeze, and see "
            "that the report does not skip it"
        )


def has_planned_forward(experts: Module) -> bool:
    """Whether a style of transformers has wrapped it."""
    forward = experts.__dict__.get("forward")
    if type(forward) is not FunctionType:
        return False
    return str(forward.__globals__.get("__name__")).startswith("transformers.distributed.")


def is_split(experts: Module) -> bool:
    """Whether each rank computes with its own part of the weights, which under FSDP2 none does."""
    meshes = [getattr(each, "device_mesh", None) for each in experts.parameters(recurse=False)]
    has_style = has_planned_forward(experts) or check_replaced in pre_hooks_of(experts).values()
    return has_style and any(meshes) and all(mesh is None or mesh.ndim == 1 for mesh in meshes)


def exchanges_of(experts: Module) -> list[Any]:
    """The objects through which transformers 5.27 moves its tokens. Each keeps its `forward`."""
    if not has_planned_forward(experts):
        return []
    outer = inspect.getclosurevars(experts.forward).nonlocals.get("implementation")
    inner = getattr(outer, "__dict__", {}).values()
    return [each for each in (outer, *inner) if hasattr(each, "experts_forward")]
