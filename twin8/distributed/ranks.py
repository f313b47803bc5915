"""Values that the ranks of a group must agree on."""

from typing import TypeVar

import torch
import torch.distributed as dist

Value = TypeVar("Value")


def reduce_amaxes(amaxes: torch.Tensor, group: "dist.ProcessGroup") -> None:
    """Raises each, in place, to the largest on any rank."""
    # A collective's maximum may drop NaN, but never Inf, and the two mean the same here.
    amaxes.nan_to_num_(nan=torch.inf, posinf=torch.inf)
    dist.all_reduce(amaxes, dist.ReduceOp.MAX, group)


def from_every_rank(own: Value) -> list[Value]:
    """Over the default group, if there is one."""
    if not (dist.is_available() and dist.is_initialized()):
        return [own]
    values = [own] * dist.get_world_size()
    dist.all_gather_object(values, own)
    return values
