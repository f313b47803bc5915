"""How a sequence is shared among ranks: each has an early chunk and a late one."""

import torch
import torch.distributed as dist

from twin8.common.tensor import describe
from twin8.common.torch_compat import never_compiled
from twin8.distributed.ranks import check_group, check_on_every_rank

Tensor = torch.Tensor


def chunks_of(rank: int, ranks: int) -> tuple[int, int]:
    """A rank's two of the `2 * ranks` chunks. This zigzag balances the work of a causal mask."""
    return rank, 2 * ranks - 1 - rank


def shard_sequence(x: Tensor, group: "dist.ProcessGroup", dim: int = 2) -> Tensor:
    """This rank's share of a whole sequence, for `twin8.attention`. It does not communicate."""
    check_group(group)
    _check(x, dim, 2 * group.size(), f"twice the group's {group.size()} ranks; pad it")
    chunks = x.tensor_split(2 * group.size(), dim)
    return torch.cat([chunks[i] for i in chunks_of(group.rank(), group.size())], dim)


@never_compiled
def unshard_sequence(x: Tensor, group: "dist.ProcessGroup", dim: int = 2) -> Tensor:
    """The whole sequence in its order, on every rank. A gradient flows to this rank's share."""
    check_group(group)
    check_on_every_rank(lambda: _check(x, dim, 2, "two chunks, as shard_sequence gives"), group)
    own = x.detach().contiguous()
    shares = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather([_bytes(each) for each in shares], _bytes(own), group)
    shares[group.rank()] = x
    early, late = zip(*(share.tensor_split(2, dim) for share in shares), strict=True)
    return torch.cat([*early, *reversed(late)], dim)


def _check(x: Tensor, dim: int, chunks: int, reason: str) -> str:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {describe(x)}")
    if type(dim) is not int or not -x.ndim <= dim < x.ndim:
        raise ValueError(
            f"dim must be a dimension of x, whose shape is {list(x.shape)}; got {dim!r}"
        )
    if x.shape[dim] % chunks:
        raise ValueError(
            f"the sequence's length of {x.shape[dim]} must be a multiple of {chunks}, for {reason}"
        )
    return f"{x.dtype} {list(x.shape)} on {x.device.type}, along dimension {dim % x.ndim}"


def _bytes(x: Tensor) -> Tensor:
    """gloo takes only some dtypes."""
    return x.view(-1).view(torch.uint8)
