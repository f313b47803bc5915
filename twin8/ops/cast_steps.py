"""Each kernel of a cast as a step: its parameters, its grid and the names of its tensors."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from twin8.backends.arguments import I64, U32, Param
from twin8.backends.interface import Defines, KernelSpec
from twin8.backends.launcher import Launch
from twin8.common.formats import ENCODINGS, INPUT_KERNEL_NAMES, given_scale_factor
from twin8.common.target import Target
from twin8.common.tensor import ceil_div
from twin8.ops.cast_problem import ACTIVATIONS, PLAIN, CastProblem
from twin8.ops.tiles import TileConfig, row_config, transpose_config
from twin8.ops.views import WIDEST_LOAD, Layout, View, reading

# The fields of `Tensors` in prologue.cuh.
TENSORS = (
    *("x", "act_input", "weight", "bias", "statistics", "q", "qt"),
    *("scale_source", "q_scale", "qt_scale", "amax", "column_sums"),
)
_TENSORS = Param(f"{len(TENSORS)}Q", 8)
_SCALE_RULE = Param("ffIII", 4)
_TILE_ORDER = Param("III", 4)
_EPS, _ROWS_AHEAD = Param("f", 4), Param("i", 4)

# For the kernels without tiles. Chunks are the loads that a thread keeps in flight.
_CAST_THREADS, _CAST_CHUNKS = 512, 4
_AMAX_THREADS, _AMAX_CHUNKS = 512, 8
_AMAX_BLOCKS_A_UNIT = 2
_SUM_THREADS, _SUM_COLUMNS = 512, 16
_CLEAR_THREADS = 256


class Step(NamedTuple):
    launch: Launch
    tensors: tuple[str, ...]  # operands, results and scratch, by name; one that is absent is null


class ScaleRule(NamedTuple):
    max: float
    given_factor: float
    partial_count: int
    follows: bool
    delayed: bool


def scale_rule(problem: CastProblem, partial_count: int, follows: bool) -> ScaleRule:
    fmt = problem.recipe.fmt
    return ScaleRule(fmt.max, given_scale_factor(fmt), partial_count, follows, problem.delayed)


def clear_step(count: int, target: Target) -> Step:
    defines = (("WAVES", _CLEAR_THREADS // target.wave),)
    spec = KernelSpec("clear", "clear.cu", defines, 3, (I64,), _CLEAR_THREADS)
    launch = Launch(spec, ceil_div(count, _CLEAR_THREADS), (count,))
    return Step(launch, ("peaks", "scale", "history"))


def amax_step(problem: CastProblem, target: Target) -> Step:
    """Leaves one partial maximum a block."""
    view = problem.layout.in_any_order()
    chunks = view.rows * ceil_div(view.cols * view.layout.element_bytes, WIDEST_LOAD)
    useful = min(ceil_div(chunks, _AMAX_THREADS * _AMAX_CHUNKS), _AMAX_BLOCKS_A_UNIT * target.units)
    blocks = 4 * ceil_div(useful, 4)  # the cast reads their results in fours
    defines = (
        *_reading(problem, view, WIDEST_LOAD, _AMAX_THREADS, target),
        ("CHUNKS", _AMAX_CHUNKS),
    )
    spec = KernelSpec("amax", "amax.cu", defines, 2, (view.param(), U32, U32), _AMAX_THREADS)
    launch = Launch(spec, blocks, (*view.values(WIDEST_LOAD), blocks, problem.delayed))
    return Step(launch, ("x", "peaks"))


def flat_step(problem: CastProblem, view: View, rule: ScaleRule, target: Target) -> Step:
    defines = (
        *_reading(problem, view, WIDEST_LOAD, _CAST_THREADS, target),
        *encoding(problem.recipe.fmt.dtype, target),
        ("CHUNKS", _CAST_CHUNKS),
    )
    spec = KernelSpec("cast", "cast.cu", defines, 5, (view.param(), _SCALE_RULE), _CAST_THREADS)
    row_bytes = view.cols * view.layout.element_bytes
    blocks = ceil_div(row_bytes, _CAST_THREADS * _CAST_CHUNKS * WIDEST_LOAD)
    launch = Launch(spec, blocks, (*view.values(WIDEST_LOAD), *rule))
    return Step(launch, ("x", "q", _scale_source(problem), "q_scale", "amax"))


class Tiling(NamedTuple):
    """How both passes of the tile routine cut a problem."""

    views: tuple[View, ...]
    config: TileConfig
    exact: bool  # the tile divides aligned matrices
    scaling: str  # a class of tile_scaling.cuh
    renamed: Mapping[str, str]  # where the kernel's tensors are not the cast's of the same name
    qt_peaks: int


def tile_step(
    kernel: str, problem: CastProblem, tiling: Tiling, rule: ScaleRule, target: Target
) -> Step:
    """`kernel` is "measure" or "cast_transpose"."""
    config, view, threads = tiling.config, tiling.views[0], tiling.config.threads(target)
    casts = kernel == "cast_transpose"
    defines = (
        *_reading(problem, view, config.load_bytes, threads, target),
        # The first pass rounds nothing, so one form of it serves every encoding.
        *encoding(problem.recipe.fmt.dtype if casts else torch.float8_e4m3fn, target),
        *_tile_defines(config, tiling.exact),
        ("PROLOGUE", _prologue(problem)),
        ("SCALING", tiling.scaling),
        ("COLUMN_SUMS", int(casts and problem.recipe.fusion.kind == "dbias")),
    )
    if _needs_register_limit(problem, tiling):
        defines += _leaving_room(threads)
    views = view.param().fields * len(tiling.views)
    job = Param(f"{views}3q{_SCALE_RULE.fields}{_TILE_ORDER.fields}", 8)
    spec = KernelSpec(kernel, f"{kernel}.cu", defines, 0, (_TENSORS, job), threads)
    down, across, panel = _tile_order(view, config, target)
    values = (
        *(number for each in tiling.views for number in each.values(config.load_bytes)),
        *(problem.recipe.block or (0, 0)),
        *(tiling.qt_peaks, *rule, down, across, panel),
    )
    return Step(Launch(spec, down * across, values), _tensors(problem, tiling.renamed))


def rows_step(task: str, problem: CastProblem, view: View, rule: ScaleRule, target: Target) -> Step:
    """`task` is a Task of cast_rows.cu."""
    fusion, chunk = problem.recipe.fusion, WIDEST_LOAD // view.layout.element_bytes
    least_lanes = 128 // chunk if task == "kBySegment" else 1
    config = row_config(ceil_div(view.cols, chunk), fusion, least_lanes, target)
    resident = config.lanes * config.chunks * chunk >= view.cols
    # A block that holds a long row computes for a long time, with no load in flight.
    rows_ahead = target.units if fusion != PLAIN and resident and config.lanes > target.wave else 0
    fmt = torch.float8_e4m3fn if task == "kMeasure" else problem.recipe.fmt.dtype
    defines = (
        *_reading(problem, view, WIDEST_LOAD, config.threads, target),
        *encoding(fmt, target),
        ("PROLOGUE", _prologue(problem)),
        ("TASK", task),
        ("LANES", config.lanes),
        ("CHUNKS", config.chunks),
        ("RESIDENT", int(resident)),
        ("EXACT", int(view.is_aligned(WIDEST_LOAD) and view.cols % chunk == 0)),
    )
    if ("EXACT", 1) in defines:
        defines += _leaving_room(config.threads)
    if target.is_amd and task == "kMeasure":  # or it would load all of a norm's weights at once
        defines += (("WAVES_A_SIMD", 4),)
    params = (_TENSORS, view.param(), _SCALE_RULE, _EPS, _ROWS_AHEAD)
    spec = KernelSpec("cast_rows", "cast_rows.cu", defines, 0, params, config.threads)
    blocks = ceil_div(view.rows, config.threads // config.lanes)
    launch = Launch(spec, blocks, (*view.values(WIDEST_LOAD), *rule, fusion.eps, rows_ahead))
    return Step(launch, _tensors(problem, {}))


def transpose_step(rows: int, cols: int, target: Target) -> Step:
    view, config = Layout((rows, cols), (cols, 1), 1).as_matrix(), transpose_config(target)
    threads = config.threads(target)
    defines = (
        *reading("Byte", view, config.load_bytes, threads, target),
        *_tile_defines(config, config.divides(view, target)),
    )
    spec = KernelSpec("transpose", "transpose.cu", defines, 2, (view.param(), _TILE_ORDER), threads)
    down, across, panel = _tile_order(view, config, target)
    values = (*view.values(config.load_bytes), down, across, panel)
    return Step(Launch(spec, down * across, values), ("q", "qt"))


def sum_columns_step(rows: int, cols: int, dtype: torch.dtype, target: Target) -> Step:
    defines = (("OUTPUT", INPUT_KERNEL_NAMES[dtype]), ("WAVES", _SUM_THREADS // target.wave))
    spec = KernelSpec("sum_columns", "sum_columns.cu", defines, 2, (I64, I64), _SUM_THREADS)
    return Step(Launch(spec, ceil_div(cols, _SUM_COLUMNS), (rows, cols)), ("column_sums", "dbias"))


def encoding(dtype: torch.dtype, target: Target) -> Defines:
    return (
        ("ENCODING", ENCODINGS[dtype].kernel_name),
        ("NATIVE_FP8", int(target.converts_natively(dtype))),
    )


def _reading(
    problem: CastProblem, view: View, load_bytes: int, threads: int, target: Target
) -> Defines:
    return reading(INPUT_KERNEL_NAMES[problem.dtype], view, load_bytes, threads, target)


def _needs_register_limit(problem: CastProblem, tiling: Tiling) -> bool:
    """Tuned tiles were measured without one, and the largest patches would only spill."""
    fusion, config = problem.recipe.fusion, tiling.config
    if fusion == PLAIN and tiling.scaling == "ByTensor":
        return not tiling.exact and problem.dtype == torch.float32
    loaded_bytes = config.load_bytes * config.store_bytes * fusion.operands
    return tiling.exact and tiling.scaling != "ByBlock" and loaded_bytes <= 128


def _leaving_room(threads: int) -> Defines:
    """Keeps a thread to about 64 registers, so that several blocks overlap their waits."""
    return (("BLOCKS_A_UNIT", 1024 // threads),)


def _tile_defines(config: TileConfig, exact: bool) -> Defines:
    return (
        ("STORE_BYTES", config.store_bytes),
        ("TILE_COLS", config.tile_cols),
        ("EXACT", int(exact)),
    )


def _tile_order(view: View, config: TileConfig, target: Target) -> tuple[int, int, int]:
    down = ceil_div(view.rows, config.tile_rows(view.layout.element_bytes, target))
    across = ceil_div(view.cols, config.tile_cols)
    return down, across, min(config.panel, across)


def _prologue(problem: CastProblem) -> str:
    kind, act, *_ = problem.recipe.fusion
    if problem.weight_dtype:
        weight = INPUT_KERNEL_NAMES[problem.weight_dtype]
        return f"Norm<{int(kind == 'layer')},{weight},{int(problem.has_bias)}>"
    if kind == "plain" or (kind == "dbias" and act is None):
        return "Plain"
    template = {"dbias": "ActGradient", "glu": "Glu", "dglu": "GluGradient"}[kind]
    return f"{template}<{ACTIVATIONS[act]}>"


def _scale_source(problem: CastProblem) -> str:
    return "peaks" if problem.measured else "scale"


def _tensors(problem: CastProblem, renamed: Mapping[str, str]) -> tuple[str, ...]:
    names = {"scale_source": _scale_source(problem), **renamed}
    if problem.recipe.fusion.apart:
        names["weight"] = "up"  # they share a field
    return tuple(names.get(name, name) for name in TENSORS)
