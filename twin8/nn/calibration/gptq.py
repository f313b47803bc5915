"""GPTQ (Frantar et al., 2022) in order of activation, with static groups and a clipping search.

It is written in the LDLQ form (Chee et al., 2023), which gives the same codes from one Cholesky
factorization and no inverse. Every tensor has a leading axis, so that experts share a column loop.
"""

from typing import NamedTuple

import torch

from twin8.common.formats import LEAST_AMAX
from twin8.nn.frozen.making import Grid
from twin8.ops.int_gemm.packing import channel_runs
from twin8.ops.int_gemm.quantize import quantize_weight
from twin8.ops.int_gemm.weight import IntWeight

Tensor = torch.Tensor

_DAMPING = 0.01  # of the Hessian's mean diagonal
_SHRINK = 0.25  # with this many tokens for each input, the correlations are halved
_COLUMNS = 128  # whose errors reach the other columns in one GEMM
_CLIPS, _CLIP_STEP = 9, 0.6  # the step is in units of one code's share of the range


class Rounded(NamedTuple):
    codes: Tensor  # [matrices, N, K]
    scale: Tensor  # [matrices, N, groups]
    zero: Tensor  # likewise

    def weight(self, grid: Grid, matrix: int, rows: slice = slice(None)) -> IntWeight:
        codes, scale, zero = (each[matrix, rows] for each in self)
        zeros = zero if grid.zero_point else None
        return IntWeight.from_codes(codes, scale, grid.bits, zero=zeros, group_size=grid.group_size)


def gptq(real: Tensor, hessian: Tensor, tokens: Tensor, grid: Grid) -> Rounded:
    """Rounds `[matrices, N, K]` so as to keep its outputs. It overwrites the Hessians.

    A row is rounded to nearest where that does as well, and so is a matrix with a zero Hessian.
    """
    is_seen = _regularize(hessian, tokens)
    # The column loop runs backwards, and so meets the most active input first.
    order = hessian.diagonal(dim1=1, dim2=2).argsort(dim=1, stable=True)
    factor, failures = torch.linalg.cholesky_ex(_rows(_rows(hessian, order).mT, order))
    back = order.argsort(dim=1)
    # What a column's squared error costs, once the later columns have made up for it.
    costs = factor.diagonal(dim1=1, dim2=2).square().gather(1, back)
    scale, zero = _clipped_grids(real, costs, grid)
    groups = order // (grid.group_size or real.shape[2])
    steps = _column_loop(_rows(real.mT, order).float(), factor, scale.mT, zero.mT, groups, grid)
    del factor
    codes = (_rows(steps, back).mT.unflatten(2, (scale.shape[2], -1)) + zero[..., None]).flatten(2)
    found = Rounded(codes.to(torch.int8), scale, zero.to(torch.int8))
    del steps, codes

    nearest = _nearest(real, grid)
    is_better = _losses(real, found, hessian) < _losses(real, nearest, hessian)
    is_better &= (is_seen & (failures == 0))[:, None, None]
    return Rounded(*(a.where(is_better, b) for a, b in zip(found, nearest, strict=True)))


def _regularize(hessian: Tensor, tokens: Tensor) -> Tensor:
    """Makes each positive definite, and tells which were not zero.

    The fewer tokens there are for each input, the less the correlations among them are trusted.
    """
    diagonal, width = hessian.diagonal(dim1=1, dim2=2), hessian.shape[1]
    mean, tokens = (diagonal / width).sum(1, keepdim=True), tokens[:, None]
    hessian /= mean.where(mean > 0, 1)[..., None]
    damped = diagonal + _DAMPING + 4 / tokens.clamp(min=1)  # a few tokens miss some inputs
    doubt = (_SHRINK * width / (_SHRINK * width + tokens)).clamp(min=_DAMPING)
    hessian *= 1 - doubt[..., None]
    diagonal.copy_(damped)
    return mean[:, 0] > 0


def _rows(matrices: Tensor, order: Tensor) -> Tensor:
    return matrices[torch.arange(len(order), device=order.device)[:, None], order]


def _limits(grid: Grid) -> tuple[int, int]:
    return -(2 ** (grid.bits - 1)), 2 ** (grid.bits - 1) - 1


def _clipped_grids(real: Tensor, costs: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """The scale and zero point of each group, from the range that costs it least."""
    count, rows, width = real.shape
    size = grid.group_size or width
    costs = costs.view(count, 1, -1, size)
    runs = channel_runs(rows, count * width, real.device)
    found = [_search(real[:, run].float().unflatten(2, (-1, size)), costs, grid) for run in runs]
    scale, zero = (torch.cat(each, 1)[..., 0] for each in zip(*found, strict=True))
    return scale, zero


def _search(groups: Tensor, costs: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    least, most = _limits(grid)

    def fitted(ends: Tensor) -> tuple[Tensor, Tensor]:
        low, high = ends
        if not grid.zero_point:
            return (high / most).maximum(low / least).clamp(min=LEAST_AMAX), torch.zeros_like(low)
        scale = (high - low).clamp(min=LEAST_AMAX) / (most - least)
        return scale, (least - low / scale).round().clamp(max=most)

    def cost(ends: Tensor) -> Tensor:
        scale, zero = fitted(ends)
        errors = (groups / scale).round_().clamp_(least - zero, most - zero).mul_(scale)
        return errors.sub_(groups).square_().mul_(costs).sum(-1, keepdim=True)

    best = torch.stack([groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)])
    lowest = cost(best)
    for side in (0, 1) if grid.zero_point else (slice(None),):
        start = best
        for clip in range(1, _CLIPS + 1):
            ends = start.clone()
            ends[side] *= 1 - clip * _CLIP_STEP / (most - least)
            own = cost(ends)
            best, lowest = ends.where(own < lowest, best), own.minimum(lowest)
    return fitted(best)


def _column_loop(
    columns: Tensor, factor: Tensor, scale: Tensor, zero: Tensor, groups: Tensor, grid: Grid
) -> Tensor:
    """`code - zero` for `[matrices, K, N]`. It overwrites the columns with their errors."""
    least, most = _limits(grid)
    feedback = factor.div_(factor.diagonal(dim1=1, dim2=2)[:, None].clone()).mT
    steps = torch.empty_like(columns)
    for start in reversed(range(0, columns.shape[1], _COLUMNS)):
        block, done = slice(start, start + _COLUMNS), slice(start + _COLUMNS, None)
        errors, within = columns[:, block], feedback[:, block, block]
        targets = errors.baddbmm(feedback[:, block, done], columns[:, done])
        scales, zeros = _rows(scale, groups[:, block]), _rows(zero, groups[:, block])
        parts = targets, errors, steps[:, block], scales, least - zeros, most - zeros
        by_column = list(zip(*(each.split(1, dim=1) for each in parts), strict=True))
        for j in reversed(range(len(by_column))):
            target, error, step, own_scale, low, high = by_column[j]
            target.baddbmm_(within[:, j : j + 1, j + 1 :], errors[:, j + 1 :])
            torch.clamp(target.div_(own_scale).round_(), low, high, out=step)
            error.addcmul_(step, own_scale, value=-1)
    return steps


def _nearest(real: Tensor, grid: Grid) -> Rounded:
    weight = quantize_weight(
        real, grid.bits, group_size=grid.group_size, zero_point=grid.zero_point
    )
    scale, zero = weight.scale.reshape(*real.shape[:2], -1), weight.zero
    zero = torch.zeros_like(scale, dtype=torch.int8) if zero is None else zero.view_as(scale)
    return Rounded(weight.codes(), scale, zero)


def _losses(real: Tensor, rounded: Rounded, hessian: Tensor) -> Tensor:
    """The squared error of each row's outputs, `[matrices, N, 1]`."""
    codes, scale, zero = rounded
    errors = codes.float().unflatten(2, (scale.shape[2], -1))
    errors = errors.sub_(zero[..., None]).mul_(scale[..., None]).flatten(2).sub_(real)
    return torch.bmm(errors, hessian).mul_(errors).sum(2, keepdim=True)
