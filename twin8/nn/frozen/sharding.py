"""A frozen layer's part of its weight under tensor parallelism."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from twin8.common.tensor import BY_ROW, Fp8Tensor, block_of, ceil_div, unchecked
from twin8.distributed.collectives import Ranks, Summed
from twin8.distributed.dtensor import dtensors, from_local, is_distributed
from twin8.distributed.styles import COLWISE, ROWWISE, Style
from twin8.nn.dtensor_linear import redistributed
from twin8.nn.frozen.stored import Quantized
from twin8.ops.int_gemm.weight import GROUP_SIZES, IntWeight, part_of

Tensor = torch.Tensor


class FrozenShard(NamedTuple):
    mesh: Any
    ranks: Ranks  # of the mesh
    dim: int  # of the weight
    shape: tuple[int, int]  # of the whole
    takes_local: bool  # transformers' styles may pass a plain input, and finish the output

    @classmethod
    def of(cls, style: Style | None, shape: Any) -> "FrozenShard":
        if style is None or style.kind not in (COLWISE, ROWWISE) or style.mesh.ndim != 1:
            raise NotImplementedError(
                "a frozen layer can only be sharded by ColwiseParallel or RowwiseParallel, on a "
                "mesh of one axis"
            )
        ranks = Ranks.of(style.mesh)
        return cls(style.mesh, ranks, style.weight_dim, (shape[0], shape[1]), style.hooks == 1)

    def own_shape(self) -> tuple[int, int]:
        own = len(self.ranks.share(self.shape[self.dim]))
        return (self.shape[0], own) if self.dim else (own, self.shape[1])

    def distributed(self, own: Tensor) -> Any:
        return from_local(own, self.mesh, [dtensors().Shard(self.dim)], self.shape)

    def linear(self, multiply: Callable[[Tensor, Any], Tensor], x: Any, bias: Any) -> Any:
        """From a DTensor to a DTensor, where `multiply` takes this rank's input and bias."""
        if not is_distributed(x):
            raise TypeError(
                "this frozen layer holds one rank's part of its weight, so its input must be a "
                "DTensor. Call the module itself, and not its forward."
            )
        api, shape = dtensors(), (*x.shape[:-1], self.shape[0])
        features, whole = api.Shard(x.ndim - 1), api.Replicate()
        if not self.dim:
            own = redistributed(x, [whole]).to_local(grad_placements=[api.Partial()])
            y = multiply(own, None if bias is None else bias.to_local())
            return from_local(y, self.mesh, [features], shape)
        y = multiply(redistributed(x, [features]).to_local(), None)
        y = from_local(Summed.apply(y, self.ranks), self.mesh, [whole], shape)  # type: ignore[no-untyped-call]
        return y if bias is None else y + bias.to(y.dtype)

    def fault(self, unit: int) -> str | None:
        """Why a weight in runs of `unit` elements cannot be cut. It is the same on every rank."""
        size, count = self.shape[self.dim], self.ranks.size
        step, side = ceil_div(size, count), "input" if self.dim else "output"
        if step * (count - 1) >= size:
            return f"its {size} {side} features leave one of {count} ranks with none"
        if count > 1 and step % unit:
            return f"a rank's {step} {side} features are no multiple of a scale's {unit}"
        return None

    def part(self, weight: Quantized) -> Quantized:
        """It has the whole weight's scales, and so its real values."""
        own = self.ranks.share(self.shape[self.dim])
        if isinstance(weight, IntWeight):
            return self._of_integers(weight, own)
        block = block_of(weight.scaling)
        unit = block[self.dim] if block and not (block == BY_ROW and self.dim) else 0
        self._check(unit or 1)
        codes, scale = weight.data.view(torch.uint8), weight.scale
        if unit:
            scale = scale.narrow(self.dim, own.start // unit, ceil_div(len(own), unit))
        codes = codes.narrow(self.dim, own.start, len(own))
        codes, scale = (
            each.clone(memory_format=torch.contiguous_format) for each in (codes, scale)
        )
        part: Fp8Tensor = unchecked(codes.view(weight.dtype), scale, weight.scaling)
        return part

    def _of_integers(self, weight: IntWeight, own: range) -> IntWeight:
        layout, cut = weight._layout, slice(own.start, own.stop)
        if not self.dim:
            self._check(1)
            return part_of(weight, cut, slice(0, layout.k), layout.group)
        if layout.is_reordered:
            raise NotImplementedError(
                "a weight in activation order (g_idx) cannot be row-parallel, since each of its "
                "groups would span the ranks"
            )
        group = layout.group
        if group and self.ranks.size > 1:  # smaller groups repeat the scales
            group = max(math.gcd(group, ceil_div(layout.k, self.ranks.size)), min(GROUP_SIZES))
        self._check(layout.fp4_block or group or 1)
        return part_of(weight, slice(None), cut, group)

    def _check(self, unit: int) -> None:
        if fault := self.fault(unit):
            raise ValueError(
                f"a frozen layer of shape {list(self.shape)} cannot be sharded: {fault}"
            )
