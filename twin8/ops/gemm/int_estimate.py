"""A model of the time of a product with integer weights. Its constants are cycles of an H100."""

from collections.abc import Iterator

from twin8.common.target import Target
from twin8.common.tensor import ceil_div
from twin8.ops.gemm import int_steps, steps
from twin8.ops.gemm.kernel import Kernel, tiles_of
from twin8.ops.gemm.problem import GemmProblem

_PANEL_COLS = 2048
_SPLITS = (2, 3, 4, 5, 6, 8, 11, 16)


def variants(family: str, problem: GemmProblem, target: Target) -> Iterator[Kernel]:
    """Each tile, with the clusters and splits that may suit the problem."""
    for tile in tiles_of(family, ints=True):
        if not tile.rows:
            yield tile
            continue
        shares_x = family == "hopper" and tile.rows >= 64 and problem.w.rows > tile.cols
        for cluster in ((1, 1), (1, 2))[: 1 + shares_x]:
            kernel = tile._replace(cluster=cluster, panel=_PANEL_COLS // tile.cols)
            yield kernel
            most = min(
                _slots(problem, kernel, target) // steps.cut(problem, kernel).pieces, problem.steps
            )
            yield from (kernel._replace(splits=each) for each in _SPLITS if each <= most)


def cycles(kernel: Kernel, problem: GemmProblem, target: Target) -> float:
    if not kernel.rows:
        return 0
    cut = steps.cut(problem, kernel)
    rounds = ceil_div(cut.pieces * kernel.cluster[1], target.units)
    return rounds * cut.steps_a_split * kernel.cols * (4 + kernel.rows / 16) + 3000 * (
        cut.splits > 1
    )


def _slots(problem: GemmProblem, kernel: Kernel, target: Target) -> int:
    """How many clusters run at once."""
    sharing = int_steps.blocks_a_unit(problem, kernel) if kernel.family == "hopper" else 4
    return sharing * target.units // kernel.cluster[1]
