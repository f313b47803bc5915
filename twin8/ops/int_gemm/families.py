"""The kernels of the integer GEMM, and a model of Hopper's time for shapes that no table lists."""

import math
from typing import Any

import torch

from twin8.common.tensor import ceil_div
from twin8.ops.activation import activate
from twin8.ops.families import Variant, own_families
from twin8.ops.gemm import plan
from twin8.ops.gemm.families import PANEL_COLS
from twin8.ops.gemm.launches import Defines, GemmFamily
from twin8.ops.gemm.problem import K_TILE, Gemm
from twin8.ops.gemm.scheduler import cut, likely_cut
from twin8.ops.gemm.shared import Shared
from twin8.ops.int_gemm.dequantize import STRIP_WAVES, dequantize_ints, reading
from twin8.ops.int_gemm.packing import BLOCK_CHANNELS
from twin8.runtime.plan import Call, Launch, Steps, TensorMap, launch

_MOST_SPLITS = 16
# In cycles, fitted to an H200.
_CONVERTING = 250  # a block of int4 codes; int8 takes half as long again
_ROW, _GROUPED_ROW = 3.8, 0.3  # multiplying that block by a row of x, and scaling that row's sums
_WAIT = 87  # in each K tile, unless other waves cover it
_L2_BYTES_PER_CYCLE, _MEMORY_BYTES_PER_CYCLE = 8200, 1900
_SPLIT, _PARTIAL_BYTES_PER_CYCLE = 2200, 1330
_EPILOGUE = 0.2  # an element


class _Tiled(GemmFamily):
    op = "int_linear"
    most_grouped_rows: int  # of a tile 128 wide, whose registers hold a group's sums too

    def fault(self, gemm: Gemm, variant: Variant) -> str | None:
        if gemm.options.ints.group and not self.takes_groups(variant):
            return "with groups, its sums would not fit in the registers"
        return None

    def takes_groups(self, variant: Variant) -> bool:
        return variant.rows * max(variant.cols, 128) <= self.most_grouped_rows * 128


class Portable(_Tiled, Shared):
    name, rank, tiles = "portable", 2, ((16, 128), (16, 64), (32, 128), (64, 128))
    most_grouped_rows = 64

    def is_too_tall(self, gemm: Gemm) -> bool:
        """Whether it is quicker to dequantize the weights for the vendor's 16-bit GEMM."""
        return gemm.m > 256

    def mainloop(self, gemm: Gemm, variant: Variant, defines: Defines, p: Any) -> Launch:
        defines |= reading(gemm.options.ints, gemm.tensors.x.dtype)
        return self.launch("int_gemm/int_gemm.cu", gemm, variant, defines, p)


class Hopper(_Tiled):
    name, rank, only_on, clusters = "hopper", 1, "sm_90", ((1, 1),)
    tiles = (
        *((rows, cols) for rows in (8, 16, 32, 64) for cols in (128, 64, 256)),
        *((128, 64), (128, 128), (192, 128), (256, 128)),
    )
    most_grouped_rows = 128
    _SHARED_BYTES, _RESERVED_BYTES, _MOST_STAGES = 228 * 1024, 1024, 16  # the second for each block

    def is_too_tall(self, gemm: Gemm) -> bool:
        return bool(gemm.options.ints.group) and gemm.m > 2048

    def candidates(self, gemm: Gemm) -> list[Variant]:
        """Each tile whole, and split so as to give each SM one block or more."""
        found = list[Variant]()
        for tile in self.variants():
            whole, most = tile._replace(panel=PANEL_COLS // tile.cols), self._blocks_per_sm(tile)
            tiles, sms = cut(gemm, whole).pieces, gemm.target.multiprocessors
            filling = (min(max(n * sms // tiles, 1), _MOST_SPLITS) for n in (1, 2, 4) if n <= most)
            found += [whole._replace(splits=splits) for splits in sorted({1, *filling})]
        return found

    def cycles(self, gemm: Gemm, variant: Variant) -> float:
        parts, (_, options, target, m, n, k) = likely_cut(gemm, variant), gemm
        (_, rows, cols, *_), bits = variant, options.ints.bits
        rounds = ceil_div(parts.pieces, target.multiprocessors * self._blocks_per_sm(variant))
        row = _ROW + _GROUPED_ROW * bool(options.ints.group)
        block = math.hypot(_CONVERTING * (bits + 4) / 8, row * rows)  # it does both at once
        of_busiest_sm = ceil_div(parts.pieces, target.multiprocessors) * cols / BLOCK_CHANNELS
        computing = parts.steps_per_split * max(of_busiest_sm * block, rounds * (_WAIT + block))
        computing *= 1.5 if self._is_cramped(gemm, variant) else 1
        step_bytes = K_TILE * (2 * min(m, rows) + cols * bits / 8)
        loading = parts.pieces * parts.steps_per_split * step_bytes / _L2_BYTES_PER_CYCLE
        moving = (gemm.matrices * n * k * bits / 8 + 2 * m * (k + n)) / _MEMORY_BYTES_PER_CYCLE
        overlapped: float = (computing**4 + loading**4 + moving**4) ** 0.25
        finishing = _SPLIT + 4 * parts.splits * m * n / _PARTIAL_BYTES_PER_CYCLE
        return overlapped + rounds * _EPILOGUE * rows * cols + finishing * (parts.splits > 1)

    def _blocks_per_sm(self, variant: Variant) -> int:
        """Each converts while another multiplies, but tall tiles need room for stages."""
        return max((4 if variant.rows < 64 else 2) * BLOCK_CHANNELS // variant.cols, 1)

    def _is_cramped(self, gemm: Gemm, variant: Variant) -> bool:
        """It may spill registers, or has room for only two stages."""
        spills = bool(gemm.options.ints.group) and variant[1:3] in ((128, 64), (64, 256))
        return spills or self._memory(gemm, variant)[0] <= 2

    def _memory(self, gemm: Gemm, variant: Variant) -> tuple[int, int]:
        """The most stages that fit, and then the size of `Shared`."""
        of_weights = variant.cols // BLOCK_CHANNELS * sum(gemm.options.ints.sections)
        stage, barriers = 2 * variant.rows * K_TILE + of_weights, 2 * 8 * self._MOST_STAGES
        room = self._SHARED_BYTES // self._blocks_per_sm(variant) - self._RESERVED_BYTES - barriers
        stages = min(room // stage, self._MOST_STAGES)
        return stages, ceil_div(stages * stage + barriers, 1024) * 1024

    def mainloop(self, gemm: Gemm, variant: Variant, defines: Defines, p: Any) -> Launch:
        (_, rows, cols, *_), (_, options, target, m, _, k) = variant, gemm
        groups, sharing = cols // BLOCK_CHANNELS, self._blocks_per_sm(variant)
        stages, shared_bytes = self._memory(gemm, variant)
        producer_waves = 4 if groups * (rows if options.ints.group else rows // 2) > 128 else 1
        defines |= reading(options.ints, p["x"].dtype) | {"WGMMA_N": rows, "STAGES": stages}
        defines |= {"PRODUCER_WAVES": producer_waves, "BLOCKS_PER_SM": sharing}
        defines["SHARED_BYTES"], path = shared_bytes, "int_gemm/sm90/int_gemm_hopper.cu"
        arguments = {"x": TensorMap(p["x"], m, k, p["x_pitch"], min(rows, m)), "p": p}
        blocks = min(cut(gemm, variant).pieces, sharing * target.multiprocessors)
        if options.follows_gather:
            # SMs come free one by one then, and the first would take more than their share of
            # blocks. Asking for unused shared memory stops that.
            share = int(ceil_div(blocks, target.multiprocessors))
            shared_bytes = max(shared_bytes, self._SHARED_BYTES // (share + 1))
        threads = (groups * STRIP_WAVES + producer_waves) * target.wave
        return launch(
            target, path, blocks, threads, defines, arguments, dynamic_shared_bytes=shared_bytes
        )


class Dequantize(GemmFamily):
    """By the vendor's 16-bit GEMM, with the weights' real values."""

    op, name, rank, calls_library = "int_linear", "dequantize", 0, True

    def is_default(self, gemm: Gemm) -> bool:
        return bool(own_families(self.op, gemm.target)[0].is_too_tall(gemm))

    def fault(self, gemm: Gemm, variant: Variant) -> str | None:
        is_alike = gemm.options.out_dtype == gemm.tensors.x.dtype
        return None if is_alike else "its result can only have the dtype of x"

    def steps(self, gemm: Gemm, variant: Variant, out: Any) -> Steps:
        yield Call(_multiply_real, (gemm.options, out, *gemm.tensors))


def _multiply_real(options: Any, out: Any, x: Any, _: None, blocks: Any, *rest: Any) -> None:
    w, bias = dequantize_ints(blocks, rest[0], options.ints, x.dtype), rest[1]
    rows, sums = x.view(-1, x.shape[-1])[:, : w.shape[1]], out.view(-1, len(w))
    if bias is None:
        torch.mm(rows, w.T, out=sums)  # autocast leaves alone what has `out`
    else:
        bias = bias.view_as(sums) if bias.ndim > 1 else bias
        torch.addmm(bias.to(x.dtype), rows, w.T, out=sums)
    if options.act:
        out.copy_(activate(options.act, out))


class Reference(plan.Reference):
    op, name = "int_linear", "reference"
