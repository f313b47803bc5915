"""A model of a kernel's time, to choose among tiles where nothing has been measured.

Its constants are cycles, fitted to the Hopper kernel on an H100. They only have to rank tiles.
"""

from collections.abc import Iterator

from twin8.common.target import Target
from twin8.common.tensor import ceil_div
from twin8.ops.gemm import steps
from twin8.ops.gemm.kernel import MOST_SPLITS, Kernel, tiles_of
from twin8.ops.gemm.problem import STEP_DEPTH, GemmProblem

_PANEL_COLS = 2048  # about the side of the square that the tiles in flight then cover
_SUMS_A_CYCLE = 32  # each a step deep
_TWO_SLABS = 1.13  # slower than one, in a precise product
_PRECISE_PINGPONG = 1.5  # the matrix unit idles while the group that has it adds
_LONE_GROUP = 110  # a step: no other group covers its waits
_LEAST_STEP = {"hopper": 230, "portable": 1000}
_SHARED_ROW = 0.22  # a step, for each row of both tiles
_L2_BYTES_A_CYCLE = 27000  # not its rate, but what its traffic adds to a step
_MEMORY_BYTES_A_CYCLE = 1400
_EPILOGUE = 0.13  # an element
_SPLIT, _PARTIAL_BYTES_A_CYCLE = 3200, 930


def variants(family: str, problem: GemmProblem, target: Target) -> Iterator[Kernel]:
    """Each tile, with the clusters and splits that may suit the problem."""
    for tile in tiles_of(family):
        if not tile.rows:
            yield tile
            continue
        down = ceil_div(problem.x.rows, tile.rows)
        clusters = [(1, 1)]
        if family == "hopper" and down > 1:  # pairs of tiles share w, which is usually the larger
            clusters = [(2, 1)] + clusters * (down % 2)
        for cluster in clusters:
            kernel = tile._replace(cluster=cluster, panel=_PANEL_COLS // tile.cols)
            yield kernel
            splits = min(_slots(kernel, target) // steps.cut(problem, kernel).pieces, MOST_SPLITS)
            if splits > 1:
                yield kernel._replace(splits=splits)


def cycles(kernel: Kernel, problem: GemmProblem, target: Target) -> float:
    if not kernel.rows:
        return 0
    cut, slots = steps.cut(problem, kernel), _slots(kernel, target)
    rounds, area = ceil_div(cut.pieces, slots), kernel.rows * kernel.cols
    (m, n), (down, across) = (problem.x.rows, problem.w.rows), kernel.cluster

    step = area / _SUMS_A_CYCLE + _SHARED_ROW * (kernel.rows + kernel.cols)
    if kernel.family == "hopper":
        step *= _TWO_SLABS ** (steps.slabs(problem, kernel) - 1)
        if kernel.pingpong and problem.mode != "fast":
            step *= _PRECISE_PINGPONG
        step += _LONE_GROUP * (kernel.rows == 64)
    else:
        step *= 2
    rows_loaded = min(m, kernel.rows) * down + kernel.cols * across  # by a cluster
    step = max(step, _LEAST_STEP[kernel.family])
    step += min(cut.pieces, slots) * rows_loaded * STEP_DEPTH / _L2_BYTES_A_CYCLE

    computing = rounds * cut.steps_a_split * step
    moving = ((m + n) * problem.depth + 2 * m * n) / _MEMORY_BYTES_A_CYCLE
    overlapped: float = (computing**4 + moving**4) ** 0.25
    epilogues = (1 if kernel.pingpong else rounds) * _EPILOGUE * area
    finishing = _SPLIT + 4 * cut.splits * m * n / _PARTIAL_BYTES_A_CYCLE if cut.splits > 1 else 0
    return overlapped + epilogues + finishing


def _slots(kernel: Kernel, target: Target) -> int:
    """How many clusters run at once."""
    shares_a_unit = kernel.family == "portable" and kernel.rows < 128
    return target.units * (2 if shares_a_unit else 1) // (kernel.cluster[0] * kernel.cluster[1])
