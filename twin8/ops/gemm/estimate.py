"""A model of a kernel's time, to choose among tiles where nothing has been measured."""

from collections.abc import Iterator

from twin8.common.target import Target
from twin8.common.tensor import ceil_div
from twin8.ops.gemm import steps
from twin8.ops.gemm.kernel import CLUSTERS, MOST_SPLITS, Kernel, tiles_of
from twin8.ops.gemm.problem import STEP_DEPTH, GemmProblem


def variants(family: str, problem: GemmProblem, target: Target) -> Iterator[Kernel]:
    """Each tile with the clusters and splits that may suit the problem."""
    for tile in tiles_of(family):
        for cluster in CLUSTERS if family == "hopper" else CLUSTERS[:1]:
            kernel = tile._replace(cluster=cluster, panel=2048 // (tile.cols or 256))
            yield kernel
            blocks = steps.cut(problem, kernel).count * cluster[0] * cluster[1]
            if tile.rows and (splits := min(target.units // blocks, MOST_SPLITS)) > 1:
                yield kernel._replace(splits=splits)


def cycles(kernel: Kernel, problem: GemmProblem, target: Target) -> float:
    if not kernel.rows:
        return 0
    cut, cluster = steps.cut(problem, kernel), kernel.cluster[0] * kernel.cluster[1]
    rounds = ceil_div(cut.count, target.units // cluster)
    step = max(kernel.rows * kernel.cols / 32, (kernel.rows + kernel.cols) * STEP_DEPTH / 45)
    return rounds * (cut.steps_a_split * step + 1000) + 4000 * (cut.splits > 1)
