"""The residual stream of a fused module under tensor parallelism, as its stages need it."""

from typing import Any, NamedTuple

import torch

from twin8.common.tensor import ceil_div
from twin8.common.torch_compat import group_named, waited
from twin8.distributed.dtensor import dtensors, from_local, is_distributed, to_local
from twin8.distributed.ranks import check_on_every_rank
from twin8.nn.dtensor_linear import padded, trimmed
from twin8.nn.parallel import Sharding

Tensor = torch.Tensor


class Stream(NamedTuple):
    """With sequence parallelism, every rank's share is padded to the length of the first."""

    sharding: Sharding
    given: Any  # a DTensor, or this rank's plain tensor
    length: int  # of the whole sequence, with sequence parallelism

    @classmethod
    def of(cls, sharding: Sharding, x: Any, length: int | None) -> "Stream | None":
        """None if x is not placed as the styles say. `length` comes from another argument."""
        (ranks, _, dim, _), api = sharding, dtensors()
        if getattr(x, "ndim", -1) < (0 if dim is None else dim + 2):
            return None
        if is_distributed(x):
            expected = api.Replicate() if dim is None else api.Shard(dim)
            return cls(sharding, x, x.shape[dim or 0]) if x.placements == (expected,) else None
        if dim is None or length is None:
            return cls(sharding, x, x.shape[dim or 0] * ranks.size)

        def check() -> str:
            if x.shape[dim] != len(ranks.share(length)):
                raise ValueError(
                    f"with sequence parallelism, rank {ranks.own} of {ranks.size} should have "
                    f"{len(ranks.share(length))} of the {length} tokens that the positions cover, "
                    f"but has {x.shape[dim]}. Give the model the whole sequence's position_ids."
                )
            return ""

        if length % ranks.size:  # then only some ranks may see the fault
            check_on_every_rank(check, group_named(ranks.group))
        check()
        return cls(sharding, x, length)

    def entered(self) -> Tensor:
        x = waited(to_local(self.given))
        return x if (dim := self.sharding.token_dim) is None else padded(x, dim, self._share())

    def left(self, y: Tensor, mesh: Any) -> Any:
        """As a DTensor, if given its mesh."""
        (ranks, _, dim, _), api, shape = self.sharding, dtensors(), [*y.shape]
        if dim is not None:
            y, shape[dim] = trimmed(y, dim, len(ranks.share(self.length))), self.length
        placement = api.Replicate() if dim is None else api.Shard(dim)
        return y if mesh is None else from_local(y, mesh, [placement], shape)

    def padded_whole(self, x: Tensor) -> Tensor:
        """Of a tensor that has the whole sequence along the same axis."""
        dim, count = self.sharding.token_dim, self.sharding.ranks.size
        return x if dim is None else padded(x, dim, self._share() * count)

    def _share(self) -> int:
        return ceil_div(self.length, self.sharding.ranks.size)
