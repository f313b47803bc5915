"""What the shared GEMM kernels have in common: their launch, and a model of their time.

The model only has to rank tiles and splits, for shapes that no table lists.
"""

from typing import Any, NamedTuple

from twin8.common.tensor import ceil_div
from twin8.ops.families import Variant
from twin8.ops.gemm.launches import Defines, GemmFamily
from twin8.ops.gemm.problem import K_TILE, Gemm, has_far_rows
from twin8.ops.gemm.scheduler import cut, likely_cut
from twin8.runtime.plan import Launch, launch

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_PANEL_COLS = 1024  # about the side of the square that the tiles of one L2 then cover
_LOW_ROWS = 32  # up to here, a GEMM does little but read its weights
_BYTES_IN_FLIGHT = 2**14  # of a CU: its share of an MI300's bandwidth, for a microsecond


class _Cycles(NamedTuple):
    """What a CU or an SM needs for each of these."""

    fp8_sum: float  # one element of the result, a K tile deep
    wide_sum: float  # the same in 16 bits
    shared_row: float  # a K tile of an FP8 row, through shared memory, beyond what the MMAs hide
    unpacked_row: float  # a K tile of integer weights, likewise
    barrier: float  # with the wait for the first fragments after it
    latency: float  # of a load from memory
    cached_byte: float  # from L2
    memory_byte: float  # while all the others read too
    split: float  # the launch that adds the partial sums
    partial_byte: float  # written and read again, while all the others do the same


# Derived from an MI300X's rates and the mainloops' instructions, and never measured.
_AMD = _Cycles(1 / 16, 1 / 8, 0.75, 3, 200, 1200, 0.03, 0.15, 6000, 0.2)
# Fitted to an H100's times for 80 shapes. Its choices take 3% longer than the best, on average.
_NVIDIA = _Cycles(0.056, 0.082, 3.7, 1.1, 60, 1100, 0.031, 0.077, 2600, 0.14)


class Shared(GemmFamily):
    def candidates(self, gemm: Gemm) -> list[Variant]:
        """Each tile whole, and split until each CU has several blocks."""
        found = []
        for tile in self.variants():
            most = 8 * gemm.target.multiprocessors // cut(gemm, tile).pieces
            asked = (tile._replace(splits=each) for each in _SPLITS if each <= max(most, 1))
            for splits in sorted({cut(gemm, each).splits for each in asked}):
                found.append(tile._replace(splits=splits, panel=_PANEL_COLS // tile.cols))
        return found

    def cycles(self, gemm: Gemm, variant: Variant) -> float:
        (_, options, target, m, n, k), parts = gemm, likely_cut(gemm, variant)
        costs, cus = _AMD if target.is_amd else _NVIDIA, target.multiprocessors
        bits, x_bits = (options.ints.bits, 16) if options.ints else (8, 8)
        blocks = ceil_div(parts.pieces, cus)  # of the busiest CU
        rounds = ceil_div(blocks, self._resident(gemm, variant))
        step = self._step_cycles(gemm, variant, costs)
        alone = max(step, costs.latency / (self._ring(gemm, variant) - 1)) + costs.barrier
        step_bytes = K_TILE * (min(m, variant.rows) * x_bits + variant.cols * bits) / 8
        # Low tiles load weights as non-temporal, which on AMD may not stay for the tile below.
        passes = parts.down if target.is_amd and variant.rows <= _LOW_ROWS else gemm.matrices
        bounds = (
            parts.steps_per_split * blocks * step,
            parts.steps_per_split * rounds * alone,
            parts.steps_per_split * blocks * step_bytes * costs.cached_byte,
            ((passes * n * bits + m * x_bits) * k / 8 + 2 * m * n) / cus * costs.memory_byte,
        )
        cycles: float = sum(each**4 for each in bounds) ** 0.25 + rounds * costs.latency
        if parts.splits > 1:
            cycles += costs.split + 4 * parts.splits * m * n / cus * costs.partial_byte
        # An MI300 reaches its bandwidth only while every CU has a deep ring of loads in flight.
        starves = parts.pieces < cus or variant.rows > _LOW_ROWS
        is_low = m <= _LOW_ROWS * gemm.matrices
        return cycles * (2 if target.is_amd and is_low and starves else 1)

    def launch(self, path: str, gemm: Gemm, variant: Variant, defines: Defines, p: Any) -> Launch:
        # Two waves on a SIMD hide each other's waits, and keep accumulators out of the AGPRs.
        defines |= {"FAR_ROWS": has_far_rows(gemm), "WAVES_PER_SIMD": 2}
        if self.streams(gemm, variant):
            defines["RING"] = self._ring(gemm, variant)
        threads = 256 if variant.rows == 128 else 4 * gemm.target.wave
        return launch(gemm.target, path, cut(gemm, variant).pieces, threads, defines, {"p": p})

    def streams(self, gemm: Gemm, variant: Variant) -> bool:
        """Whether its mainloop is streaming.cuh's."""
        return bool(gemm.options.ints) or variant.rows <= _LOW_ROWS

    def _ring(self, gemm: Gemm, variant: Variant) -> int:
        """The K tiles that registers hold. All but one are in flight."""
        bits = gemm.options.ints.bits if gemm.options.ints else 8
        steps = _BYTES_IN_FLIGHT // (variant.cols * K_TILE * bits // 8)
        if variant.rows > _LOW_ROWS:
            return 2
        # NVIDIA's waves have half the lanes, and do better with more blocks than with deeper rings.
        return max(2 * (steps // 2 + 1), 4) if gemm.target.is_amd else max(steps, 2)

    def _resident(self, gemm: Gemm, variant: Variant) -> int:
        """The blocks that fit on a CU."""
        if variant.rows == 128:
            return 2 if gemm.target.is_amd else 1
        return {16: 4, 32: 3, 64: 2}[variant.rows]

    def _step_cycles(self, gemm: Gemm, variant: Variant, costs: _Cycles) -> float:
        (_, rows, cols, *_), options = variant, gemm.options
        if options.ints:
            step = rows * (cols * costs.wide_sum + 2 * costs.shared_row) + cols * costs.unpacked_row
        else:
            shared_rows = rows if self.streams(gemm, variant) else rows + cols
            step = rows * cols * costs.fp8_sum + shared_rows * costs.shared_row
        # NVIDIA's registers do not quite hold the largest tile beside a K tile's own sums.
        spills = (rows, cols) == max(self.tiles) and options.mode.endswith(("block", "groups"))
        return step * (1.6 if spills and not gemm.target.is_amd else 1)
