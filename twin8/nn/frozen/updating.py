"""Gives a quantized weight new values, in the scheme that it has.

A fine-tune moves a weight by a small part of a quantization step, so rounding to nearest would give
the old codes back. Stochastic rounding on the old grid keeps the update on average, and leaves most
codes alone. Scales change only where the new values no longer fit.
"""

from typing import NamedTuple

import torch

from twin8.common.formats import LEAST_SCALE
from twin8.common.tensor import Fp8Tensor, block_of
from twin8.nn.frozen import stored
from twin8.nn.frozen.stored import OCP, Quantized
from twin8.ops.int_gemm import fp4
from twin8.ops.int_gemm.packing import channel_runs
from twin8.ops.int_gemm.weight import IntWeight, from_fp4

Tensor = torch.Tensor

_ROUNDOFF = 1e-4  # of a step: fp32 may put a value that did not move this far from its code


class _Grid(NamedTuple):
    """The values `(level - zero) * scale` that each element of a matrix can take."""

    levels: Tensor  # ascending
    scale: Tensor  # [row blocks, column groups]
    zero: Tensor | None
    rows: Tensor  # each row's block
    columns: Tensor  # each column's group


@torch.inference_mode(False)
@torch.no_grad()
def updated(weight: Quantized, real: Tensor) -> Quantized:
    """`real` is finite, in fp32. The result depends on no random state."""
    if isinstance(weight, Fp8Tensor):
        return _fp8(weight.recode(OCP), real)
    return _fp4(weight, real) if weight._layout.fp4_block else _integers(weight, real)


def _fp8(weight: Fp8Tensor, real: Tensor) -> Fp8Tensor:
    (n, k), block = real.shape, block_of(weight.scaling)
    height, width = stored.BLOCK if block == stored.BLOCK else (1, k) if block else (n, k)
    magnitudes = torch.arange(0x7F, dtype=torch.uint8, device=real.device).view(OCP).float()
    scale = weight.scale.view(-1, -(-k // width))
    grid = _widened(_Grid(_signed(magnitudes), scale, None, *_groups(real, height, width)), real)
    codes = _rounded(grid, real, weight).to(OCP)
    return Fp8Tensor(codes, grid.scale.view(weight.scale.shape), weight.scaling)


def _integers(weight: IntWeight, real: Tensor) -> IntWeight:
    bits, group, g_idx, zero = weight.bits, weight.group_size, weight.g_idx, weight.zero
    levels = torch.arange(-(2 ** (bits - 1)), 2 ** (bits - 1), device=real.device).float()
    rows, columns = _groups(real, 1, group or real.shape[1])
    scale = weight.scale.reshape(len(real), -1)
    zero = None if zero is None else zero.float().view_as(scale)
    grid = _Grid(levels, scale, zero, rows, columns if g_idx is None else g_idx.long())
    grid = _widened(grid, real)
    codes, zero = _rounded(grid, real, weight).char(), grid.zero
    zero = None if zero is None else zero.char()
    return IntWeight.from_codes(codes, grid.scale, bits, zero=zero, group_size=group, g_idx=g_idx)


def _fp4(weight: IntWeight, real: Tensor) -> IntWeight:
    """Its scales are rounded up, to powers of two or to e4m3."""
    block, old = weight._layout.fp4_block, 2 * weight.scale
    magnitudes = fp4.values_of(torch.arange(8, device=real.device))
    grid = _widened(_Grid(_signed(magnitudes), old, None, *_groups(real, 1, block)), real)
    if block == fp4.MX_BLOCK:
        fraction, exponent = grid.scale.clamp(min=LEAST_SCALE).frexp()
        scales, outer = (exponent - (fraction == 0.5).int() + 127).byte(), None
        scale = (scales.int() << 23).view(torch.float32)
    else:
        outer = stored.state_of(weight, None)["weight_scale_2"].flatten()
        largest = torch.finfo(OCP).max
        excess = (grid.scale / outer[:, None]).max() / largest * (1 - _ROUNDOFF)
        outer = outer * 2 ** excess.log2().ceil().clamp(min=0)  # old blocks keep their values
        wanted = grid.scale / outer[:, None] * (1 - _ROUNDOFF)
        scales = wanted.to(OCP)
        scales = (scales.view(torch.uint8) + (scales.float() < wanted)).view(OCP)
        scale = scales.float() * outer[:, None]
    values = _rounded(grid._replace(scale=scale), real, weight)
    nibbles = torch.bucketize(values.abs(), magnitudes, out_int32=True).byte() + 8 * (values < 0)
    return from_fp4(nibbles.byte(), scales, outer)


def _signed(magnitudes: Tensor) -> Tensor:
    return torch.cat((-magnitudes[1:].flip(0), magnitudes))


def _groups(real: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    rows, columns = (torch.arange(size, device=real.device) for size in real.shape)
    return rows // height, columns // width


def _widened(grid: _Grid, real: Tensor) -> _Grid:
    """Fits a new scale to each group that has a value more than half a step past its range."""
    levels, scale, zero = grid.levels, grid.scale, 0 if grid.zero is None else grid.zero
    low, high = (_extreme(grid, real, which) for which in ("amin", "amax"))
    margin = (levels[-1] - levels[-2]) / 2
    ends = (levels[0] - margin - zero) * scale, (levels[-1] + margin - zero) * scale
    # A file's scale may be negative, and its range need not include 0.
    fits = (low >= torch.minimum(*ends)) & (high <= torch.maximum(*ends))
    if grid.zero is None:
        wider = torch.maximum(low / levels[0], high / levels[-1]).clamp(min=LEAST_SCALE)
        return grid._replace(scale=scale.where(fits, wider))
    wider = ((high - low) / (levels[-1] - levels[0])).clamp(min=LEAST_SCALE)
    moved = (levels[0] - (low / wider).round()).clamp(max=levels[-1])
    return grid._replace(scale=scale.where(fits, wider), zero=grid.zero.where(fits, moved))


def _extreme(grid: _Grid, real: Tensor, which: str) -> Tensor:
    """Of each group's values and 0."""
    by_row = real.new_zeros(len(real), grid.scale.shape[1])
    by_row.scatter_reduce_(1, grid.columns.expand_as(real), real, which)
    blocks = grid.rows[:, None].expand_as(by_row)
    return torch.zeros_like(grid.scale).scatter_reduce_(0, blocks, by_row, which)


def _rounded(grid: _Grid, real: Tensor, weight: Quantized) -> Tensor:
    """Each element's level. One that moved a step or more takes the nearest: half the noise."""
    levels, result = grid.levels, weight.dequantize()  # the levels replace the old values
    # From the weight, so that no two layers, and no two updates of one, have the same noise.
    seed = int(result.view(torch.int32).sum(1, dtype=torch.int32).sum()) % 2**32
    generator = torch.Generator(real.device).manual_seed(seed)
    for run in channel_runs(len(real), real.shape[1], real.device):
        scale = grid.scale[grid.rows[run]][:, grid.columns]
        zero = 0 if grid.zero is None else grid.zero[grid.rows[run]][:, grid.columns]
        exact = (real[run] / scale).nan_to_num() + zero
        above = torch.bucketize(exact.contiguous(), levels).clamp(1, len(levels) - 1)
        lower, upper = levels[above - 1], levels[above]
        noise = torch.rand(exact.shape, generator=generator, device=real.device, dtype=exact.dtype)
        is_small = (real[run] - result[run]).abs() < (upper - lower) * scale.abs()
        threshold = noise.clamp(_ROUNDOFF, 1 - _ROUNDOFF).where(is_small, 0.5)
        result[run] = upper.where(exact - lower > threshold * (upper - lower), lower)
    return result
