"""How a GEMM is cut into tiles and splits of K, for the scheduler that all its kernels share."""

from typing import Any, NamedTuple

from twin8.common.tensor import ceil_div
from twin8.ops.families import Variant
from twin8.ops.gemm.problem import K_TILE, Gemm


class Cut(NamedTuple):
    """How a kernel divides a problem."""

    down: int  # tiles, or clusters of them. With groups, the most that they all may have
    across: int
    splits: int
    steps_per_split: int

    @property
    def pieces(self) -> int:
        return self.down * self.across * self.splits


def cut(gemm: Gemm, variant: Variant) -> Cut:
    """No split is empty, so there may be fewer than the variant asks for."""
    steps = ceil_div(gemm.k, K_TILE)
    if not variant.rows:
        return Cut(1, 1, 1, steps)
    height, across = (
        variant.rows * variant.cluster[0],
        ceil_div(gemm.n, variant.cols * variant.cluster[1]),
    )
    if (groups := gemm.options.groups) and groups.stacks:
        ragged = ceil_div(gemm.m + (height - 1) * (groups.number - 1), height)
        return Cut(min(ragged, gemm.m), across, 1, steps)
    if groups:
        return Cut(
            groups.number * ceil_div(gemm.m, height), across, 1, ceil_div(steps, groups.number)
        )
    steps_per_split = ceil_div(steps, variant.splits)
    splits = ceil_div(steps, steps_per_split) if variant.splits > 1 else 1
    return Cut(ceil_div(gemm.m, height), across, splits, steps_per_split)


def likely_cut(gemm: Gemm, variant: Variant) -> Cut:
    """For estimates. A group's last tile is taken to be half full."""
    parts, height = cut(gemm, variant), variant.rows * variant.cluster[0]
    if gemm.matrices == 1:
        return parts
    down = ceil_div(gemm.m + height // 2 * gemm.matrices, height)
    return parts._replace(down=min(max(down, gemm.matrices), parts.down))


def scheduler_of(gemm: Gemm, variant: Variant) -> dict[str, Any]:
    """`Scheduler` in scheduler.cuh."""
    down, across, splits, steps_per_split = cut(gemm, variant)
    if (groups := gemm.options.groups) and not groups.stacks:
        down, splits = down // groups.number, groups.number
    panel = min(ceil_div(variant.panel, variant.cluster[1]), across)
    return {
        "order": {"down": down, "across": across, "panel": panel},
        "splits": splits,
        "steps_per_split": steps_per_split,
        "steps": ceil_div(gemm.k, K_TILE),
        "xcds": gemm.target.xcds,
        "groups": groups and groups.offsets,
    }
