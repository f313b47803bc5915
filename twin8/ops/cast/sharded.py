"""Makes the ranks that each cast a shard of one matrix agree on the maxima that span shards.

Every rank makes the same collective, whatever its shard's size and whether it runs the reference.
"""

import torch
import torch.distributed as dist

from twin8.common.torch_compat import group_named

Tensor = torch.Tensor


def agree_on_peaks(peaks: Tensor, group: str) -> None:
    """In place. Magnitudes compare as integers, where NaN is the largest and is never lost."""
    dist.all_reduce(peaks.view(torch.int32), dist.ReduceOp.MAX, group_named(group))


def agree_on_one_peak(peaks: Tensor, partials: int, group: str) -> None:
    """Of a tensor's partial maxima, which a delayed scale may follow."""
    bits = peaks.view(torch.int32)
    bits[partials - 1] = bits[:partials].amax()
    agree_on_peaks(peaks[partials - 1 :], group)
