"""Which kernels a cast runs, and how. Planning is pure: it needs a Target and no device."""

from typing import NamedTuple

import torch

from twin8.backends.arguments import U32, Param
from twin8.backends.interface import KernelSpec
from twin8.backends.launcher import Launch
from twin8.common.formats import ENCODINGS, INPUT_KERNEL_NAMES, Format, given_scale_factor
from twin8.common.target import Target
from twin8.common.tensor import ceil_div
from twin8.ops.tiles import TileConfig, general_config
from twin8.ops.tuning import Table
from twin8.ops.views import WIDEST_LOAD, Layout, View

_SCALE_RULE = Param("ffI", 4)
_TILE_ORDER = Param("III", 4)
# For the kernels without tiles. Chunks are the loads that a thread keeps in flight.
_CAST_THREADS, _CAST_CHUNKS = 512, 4
_AMAX_THREADS, _AMAX_CHUNKS = 512, 8
_AMAX_BLOCKS_A_UNIT = 2

Defines = tuple[tuple[str, int | str], ...]


class CastProblem(NamedTuple):
    layout: Layout
    dtype: torch.dtype
    fmt: Format
    measured: bool  # the scale
    transpose: bool


class CastPlan(NamedTuple):
    amax: Launch | None  # leaves one partial maximum a block
    cast: Launch
    tile: TileConfig | None = None  # None for the kernel without tiles, which has no qt
    exact: bool = False  # the tile divides the matrix
    swapped: bool = False  # the kernel reads x.T, so its q and qt change places

    @property
    def launches(self) -> tuple[Launch, ...]:
        return (self.amax, self.cast) if self.amax else (self.cast,)


def plan(problem: CastProblem, target: Target, table: Table) -> CastPlan:
    amax = _amax_launch(problem, target) if problem.measured else None
    rule = (problem.fmt.max, given_scale_factor(problem.fmt), amax.blocks if amax else 0)
    row = problem.layout.in_order()
    if row.cols == 0 or not (problem.transpose or row.row_dims):
        return CastPlan(amax, _row_launch(problem, row, rule, target))

    view = problem.layout.as_matrix()
    swapped = view.is_column_major
    if swapped:
        view = view.transposed()
    tuned = _tuned_config(view, target, table)
    tile, exact = tuned or general_config(view.layout.element_bytes, target), tuned is not None
    return CastPlan(
        amax, _tile_launch(problem, view, rule, target, tile, exact), tile, exact, swapped
    )


def _tuned_config(view: View, target: Target, table: Table) -> TileConfig | None:
    element_bytes = view.layout.element_bytes
    for config in table.configs(element_bytes, view.rows * view.cols / target.units):
        tile_rows = config.tile_rows(element_bytes, target)
        divides = view.rows % tile_rows == 0 and view.cols % config.tile_cols == 0
        if divides and view.is_aligned(config.load_bytes):
            return config
    return None


def _amax_launch(problem: CastProblem, target: Target) -> Launch:
    view = problem.layout.in_any_order()
    chunks = view.rows * ceil_div(view.cols * view.layout.element_bytes, WIDEST_LOAD)
    useful = min(ceil_div(chunks, _AMAX_THREADS * _AMAX_CHUNKS), _AMAX_BLOCKS_A_UNIT * target.units)
    blocks = 4 * max(1, ceil_div(useful, 4))  # the cast reads their results in fours
    defines = (
        *_reading(problem, view, WIDEST_LOAD, _AMAX_THREADS, target),
        ("CHUNKS", _AMAX_CHUNKS),
    )
    spec = KernelSpec("amax", "amax.cu", defines, 2, (view.param(), U32), _AMAX_THREADS)
    return Launch(spec, blocks, (*view.values(WIDEST_LOAD), blocks))


def _row_launch(
    problem: CastProblem, view: View, rule: tuple[float, ...], target: Target
) -> Launch:
    defines = (
        *_reading(problem, view, WIDEST_LOAD, _CAST_THREADS, target),
        *_writing(problem, target),
        ("CHUNKS", _CAST_CHUNKS),
    )
    spec = KernelSpec("cast", "cast.cu", defines, 5, (view.param(), _SCALE_RULE), _CAST_THREADS)
    blocks = ceil_div(
        view.cols * view.layout.element_bytes, _CAST_THREADS * _CAST_CHUNKS * WIDEST_LOAD
    )
    return Launch(spec, max(1, blocks), (*view.values(WIDEST_LOAD), *rule))


def _tile_launch(
    problem: CastProblem,
    view: View,
    rule: tuple[float, ...],
    target: Target,
    tile: TileConfig,
    exact: bool,
) -> Launch:
    threads = tile.threads(target)
    defines = (
        *_reading(problem, view, tile.load_bytes, threads, target),
        *_writing(problem, target),
        ("STORE_BYTES", tile.store_bytes),
        ("TILE_COLS", tile.tile_cols),
        ("EXACT", int(exact)),
    )
    params = (view.param(), _SCALE_RULE, _TILE_ORDER)
    spec = KernelSpec("cast_transpose", "cast_transpose.cu", defines, 6, params, threads)
    down = ceil_div(view.rows, tile.tile_rows(view.layout.element_bytes, target))
    across = ceil_div(view.cols, tile.tile_cols)
    order = (down, across, min(tile.panel, across))
    return Launch(spec, down * across, (*view.values(tile.load_bytes), *rule, *order))


def _reading(
    problem: CastProblem, view: View, load_bytes: int, threads: int, target: Target
) -> Defines:
    return (
        ("INPUT", INPUT_KERNEL_NAMES[problem.dtype]),
        ("LOAD_BYTES", load_bytes),
        ("ROW_DIMS", len(view.row_dims)),
        ("WAVES", threads // target.wave),
    )


def _writing(problem: CastProblem, target: Target) -> Defines:
    return (
        ("ENCODING", ENCODINGS[problem.fmt.dtype].kernel_name),
        ("NATIVE_FP8", int(target.converts_natively(problem.fmt.dtype))),
    )
