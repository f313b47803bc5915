"""`quantize_weight`. It runs once for a weight, so it is plain PyTorch on every device."""

import torch
import torch.nn.functional as F

from twin8.common.formats import LEAST_AMAX
from twin8.common.tensor import ceil_div, describe
from twin8.ops import checks
from twin8.ops.int_gemm.packing import channel_runs
from twin8.ops.int_gemm.weight import IntWeight, check_format, check_matrices

Tensor = torch.Tensor


@torch.no_grad()
def quantize_weight(
    weight: Tensor, bits: int = 8, *, group_size: int | None = None, zero_point: bool = False
) -> IntWeight:
    """Rounds a weight `[N, K]`, or a stack `[E, N, K]`, to integers. Halves go away from zero.

    Args:
        bits: 8 or 4.
        group_size: 32, 64 or 128 elements of a row share a scale. With None, the whole row does.
        zero_point: fits the codes to each group's range, widened to include 0. Without it,
            `scale = amax / 2**(bits - 1)`.
    """
    checks.check_input("weight", weight)
    check_matrices("weight", weight)
    check_format(bits, group_size)
    if not isinstance(zero_point, int):
        raise TypeError(f"zero_point must be True or False, got {describe(zero_point)}")
    rows, k = weight.flatten(0, -2), weight.shape[-1]
    groups = ceil_div(k, group_size) if group_size else 1
    codes = rows.new_empty(rows.shape, dtype=torch.int8)
    scale = rows.new_ones((len(rows), groups), dtype=torch.float32)
    zero = torch.zeros_like(scale, dtype=torch.int8)
    for run in channel_runs(len(rows), k, rows.device) if k else ():
        size = group_size or k
        real = F.pad(rows[run].float(), (0, -k % size)).unflatten(1, (groups, size))
        rounded, scale[run], zero[run] = _rounded(real, bits, zero_point)
        codes[run] = rounded.flatten(1)[:, :k]
    _check_finite(scale, weight)

    shape = (*weight.shape[:-1], *[groups] * bool(group_size))
    zeros = zero.view(shape) if zero_point else None
    return IntWeight.from_codes(
        codes.view(weight.shape), scale.view(shape), bits, zero=zeros, group_size=group_size
    )


def _rounded(groups: Tensor, bits: int, zero_point: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, scales and zero points, all as floats."""
    least, most = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    extent, steps = (high - low, most - least) if zero_point else (high.maximum(-low), -least)
    # By a tensor: on a GPU, PyTorch would multiply by a number's reciprocal.
    scale = extent.clamp(min=LEAST_AMAX) / extent.new_full((), steps)
    zero = (least + _nearest(-low / scale)).clamp(max=most) if zero_point else torch.zeros_like(low)
    return (_nearest(groups / scale) + zero).clamp(least, most), scale[..., 0], zero[..., 0]


def _nearest(values: Tensor) -> Tensor:
    """Adding a half would round up the float just below one half."""
    whole = values.trunc()
    return whole + (2 * (values - whole)).trunc()


def _check_finite(scale: Tensor, weight: Tensor) -> None:
    if scale.is_meta or scale.isfinite().all():
        return
    row = int((~scale.isfinite()).any(1).nonzero()[0])
    matrix, row = divmod(row, weight.shape[-2])
    place = f"row {row}" + f" of matrix {matrix}" * (weight.ndim == 3)
    raise ValueError(f"weight must be finite, but {place} has a NaN, an Inf or a range past fp32's")
