"""Casts one rank's shard of a weight to the codes that a cast of the whole weight would give."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from twin8.backends.devices import stores_fnuz
from twin8.common.formats import LEAST_AMAX, resolve_format
from twin8.common.tensor import Block, ceil_div, scale_shape, scaling_of
from twin8.distributed.ranks import reduce_amaxes
from twin8.ops.cast.api import quantize

Tensor = torch.Tensor


def cast_shard(
    shard: Tensor, whole: tuple[int, ...], block: Block, group: "dist.ProcessGroup"
) -> tuple[Tensor, Tensor]:
    """The shard's e4m3 codes, and the scales of the whole matrix, at the cost of one all-reduce.

    The ranks of the group hold the matrix in order, in chunks of its rows or of its columns.
    """
    if not block:
        return _with_one_scale(shard, group)
    dim, sides = int(shard.shape[1] != whole[1]), (block[0], block[1] or whole[1])
    chunk, start = ceil_div(whole[dim], group.size()), [0, 0]
    start[dim] = chunk * group.rank()
    scale = shard.new_zeros(scale_shape(whole, block), dtype=torch.float32)
    if not shard.numel():
        reduce_amaxes(scale, group)
        return shard.to(resolve_format("e4m3", stores_fnuz(shard.device)).dtype), scale

    (row, above), (col, left) = map(divmod, start, sides)
    aligned = F.pad(shard, (left, 0, above, 0)) if left or above else shard
    q = quantize(aligned, scaling=scaling_of(block))
    scale[row : row + q.scale.shape[0], col : col + q.scale.shape[1]] = q.scale
    reduce_amaxes(scale, group)  # a scale grows with its amax
    if chunk % sides[dim] == 0 or group.size() == 1:
        return q.data, scale
    # Some blocks lie on several ranks, and no cast takes given scales for blocks.
    rows, cols = (
        torch.arange(first, first + size, device=shard.device) // side
        for first, size, side in zip(start, shard.shape, sides, strict=True)
    )
    scaled = scale.reciprocal()[rows][:, cols].mul_(shard)
    return quantize(scaled, q.dtype, scale=scale.new_ones(())).data, scale


def _with_one_scale(shard: Tensor, group: "dist.ProcessGroup") -> tuple[Tensor, Tensor]:
    amax = shard.new_zeros(1, dtype=torch.float32)
    if shard.numel():
        amax.copy_(torch.linalg.vector_norm(shard, torch.inf))
    reduce_amaxes(amax, group)
    largest = amax.new_full((), resolve_format("e4m3", False).max)
    q = quantize(shard, scale=amax.clamp(min=LEAST_AMAX) / largest)
    return q.data, q.scale
