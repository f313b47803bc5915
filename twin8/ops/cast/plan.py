"""Which kernels a cast runs."""

from itertools import accumulate
from typing import Any

import torch

from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.common.target import Target
from twin8.common.tensor import BY_ROW, Block
from twin8.ops import tuning
from twin8.ops.cast import cases, launches, sharded
from twin8.ops.cast.launches import Cast, Tiling
from twin8.ops.cast.problem import PLAIN, Operands, Recipe, Results
from twin8.ops.residual import add_into
from twin8.ops.tiles import SQUARE, fixed_config, general_config
from twin8.ops.views import View, aligned, gathered_view, is_dense, layout_of, with_equal_row_dims
from twin8.runtime.plan import Call, Steps

_ROW_TASKS: dict[Block, str] = {BY_ROW: "kByRow", (1, SQUARE): "kBySegment"}
_ACROSS_TILES: dict[Block, str] = {(): "ByTensor", BY_ROW: "ByRow"}
_WITHIN_A_TILE: dict[Block, str] = {(1, SQUARE): "ByTileLine", (SQUARE, SQUARE): "ByTile"}
_WIDE_ROW = 1024  # shorter ones leave lanes idle, which tiles do not
_PARTIAL_MAXIMA = 128  # of a tensor, so that blocks do not queue at one address


def plan(target: Target, results: tuple[Any, ...], recipe: Recipe, operands: Operands) -> Steps:
    out = Results(*results)
    cast = Cast(recipe, (yield from _readable(recipe, operands, out)), out, target)
    view, tiling = _views(cast)[0], None
    if recipe.fusion == PLAIN and not (recipe.block or cast.operands.joined):
        tiling = yield from _plain_with_one_scale(cast)
    elif recipe.fusion.is_norm:
        tiling = yield from _norm(cast, view)
    elif not (recipe.transpose or recipe.shard) and _goes_by_rows(recipe, view):
        yield launches.by_rows(_ROW_TASKS[recipe.block], cast, view)
    else:
        tiling = tiling_of(cast)
        yield from tiled((yield from _with_peaks(cast, peak_count(cast, tiling))), tiling)
    yield cases.like(cast, tiling)


def _readable(recipe: Recipe, operands: Operands, results: Results) -> Steps:
    if operands.joined:
        operands = yield from _joined(operands)
    x, _, _, _, weight, bias, up, _, branch, *_ = operands
    if sources := operands.sources:
        factors = operands.factors and (yield from aligned(operands.factors, torch.float32))
        operands = operands._replace(sources=(yield from aligned(sources)), factors=factors)
    if x.ndim > 1:
        int(x.shape[-1])  # the width stays the same from call to call, so kernels may depend on it
    if up is not None:  # kernels know one layout for gate and up
        operands = operands._replace(x=(yield from aligned(x)), up=(yield from aligned(up)))
    if branch is not None and not (is_dense(x) and is_dense(branch) and x.shape[-1] % 8 == 0):
        yield Call(add_into, (results.sum, x, branch))
        operands = operands._replace(x=(x := results.sum), branch=None)
    if recipe.padded and layout_of(x).as_matrix().is_column_major:
        operands = operands._replace(x=(yield from aligned(x)))
    if weight is not None:  # kernels read it and the bias in wide loads of one dtype
        dtype = weight.dtype if bias is None or bias.dtype == weight.dtype else torch.float32
        bias = bias and (yield from aligned(bias, dtype))
        operands = operands._replace(weight=(yield from aligned(weight, dtype)), bias=bias)
    return operands


def _joined(operands: Operands) -> Steps:
    """Kernels read the parts where they lie, if those are alike and follow on by whole rows."""
    x, dim = operands.x, operands.join_dim
    parts: list[Any] = [each.t() if dim else each for each in (x, *operands.joined)]
    if all(is_dense(each) and each.dtype == x.dtype and min(each.shape) > 1 for each in parts):
        return operands
    whole = x.new_empty(operands.shape, dtype=torch.float32)
    yield Call(_cat_into, (whole, dim, x, *operands.joined))
    return operands._replace(x=whole, joined=())


def _cat_into(whole: torch.Tensor, dim: int, *parts: torch.Tensor) -> None:
    torch.cat([each.float() for each in parts], dim, out=whole)


def _goes_by_rows(recipe: Recipe, view: View) -> bool:
    if recipe.fusion != PLAIN:  # that kernel has one view and one part
        return recipe.block == BY_ROW and recipe.fusion.kind in ("glu", "gather")
    is_wide = recipe.block == (1, SQUARE) and view.cols >= _WIDE_ROW
    return (recipe.block == BY_ROW or is_wide) and not view.is_column_major


def _with_peaks(cast: Cast, count: int, zeroed: bool = True) -> Steps:
    """Gives the cast room for a first pass's maxima. A delayed scale takes one more cell."""
    if not count:
        return cast
    peaks = cast.operands.x.new_empty((count + cast.is_delayed,), dtype=torch.float32)
    if zeroed or cast.is_delayed:
        yield launches.clear(peaks, cast.operands, cast.target)
    return cast._replace(peaks=peaks, partials=0 if cast.recipe.block else count)


def peak_count(cast: Cast, tiling: Tiling) -> int:
    finds_maxima = cast.recipe.is_scaled and cast.is_measured
    if not finds_maxima or tiling.scaling in _WITHIN_A_TILE.values():
        return 0
    scales = cast.results.q_scale, cast.results.qt_scale
    return sum(each.numel() for each in scales if each) if cast.recipe.block else _PARTIAL_MAXIMA


def tiled(cast: Cast, tiling: Tiling) -> Steps:
    """By the tile routine. The kernel just ahead has zeroed any peaks, or has measured a norm."""
    if cast.peaks and not (cast.statistics and cast.partials):
        yield launches.by_tiles("measure", cast, tiling)
    yield from _agreement(cast, tiling.is_flipped)
    if cast.results.dbias:
        shape = launches.tile_order(cast, tiling)["down"], tiling.views[0].cols
        cast = cast._replace(column_sums=cast.operands.x.new_empty(shape, dtype=torch.float32))
    yield launches.by_tiles("cast_transpose", cast, tiling)
    if cast.results.dbias:
        yield launches.sum_columns(cast.column_sums, cast.results.dbias, cast.target)


def _agreement(cast: Cast, is_flipped: bool) -> Steps:
    """Between the two passes. With scales by row, the peaks of the kernel's q come first."""
    if (shard := cast.recipe.shard) is None:
        return
    if not cast.recipe.block:
        yield Call(sharded.agree_on_one_peak, (cast.peaks, cast.partials, shard.group))
        return
    count = (cast.results.q_scale if shard.dim else cast.results.qt_scale).numel()
    start = 0 if bool(shard.dim) != is_flipped else cast.peaks.numel() - count
    yield Call(sharded.agree_on_peaks, (cast.peaks.narrow(0, start, count), shard.group))


def _plain_with_one_scale(cast: Cast) -> Steps:
    layout = layout_of(cast.operands.x)
    if cast.is_measured:
        blocks = launches.amax_blocks(layout.in_any_order(), cast.target)
        cast = yield from _with_peaks(cast, blocks, zeroed=False)
        yield launches.amax(cast, layout.in_any_order())
        yield from _agreement(cast, False)
    if not (cast.recipe.transpose or layout.in_order().row_dims):
        yield launches.flat(cast, layout.in_order())
        return None

    tiling, size, forced = tiling_of(cast), layout.element_bytes, cast.recipe.tile
    (view,), pitch, target = tiling.views, launches.pitch_of(cast, tiling), cast.target
    offered = tuning.table_for(target).configs(size, view.rows * view.cols, target.multiprocessors)
    suited = (
        config
        for config in (offered if forced is None else [forced] * bool(forced))
        if config.suits(view, pitch) and view.rows >= config.tile_rows(size, target)
    )
    tuned = next(suited, None)
    tiling = tiling._replace(config=tuned or general_config(size, target), exact=bool(tuned))
    yield launches.by_tiles("cast_transpose", cast, tiling)
    return tiling


def _norm(cast: Cast, view: View) -> Steps:
    """No tile can be normalized before its whole rows have been read."""
    (_, block, transpose, *_), (q, _, qt, *_) = cast.recipe, cast.results
    is_scaled = cast.recipe.is_scaled
    if not (is_scaled and cast.is_measured) or (block in _ROW_TASKS and not transpose):
        task = _ROW_TASKS.get(block, "kByTensor") if is_scaled else "kUnscaled"
        yield launches.by_rows(task, cast, view)
        if transpose:
            yield launches.transpose(q, qt, cast.target)
        return None
    tiling = tiling_of(cast)
    cast = yield from _with_peaks(cast, peak_count(cast, tiling))
    cast = cast._replace(statistics=q.new_empty((2 * view.rows,), dtype=torch.float32))
    yield launches.by_rows("kMeasure", cast, view)
    cast = cast._replace(operands=cast.operands._replace(x=cast.results.sum or cast.operands.x))
    yield from tiled(cast, tiling)
    return tiling


def tiling_of(cast: Cast) -> Tiling:
    (_, block, transpose, fusion, _, forced, _), views = cast.recipe, _views(cast)
    # qt is defined as the cast of x.T, so reading x.T only makes the results change places.
    is_flipped = fusion == PLAIN and views[0].is_column_major
    views = (views[0].transposed(),) if is_flipped else views
    scaling = (_ACROSS_TILES | _WITHIN_A_TILE).get(block, "ByBlock")
    if not cast.recipe.is_scaled:
        scaling = f"Unscaled<{INPUT_KERNEL_NAMES[cast.recipe.fmt.dtype]}>"
    if fusion.kind == "dglu" and block in _WITHIN_A_TILE and views[0].cols % SQUARE:
        scaling = "ByBlock"  # a block would straddle the two halves
    config = fixed_config(cast.operands.x.itemsize, fusion.operands, scaling, cast.target)
    if scaling == "ByTileLine" and transpose and not cast.recipe.has_scales_by_column:
        config = config._replace(panel=64)  # qt's scales fill a sector in eight rows of tiles
    tiling = Tiling(views, config, False, scaling, is_flipped)
    may_be_exact = forced is not None or bool(tuning.table_for(cast.target).entries)
    pitch = launches.pitch_of(cast, tiling)
    return tiling._replace(exact=may_be_exact and all(config.suits(v, pitch) for v in views))


def _views(cast: Cast) -> tuple[View, ...]:
    """The prologue's inputs. Of a matrix [gate | up], the view is of one half."""
    (x, _, _, act_input, *_), fusion = cast.operands, cast.recipe.fusion
    if sources := cast.operands.sources:
        return (gathered_view(x, sources),)
    layouts = [layout_of(each) for each in (x, act_input) if each is not None]
    if joined := cast.operands.joined:
        starts = accumulate(each.shape[cast.operands.join_dim] for each in (x, *joined))
        seams = ({"row": row, "data": data} for row, data in zip(starts, joined, strict=False))
        layouts[0] = layouts[0]._replace(shape=cast.operands.shape, seams=tuple(seams))
    if fusion.kind in ("glu", "dglu") and not fusion.apart:
        layouts[-1] = layouts[-1].half()
    return with_equal_row_dims([layout.as_matrix() for layout in layouts])
