"""The collectives of tensor parallelism. Each takes tensors, or is a step of a plan."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from twin8.common.tensor import ceil_div
from twin8.common.torch_compat import group_named
from twin8.runtime.plan import call

Tensor = torch.Tensor


class Ranks(NamedTuple):
    """A process group as plain data, which can be a plan's option."""

    group: str
    size: int
    own: int

    @classmethod
    def of(cls, mesh: Any, dim: int = 0) -> "Ranks":
        group = mesh.get_group(dim)
        return cls(group.group_name, group.size(), group.rank())

    def share(self, length: int) -> range:
        """This rank's part of an axis, as DTensor's `Shard` cuts it."""
        most = ceil_div(length, self.size)
        return range(length)[self.own * most : (self.own + 1) * most]

    def all_reduce(self, x: Any) -> Any:
        """Sums in place."""
        call(_all_reduce, x, self.group)
        return x

    def all_gather(self, x: Any, dim: int) -> Any:
        whole = x.new_empty((*x.shape[:dim], x.shape[dim] * self.size, *x.shape[dim + 1 :]))
        call(_all_gather, whole, x, dim, self.group)
        return whole

    def reduce_scatter(self, x: Any, dim: int) -> Any:
        part = x.new_empty((*x.shape[:dim], x.shape[dim] // self.size, *x.shape[dim + 1 :]))
        call(_reduce_scatter, part, x, dim, self.group)
        return part


class Summed(torch.autograd.Function):
    """The sum over ranks, whose gradient every rank has whole."""

    @staticmethod
    def forward(ctx: Any, partial: Tensor, ranks: Ranks) -> Any:
        return ranks.all_reduce(partial.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


class SummedGradient(torch.autograd.Function):
    """For a parameter that each rank has whole, and applies to its own shard of an activation."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return parameter.view_as(parameter)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.ranks.all_reduce(grad.clone(memory_format=torch.contiguous_format)), None


def _all_reduce(x: Tensor, group: str) -> None:
    dist.all_reduce(x, group=group_named(group))


def _by_rank(whole: Tensor, dim: int, group: Any) -> Any:
    """A view with the ranks' parts along its first axis, as a collective has them."""
    return whole.unflatten(dim, (group.size(), whole.shape[dim] // group.size())).movedim(dim, 0)


def _all_gather(whole: Tensor, part: Tensor, dim: int, name: str) -> None:
    group = group_named(name)
    if whole.itemsize == 1:  # gloo takes no FP8 dtype
        whole, part = whole.view(torch.uint8), part.view(torch.uint8)
    places = _by_rank(whole, dim, group)
    received = places if places.is_contiguous() else places.new_empty(places.shape)
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in 2.13
    gather(received.view(-1), part.contiguous().view(-1), group)
    if received is not places:
        _in_words(places).copy_(_in_words(received))


def _reduce_scatter(part: Tensor, whole: Tensor, dim: int, name: str) -> None:
    group = group_named(name)
    sent = _in_words(_by_rank(whole, dim, group)).contiguous().view(whole.dtype)
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    scatter(part.view(-1), sent.view(-1), group=group)


def _in_words(x: Tensor) -> Tensor:
    """PyTorch copies a strided tensor an element at a time, so wide ones are faster."""
    return x.view(torch.int64) if x.numel() and x.shape[-1] * x.itemsize % 8 == 0 else x
