"""Values that the ranks of a group must agree on."""

import hashlib
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from twin8.common.tensor import describe

Value = TypeVar("Value")


def check_group(group: object) -> None:
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            f"group must be a process group that this rank is in, got {describe(group)}"
        )


def device_for(group: "dist.ProcessGroup") -> str:
    """Where a small value of the host's must be for a collective."""
    return "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"


def check_on_every_rank(check: Callable[[], str], group: "dist.ProcessGroup") -> None:
    """Raises on all ranks if `check` raises on any, or describes their arguments differently."""
    fault = None
    try:
        told = check()
    except Exception as error:  # any that escaped would leave the other ranks waiting
        fault, told = error, f"an error: {error}"
    # The group decides the device, since a wrong argument may be on any.
    device = device_for(group)
    own = torch.tensor([*hashlib.sha256(told.encode()).digest()[:8]], dtype=torch.uint8).to(device)
    digests = own.new_empty((group.size(), len(own)))
    dist.all_gather(list(digests), own, group)
    every = [told] * group.size()
    if not (digests == own).all():
        dist.all_gather_object(every, told, group)
    if fault:
        raise fault
    if other := next((rank for rank, each in enumerate(every) if each != every[0]), 0):
        raise ValueError(
            f"every rank of the group must give like arguments, but rank 0 has {every[0]}; "
            f"and rank {other} has {every[other]}"
        )


def reduce_amaxes(amaxes: torch.Tensor, group: "dist.ProcessGroup") -> None:
    """All-reduces them in place, by their maximum."""
    # A collective's maximum may drop NaN, but never Inf, and the two mean the same here.
    amaxes.nan_to_num_(nan=torch.inf, posinf=torch.inf)
    dist.all_reduce(amaxes, dist.ReduceOp.MAX, group)


def from_every_rank(own: Value) -> list[Value]:
    """All-gathers an object over the default group, if there is one."""
    if not (dist.is_available() and dist.is_initialized()):
        return [own]
    values = [own] * dist.get_world_size()
    dist.all_gather_object(values, own)
    return values
