"""A model of the time of a product with integer weights, to choose among tiles and splits.

Its constants are cycles, fitted to an H200. They only have to rank kernels.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from twin8.common.target import Target
from twin8.common.tensor import ceil_div
from twin8.ops.gemm import int_steps, steps
from twin8.ops.gemm.kernel import Kernel, tiles_of
from twin8.ops.gemm.problem import STEP_DEPTH, GemmProblem
from twin8.ops.ints.packing import BLOCK_CHANNELS

_PANEL_COLS = 2048
_MOST_SPLITS = 16
_PORTABLE_BLOCKS_A_UNIT = 4
_CRAMPED = 1.5  # its slowdown


class _Costs(NamedTuple):
    converting: float  # a block of int4 codes; int8 takes half as long again
    row: float  # multiplying that block by a row of x
    grouped_row: float  # scaling that row's sums
    wait: float  # in each step, unless other waves cover it
    l2_bytes_a_cycle: float
    memory_bytes_a_cycle: float
    split: float
    partial_bytes_a_cycle: float
    epilogue: float  # an element


_COSTS = {
    "hopper": _Costs(250, 3.8, 0.3, 87, 8200, 1900, 2200, 1330, 0.2),
    "portable": _Costs(95, 9.8, 1.0, 990, 3900, 2200, 1400, 1500, 0.5),
}


def variants(family: str, problem: GemmProblem, target: Target) -> Iterator[Kernel]:
    """Each tile whole, and split so as to give each unit one block or more."""
    for tile in tiles_of(family, ints=True):
        if not tile.rows:
            yield tile
            continue
        kernel = tile._replace(panel=_PANEL_COLS // tile.cols)
        tiles, most = steps.cut(problem, kernel).pieces, _blocks_a_unit(kernel)
        filling = (blocks * target.units // tiles for blocks in (1, 2, 4) if blocks <= most)
        for splits in sorted({1, *(min(max(each, 1), _MOST_SPLITS) for each in filling)}):
            yield kernel._replace(splits=splits)


def cycles(kernel: Kernel, problem: GemmProblem, target: Target) -> float:
    if not kernel.rows or problem.ints is None:
        return 0
    costs, cut, bits = _COSTS[kernel.family], steps.cut(problem, kernel), problem.ints.bits
    (m, n), depth = (problem.x.rows, problem.w.rows), problem.depth
    rounds = ceil_div(cut.pieces, target.units * _blocks_a_unit(kernel))

    hopper = kernel.family == "hopper"  # it converts while it multiplies
    row = costs.row + costs.grouped_row * problem.w.has_blocks
    converting = costs.converting * (bits + 4) / 8
    block = math.hypot(converting, row * kernel.rows) if hopper else converting + row * kernel.rows
    of_busiest_unit = ceil_div(cut.pieces, target.units) * kernel.cols / BLOCK_CHANNELS
    computing = cut.steps_a_split * max(of_busiest_unit * block, rounds * (costs.wait + block))
    computing *= _CRAMPED if _is_cramped(kernel, problem) else 1
    step_bytes = STEP_DEPTH * (2 * min(m, kernel.rows) + kernel.cols * bits / 8)
    loading = cut.pieces * cut.steps_a_split * step_bytes / costs.l2_bytes_a_cycle
    moving = (n * depth * bits / 8 + 2 * m * (depth + n)) / costs.memory_bytes_a_cycle
    overlapped: float = (computing**4 + loading**4 + moving**4) ** 0.25

    epilogues = rounds * costs.epilogue * kernel.rows * kernel.cols
    finishing = costs.split + 4 * cut.splits * m * n / costs.partial_bytes_a_cycle
    return overlapped + epilogues + (finishing if cut.splits > 1 else 0)


def _is_cramped(kernel: Kernel, problem: GemmProblem) -> bool:
    """It may spill registers, or has room for only two stages."""
    if kernel.family != "hopper":
        return False
    spills = problem.w.has_blocks and (kernel.rows, kernel.cols) in ((128, 64), (64, 256))
    return spills or int_steps.memory(problem, kernel)[0] <= 2


def _blocks_a_unit(kernel: Kernel) -> int:
    return int_steps.blocks_a_unit(kernel) if kernel.family == "hopper" else _PORTABLE_BLOCKS_A_UNIT
