"""Which kernels a cast runs, and how. Planning is pure: it needs a Target and no device."""

import math
from typing import NamedTuple

import torch

from twin8.common.target import Target
from twin8.common.tensor import BY_ROW, Block, ceil_div
from twin8.ops import cast_steps as steps
from twin8.ops.cast_problem import PLAIN, Buffer, CastProblem
from twin8.ops.cast_steps import Step, Tiling, scale_rule
from twin8.ops.tiles import SQUARE, TileConfig, fixed_config, general_config
from twin8.ops.tuning import Table
from twin8.ops.views import View, with_equal_row_dims

_ROW_TASKS: dict[Block, str] = {BY_ROW: "kByRow", (1, SQUARE): "kBySegment"}
_ACROSS_TILES: dict[Block, str] = {(): "ByTensor", BY_ROW: "ByRow"}
_WITHIN_A_TILE: dict[Block, str] = {(1, SQUARE): "ByTileLine", (SQUARE, SQUARE): "ByTile"}
_WIDE_ROW = 1024  # shorter ones leave lanes idle, which tiles do not
_PARTIAL_MAXIMA = 128  # of a tensor, so that blocks do not queue at one address


class CastPlan(NamedTuple):
    steps: tuple[Step, ...]
    scratch: dict[str, Buffer]
    tile: TileConfig | None = None
    exact: bool = False  # the tile divides the matrix


def plan(problem: CastProblem, target: Target, table: Table) -> CastPlan:
    """For an input with elements."""
    chosen = _passes(problem, target, table)
    peaks = chosen.scratch.get("peaks")
    if peaks and problem.delayed:
        peaks = _floats(peaks.shape[0] + 1, zeroed=True)  # the last cell is for the scale
        chosen = chosen._replace(scratch={**chosen.scratch, "peaks": peaks})
    if peaks and peaks.zeroed:
        return chosen._replace(steps=(steps.clear_step(peaks.shape[0], target), *chosen.steps))
    return chosen


def _passes(problem: CastProblem, target: Target, table: Table) -> CastPlan:
    _, block, transpose, fusion = problem.recipe
    if fusion == PLAIN and not block:
        return _plain_with_one_scale(problem, target, table)
    if fusion.is_norm:
        return _norm(problem, target, table)
    view = _views(problem)[0]
    if not transpose and _goes_by_rows(problem, view):
        rule = scale_rule(problem, 0, follows=False)
        return CastPlan((steps.rows_step(_ROW_TASKS[block], problem, view, rule, target),), {})
    return tiled(problem, target, table)


def _goes_by_rows(problem: CastProblem, view: View) -> bool:
    _, block, _, fusion = problem.recipe
    if fusion != PLAIN:
        return block == BY_ROW and fusion.kind == "glu"  # that kernel has one view and one part
    is_wide = block == (1, SQUARE) and view.cols >= _WIDE_ROW
    return (block == BY_ROW or is_wide) and not view.is_column_major


def tiled(
    problem: CastProblem, target: Target, table: Table, first: Step | None = None
) -> CastPlan:
    """By the tile routine alone, or after a `first` pass that has measured a whole tensor.

    If there are peaks among its scratch, the kernel just ahead must zero them.
    """
    tiling, recipe = _tiling(problem, target, table), problem.recipe
    partials = _partial_count(problem)
    planned, scratch = [first] if first else [], dict[str, Buffer]()

    def add(kernel: str) -> None:
        rule = scale_rule(problem, partials, follows=bool(planned or scratch))
        planned.append(steps.tile_step(kernel, problem, tiling, rule, target))

    if problem.measured and recipe.block and tiling.scaling not in _WITHIN_A_TILE.values():
        cells = sum(_scale_count(problem, name) for name in ("q_scale", "qt_scale"))
        scratch["peaks"] = _floats(cells, zeroed=True)
        add("measure")
    elif partials:
        scratch["peaks"] = _floats(partials, zeroed=True)
        if not first:
            add("measure")
    add("cast_transpose")
    if recipe.fusion.kind == "dbias":
        view = tiling.views[0]
        down = ceil_div(view.rows, tiling.config.tile_rows(problem.dtype.itemsize, target))
        scratch["column_sums"] = _floats(down * view.cols)
        planned.append(steps.sum_columns_step(down, view.cols, problem.dtype, target))
    return CastPlan(tuple(planned), scratch, tiling.config, tiling.exact)


def _plain_with_one_scale(problem: CastProblem, target: Target, table: Table) -> CastPlan:
    first = (steps.amax_step(problem, target),) if problem.measured else ()
    partials = sum(step.launch.blocks for step in first)
    scratch = {"peaks": _floats(partials)} if first else {}
    rule, row = scale_rule(problem, partials, follows=bool(first)), problem.layout.in_order()
    if not (problem.recipe.transpose or row.row_dims):
        return CastPlan((*first, steps.flat_step(problem, row, rule, target)), scratch)

    tiling = _tiling(problem, target, table)
    view, size = tiling.views[0], problem.dtype.itemsize
    offered = table.configs(size, view.rows * view.cols / target.units)
    tuned = next((config for config in offered if config.divides(view, target)), None)
    tiling = tiling._replace(config=tuned or general_config(size, target), exact=bool(tuned))
    cast = steps.tile_step("cast_transpose", problem, tiling, rule, target)
    return CastPlan((*first, cast), scratch, tiling.config, tiling.exact)


def _norm(problem: CastProblem, target: Target, table: Table) -> CastPlan:
    """No tile can be normalized before its whole rows have been read."""
    _, block, transpose, _ = problem.recipe
    (view,), partials = _views(problem), _partial_count(problem)

    def rows_step(task: str) -> Step:
        rule = scale_rule(problem, partials, follows=bool(partials))
        return steps.rows_step(task, problem, view, rule, target)

    if not problem.measured:
        flip = (steps.transpose_step(view.rows, view.cols, target),) if transpose else ()
        return CastPlan((rows_step("kByTensor"), *flip), {})
    if block in _ROW_TASKS and not transpose:
        return CastPlan((rows_step(_ROW_TASKS[block]),), {})
    planned = tiled(problem, target, table, first=rows_step("kMeasure"))
    return planned._replace(scratch={**planned.scratch, "statistics": _floats(2 * view.rows)})


def _tiling(problem: CastProblem, target: Target, table: Table) -> Tiling:
    _, block, _, fusion = problem.recipe
    views, renamed, first_scales = _views(problem), {}, "q_scale"
    if fusion == PLAIN and views[0].is_column_major:
        # qt is defined as the cast of x.T, so reading x.T only makes the results change places.
        views, renamed = (views[0].transposed(),), {"q": "qt", "qt": "q"}
        if block:
            renamed |= {"q_scale": "qt_scale", "qt_scale": "q_scale"}
            first_scales = "qt_scale"

    scaling = (_ACROSS_TILES | _WITHIN_A_TILE).get(block, "ByBlock")
    if fusion.kind == "dglu" and block in _WITHIN_A_TILE and views[0].cols % SQUARE:
        scaling = "ByBlock"  # a block would straddle the two halves
    config = fixed_config(problem.dtype.itemsize, fusion.operands, scaling, target)
    if scaling == "ByTileLine" and problem.recipe.transpose:
        config = config._replace(panel=64)  # qt's scales fill a sector in eight rows of tiles
    exact = bool(table.entries) and all(config.divides(view, target) for view in views)
    return Tiling(views, config, exact, scaling, renamed, _scale_count(problem, first_scales))


def _views(problem: CastProblem) -> tuple[View, ...]:
    """The prologue's inputs. Of a matrix [gate | up], the view is of one half."""
    layouts = [layout for layout in (problem.layout, problem.act_layout) if layout]
    fusion = problem.recipe.fusion
    if fusion.kind in ("glu", "dglu") and not fusion.apart:
        layouts[-1] = layouts[-1].half()
    return with_equal_row_dims([layout.as_matrix() for layout in layouts])


def _partial_count(problem: CastProblem) -> int:
    return _PARTIAL_MAXIMA if problem.measured and not problem.recipe.block else 0


def _scale_count(problem: CastProblem, name: str) -> int:
    scales = problem.recipe.results(problem.layout.shape, problem.dtype).get(name)
    return math.prod(scales.shape) if scales else 0


def _floats(count: int, zeroed: bool = False) -> Buffer:
    return Buffer((count,), torch.float32, zeroed)
