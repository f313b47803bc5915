"""twin8's own FP8 GEMM kernels, and a model of Hopper's time for shapes that no table lists.

The model's constants are cycles, fitted to an H100.
"""

from typing import Any

import torch

from twin8.common.tensor import ceil_div
from twin8.ops.families import MOST_SPLITS, Variant
from twin8.ops.gemm.launches import Defines, GemmFamily
from twin8.ops.gemm.problem import K_TILE, Gemm, Options, has_blocks
from twin8.ops.gemm.scheduler import cut, likely_cut
from twin8.ops.gemm.shared import Shared
from twin8.runtime.plan import Launch, TensorMap, launch

PANEL_COLS = 2048  # about the side of the square that the tiles in flight then cover
_SUMS_PER_CYCLE = 32  # each a K tile deep
_SHARED_ROW = 0.22  # a K tile, for each row of both operands' tiles
_L2_BYTES_PER_CYCLE = 27000  # not its rate, but what its traffic adds to a K tile
_MEMORY_BYTES_PER_CYCLE = 1400
_EPILOGUE = 0.13  # an element
_SPLIT, _PARTIAL_BYTES_PER_CYCLE = 3200, 930
_LONG_K, _TALL_GROUP = 4096, 16  # the second in tiles


def _formats(gemm: Gemm) -> Defines:
    e4m3, (x, _, w, *_) = (torch.float8_e4m3fn, torch.float8_e4m3fnuz), gemm.tensors
    mantissas = {"X_MANTISSA": 2 + (x.dtype in e4m3), "W_MANTISSA": 2 + (w.dtype in e4m3)}
    return {**mantissas, "W_BY_ROW": gemm.options.w_block[:1] == (1,)}


class Portable(Shared):
    name, rank = "portable", 2
    tiles = (128, 128), (64, 64), (16, 128), (16, 64), (32, 128)

    def mainloop(self, gemm: Gemm, variant: Variant, defines: Defines, p: Any) -> Launch:
        streams = self.streams(gemm, variant)
        defines |= _formats(gemm) | {"WAVES_DOWN": 1 if streams else 2}
        path = "gemm/gemm_skinny.cu" if streams else "gemm/gemm.cu"
        return self.launch(path, gemm, variant, defines, p)


class Hopper(GemmFamily):
    name, rank, only_on, clusters = "hopper", 0, "sm_90", ((1, 1), (2, 1), (1, 2), (1, 4))
    tiles = (
        *((128, cols) for cols in (256, 192, 128, 64, 32)),
        *((128, cols, True) for cols in (192, 128)),
        *((64, cols) for cols in (128, 64, 32)),
    )
    _SHARED_BYTES, _WARPGROUP_ROWS, _WARPGROUP_THREADS = 227 * 1024, 64, 128

    def fault(self, gemm: Gemm, variant: Variant) -> str | None:
        if variant.pingpong and variant.cols > 128 and gemm.options.mode != "fast":
            return "its sums fill the registers, so it needs fast_accum=True and no block scales"
        for scale, block in zip(gemm.tensors[1::2], gemm.options[:2], strict=True):
            if has_blocks(block) and scale.stride(0) >= 2**24:  # see `ScaleCopies`
                return "the rows of its block scales must lie less than 2**24 elements apart"
        return None

    def candidates(self, gemm: Gemm) -> list[Variant]:
        found = []
        for tile in self.variants():
            for cluster in self._clusters(gemm, tile):
                whole = tile._replace(cluster=cluster, panel=PANEL_COLS // tile.cols)
                splits = min(self._resident(gemm, whole) // cut(gemm, whole).pieces, MOST_SPLITS)
                found += [whole] + [whole._replace(splits=splits)] * (splits > 1)
        return found

    def _clusters(self, gemm: Gemm, tile: Variant) -> list[tuple[int, int]]:
        """Pairs of tiles share w, which is usually the larger, but one may idle at a group's end.

        In short groups they share x instead. That pays only if K is long.
        """
        down = ceil_div(gemm.m, tile.rows)
        if gemm.matrices == 1:
            return [(2, 1)] * (down > 1) + [(1, 1)] * (down % 2)
        if gemm.k < _LONG_K or down < 2 * gemm.matrices:
            return [(1, 1)]
        return [(2, 1)] if down >= _TALL_GROUP * gemm.matrices else [(1, 2), (1, 1)]

    def cycles(self, gemm: Gemm, variant: Variant) -> float:
        (*_, m, n, k), resident = gemm, self._resident(gemm, variant)
        parts = likely_cut(gemm, variant)
        _, rows, cols, pingpong, (down, across), *_ = variant
        rounds, mma = ceil_div(parts.pieces, resident), rows * cols / _SUMS_PER_CYCLE
        loaded = min(parts.pieces, resident) * (min(m, rows) * down + cols * across) * K_TILE
        step = self._step(gemm, variant, mma + _SHARED_ROW * (rows + cols))
        computing = rounds * parts.steps_per_split * (step + loaded / _L2_BYTES_PER_CYCLE)
        moving = ((m + gemm.matrices * n) * k + 2 * m * n) / _MEMORY_BYTES_PER_CYCLE
        overlapped: float = (computing**4 + moving**4) ** 0.25
        finishing = _SPLIT + 4 * parts.splits * m * n / _PARTIAL_BYTES_PER_CYCLE
        epilogues = (1 if pingpong else rounds) * _EPILOGUE * rows * cols
        return overlapped + epilogues + finishing * (parts.splits > 1)

    def _resident(self, gemm: Gemm, variant: Variant) -> int:
        """How many clusters run at once."""
        return gemm.target.multiprocessors // (variant.cluster[0] * variant.cluster[1])

    def _step(self, gemm: Gemm, variant: Variant, ideal: float) -> float:
        """The cycles of one K tile."""
        of_fragment = 1.01 if gemm.options.mode == "block" else 1.04
        step = ideal * of_fragment ** (self._fragments(gemm, variant) - 1)
        if variant.pingpong and gemm.options.mode != "fast":
            step *= 2  # the tensor cores idle while the warpgroup that has them adds
        return max(step + 110 * (variant.rows == 64), 230)  # nothing covers a lone group's waits

    def _fragments(self, gemm: Gemm, variant: Variant) -> int:
        """The WGMMAs across a tile. A precise GEMM needs registers for one more."""
        return 2 if gemm.options.mode != "fast" and variant.cols > 192 else 1

    def _scale_bytes(self, options: Options, rows: int, cols: int) -> int:
        """At least the size of `StepScales`."""
        return (options.mode == "block") * 4 * (rows + (cols if options.w_block == (1, 128) else 4))

    def mainloop(self, gemm: Gemm, variant: Variant, defines: Defines, p: Any) -> Launch:
        (_, rows, cols, pingpong, (down, across), *_), (_, options, target, m, n, k) = variant, gemm
        groups, has_bias = rows // self._WARPGROUP_ROWS, bool(p["bias_dtype"])
        # Results leave by TMA where they are aligned rows of 16-bit numbers.
        staged = p["out"].itemsize == 2 and n % 8 == cols % 64 == 0 and p["partials"] is None
        staged = staged and not gemm.tensors.has_residual
        terms = (groups if pingpong else 1) * 4 * ((1 + has_bias) * cols + rows) + 512
        rest = staged * 2 * rows * cols + ceil_div(terms, 1024) * 1024  # see `Shared`
        stage = (rows + cols) * K_TILE + 2 * self._scale_bytes(options, rows, cols)
        stages = (self._SHARED_BYTES - rest) // stage
        shared_bytes = ceil_div(rest + stages * stage, 1024) * 1024
        defines |= {
            **_formats(gemm),
            **{"GROUPS": groups, "PINGPONG": pingpong, "PRECISE": options.mode != "fast"},
            **{"CLUSTER_ROWS": down, "CLUSTER_COLS": across, "BLOCKS_PER_SM": 1},
            **{"STAGES": stages, "STAGED_OUTPUT": staged, "SHARED_BYTES": shared_bytes},
            "HAS_BIAS": has_bias,
            "WGMMA_N": cols // self._fragments(gemm, variant),
        }
        later, strides = options.groups.number - 1 if options.groups else 0, p["of_group"]
        w_shape = n + later * strides["w_rows"], k + later * strides["w_k"]
        out_rows = m * p["scheduler"]["splits"]
        arguments = {
            "x": TensorMap(
                p["x"], m, k, p["x_pitch"], rows // across if across > 1 else min(rows, m)
            ),
            "w": TensorMap(p["w"], *w_shape, p["w_pitch"], cols // down),
            "out": TensorMap(p["out"], out_rows, n, 2 * n, min(rows, m)) if staged else None,
            "p": p,
        }
        blocks = min(cut(gemm, variant).pieces, self._resident(gemm, variant)) * down * across
        path, threads = "gemm/sm90/gemm_hopper.cu", (1 + groups) * self._WARPGROUP_THREADS
        shape = {"dynamic_shared_bytes": shared_bytes, "cluster": down * across}
        return launch(target, path, blocks, threads, defines, arguments, **shape)
