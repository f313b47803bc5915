"""The casts and GEMMs of a projection under tensor parallelism, with its collectives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from twin8.common.tensor import Block
from twin8.distributed.collectives import Ranks
from twin8.distributed.dtensor import dtensors
from twin8.nn.casts import MEASURED, PLAIN, Cast, Casts, Prologue, Quantized, State
from twin8.ops.cast.dequantize import dequantize
from twin8.runtime.buffers import dense_strides

Tensor = torch.Tensor


class Sharding(NamedTuple):
    """Of a weight [N, K]. Column parallelism shards N, and row parallelism K."""

    ranks: Ranks
    dim: int  # of the weight
    # With sequence parallelism, the axis of tokens along which ranks share out the activations
    # that have all their features: a column-parallel input, or a row-parallel output.
    token_dim: int | None = None
    sums_dgrad: bool = True  # otherwise that is left to DTensor, as a partial sum

    def agreeing(self, casts: Casts) -> Casts:
        """The same casts, with each scale that spans ranks taken over all of them."""
        return casts._replace(group=self.ranks.group, sharded="in" if self.dim else "out")

    def summed(self, partial: Any) -> Any:
        if self.token_dim is None:
            return self.ranks.all_reduce(partial)
        return self.ranks.reduce_scatter(partial, self.token_dim)

    def own_bias(self, bias: Any) -> Any:
        """One rank adds a row-parallel bias, though each finds its gradient."""
        return None if self.dim and self.ranks.own else bias

    def local_weight(self, weight: Any) -> Any:
        if (placements := getattr(weight, "placements", None)) != (dtensors().Shard(self.dim),):
            raise TypeError(
                f"a {'row' if self.dim else 'column'}-parallel layer needs a weight with the "
                f"placement Shard({self.dim}), but has {placements or 'a whole one'}"
            )
        return weight.to_local()


class ParallelCasts(NamedTuple):
    """Has the methods of `Casts`."""

    local: Casts
    sharding: Sharding

    @classmethod
    def of(cls, casts: Casts, sharding: Sharding | None) -> Any:
        return casts if sharding is None else cls(sharding.agreeing(casts), sharding)

    @property
    def block(self) -> Block:
        return self.local.block

    @property
    def dtype(self) -> torch.dtype:
        return self.local.dtype

    def input(self, x: Tensor, state: State, transposed: bool, prologue: Prologue = PLAIN) -> Cast:
        if self.sharding.dim or self.sharding.token_dim is None:
            return self.local.input(x, state, transposed, prologue)
        own = self.local._replace(sharded="tokens").input(x, state, False, prologue)
        cast = own._replace(q=self._gathered(own.q))
        if not transposed:
            return cast
        return cast._replace(flipped=self.local.input(self._real(cast.q), MEASURED, True).flipped)

    def grad(self, grad: Tensor, state: State, transposed: bool, prologue: Prologue) -> Cast:
        if not self.sharding.dim or self.sharding.token_dim is None:
            return self.local.grad(grad, state, transposed, prologue)
        own = self.local._replace(sharded="tokens").grad(grad, state, False, PLAIN)
        q = self._gathered(own.q)
        if not transposed and prologue.kind == "plain":
            return own._replace(q=q)
        return self.local.grad(self._real(q), MEASURED, True, prologue)._replace(q=q)

    def weight(self, parts: Sequence[Tensor], transposed: bool = False) -> Any:
        return self.local.weight(parts, transposed)

    def fprop(self, x: Quantized, w: Quantized, bias: Tensor | None) -> Any:
        y = self.local.fprop(x, w, self.sharding.own_bias(bias))
        return self.sharding.summed(y) if self.sharding.dim else y

    def dgrad(self, *operands: Any) -> Any:
        grad = self.local.dgrad(*operands)
        is_summed = self.sharding.sums_dgrad and not self.sharding.dim
        return self.sharding.summed(grad) if is_summed else grad

    def wgrad(self, left: Quantized, right: Quantized) -> Tensor:
        return self.local.wgrad(left, right)

    def _gathered(self, q: Quantized) -> Quantized:
        """Only this copy travels. The transposed one, for wgrad, is cast from it."""
        ranks, dim = self.sharding.ranks, self.sharding.token_dim
        assert dim is not None
        codes = ranks.all_gather(q.data, dim)
        if not self.block:  # the ranks have agreed on it
            return Quantized(codes, q.scale)
        if q.scale.ndim == codes.ndim:
            return Quantized(codes, ranks.all_gather(q.scale, dim))
        # Block scales have one axis for all the tokens.
        by_token = _viewed(q.scale, (*q.data.shape[:-1], q.scale.shape[1]))
        rows = q.scale.shape[0] * ranks.size
        return Quantized(codes, _viewed(ranks.all_gather(by_token, dim), (rows, q.scale.shape[1])))

    def _real(self, q: Quantized) -> Any:
        return dequantize(q.data.view(torch.uint8), q.data.dtype, q.scale, self.block, self.dtype)


def _viewed(dense: Any, shape: tuple[int, ...]) -> Any:
    return dense.as_strided(shape, dense_strides(shape))
