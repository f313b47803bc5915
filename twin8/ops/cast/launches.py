"""Each kernel of a cast as a launch: its compile-time parameters, its grid and its arguments."""

from typing import Any, NamedTuple

import torch

from twin8.common.formats import ENCODINGS, INPUT_KERNEL_NAMES, given_scale_factor
from twin8.common.target import Target
from twin8.common.tensor import ceil_div
from twin8.ops.activation import ACTIVATIONS
from twin8.ops.cast.problem import PLAIN, Operands, Recipe, Results
from twin8.ops.tiles import TileConfig, row_config, transpose_config
from twin8.ops.views import WIDEST_LOAD, View, layout_of
from twin8.runtime.plan import Launch, launch

Defines = dict[str, int | str]

# For the kernels without tiles. Chunks are the loads that a thread keeps in flight.
_CAST_THREADS, _CAST_CHUNKS = 512, 4
_AMAX_THREADS, _AMAX_CHUNKS, _AMAX_BLOCKS_PER_SM = 512, 8, 2
_SUM_THREADS, _SUM_COLUMNS = 512, 16
_CLEAR_THREADS = 256


class Cast(NamedTuple):
    """A cast that is being planned, with the scratch buffers that it has so far."""

    recipe: Recipe
    operands: Operands
    results: Results
    target: Target
    peaks: Any = None  # the maxima of a first pass
    partials: int = 0  # how many of those are parts of one tensor's maximum
    statistics: Any = None  # of each row, for a norm
    column_sums: Any = None  # of each row of tiles

    @property
    def is_delayed(self) -> bool:
        """The GPU then chooses between a given scale and a measured one."""
        return self.operands.history is not None

    @property
    def is_measured(self) -> bool:
        return self.operands.scale is None or self.is_delayed


class Tiling(NamedTuple):
    """How both passes of the tile routine cut a problem."""

    views: tuple[View, ...]
    config: TileConfig
    exact: bool  # see `TileConfig.suits`
    scaling: str = ""  # a class of tile_scaling.cuh
    is_flipped: bool = False  # the kernel reads x.T, so its q is the cast's qt


def clear(peaks: Any, operands: Operands, target: Target) -> Launch:
    count, scale, history = peaks.numel(), operands.scale, operands.history
    arguments = {"peaks": peaks, "scale": scale, "history": history, "count": count}
    blocks = ceil_div(count, _CLEAR_THREADS)
    return launch(target, "cast/clear.cu", blocks, _CLEAR_THREADS, {}, arguments)


def amax_blocks(view: View, target: Target) -> int:
    chunks = view.rows * ceil_div(view.cols * view.layout.element_bytes, WIDEST_LOAD)
    resident = _AMAX_BLOCKS_PER_SM * target.multiprocessors
    useful = min(ceil_div(chunks, _AMAX_THREADS * _AMAX_CHUNKS), resident)
    return 4 * ceil_div(useful, 4)  # the cast reads their results in fours


def amax(cast: Cast, view: View) -> Launch:
    """Leaves one partial maximum a block."""
    defines = {**_reading(cast, view, WIDEST_LOAD), "CHUNKS": _AMAX_CHUNKS}
    arguments = {"x": cast.operands.x, "partials": cast.peaks, "view": view.argument(WIDEST_LOAD)}
    arguments |= {"blocks": cast.partials, "delayed": cast.is_delayed}
    return launch(cast.target, "cast/amax.cu", cast.partials, _AMAX_THREADS, defines, arguments)


def flat(cast: Cast, view: View) -> Launch:
    (x, scale, amax, *_), (q, q_scale, *_), target = cast.operands, cast.results, cast.target
    defines = _reading(cast, view, WIDEST_LOAD) | encoding(q.dtype, target)
    arguments = {"x": x, "q": q, "scale_source": cast.peaks or scale, "scale_out": q_scale}
    arguments |= {"amax": amax, "view": view.argument(WIDEST_LOAD), "rule": _scale_rule(cast)}
    blocks = ceil_div(view.cols, _CAST_THREADS * _CAST_CHUNKS * WIDEST_LOAD // x.itemsize)
    defines["CHUNKS"] = _CAST_CHUNKS
    return launch(target, "cast/cast.cu", blocks, _CAST_THREADS, defines, arguments)


def by_tiles(kernel: str, cast: Cast, tiling: Tiling) -> Launch:
    """`kernel` is "measure" or "cast_transpose"."""
    config, target = tiling.config, cast.target
    casts = kernel == "cast_transpose" and cast.recipe.is_scaled
    defines = {
        **_reading(cast, tiling.views[0], config.load_bytes),
        # The first pass rounds nothing, so one form of it serves every encoding.
        **encoding(cast.recipe.fmt.dtype if casts else torch.float8_e4m3fn, target),
        **_tile_defines(tiling),
        "PROLOGUE": _prologue(cast),
        "SCALING": tiling.scaling,
        **({"SCALES_BY_COLUMN": 1} if cast.recipe.has_scales_by_column else {}),
        "COLUMN_SUMS": cast.column_sums is not None,
        **(_leaving_room(config.threads(target)) if _limits_registers(cast, tiling) else {}),
    }
    tensors, order = _tensors(cast, tiling.is_flipped), tile_order(cast, tiling)
    job = {
        "views": [view.argument(config.load_bytes) for view in tiling.views],
        **dict(zip(("block_rows", "block_cols"), cast.recipe.block or (0, 0), strict=True)),
        "qt_peaks": tensors["q_scale"].numel() if tensors["q_scale"] else 0,
        "qt_pitch": pitch_of(cast, tiling),
        "rule": _scale_rule(cast),
        "order": order,
    }
    blocks, arguments = order["down"] * order["across"], {"t": tensors, "job": job}
    return launch(target, f"cast/{kernel}.cu", blocks, config.threads(target), defines, arguments)


def by_rows(task: str, cast: Cast, view: View) -> Launch:
    """`task` is a Task of cast_rows.cu."""
    fusion, target, chunk = cast.recipe.fusion, cast.target, WIDEST_LOAD // cast.operands.x.itemsize
    # Also for kMeasure, so that a norm sums in one order with and without the transpose.
    cols, least_lanes = int(view.cols), 128 // chunk if cast.recipe.block == (1, 128) else 1
    config = row_config(ceil_div(cols, chunk), fusion.operands, fusion.is_norm, least_lanes, target)
    resident = config.lanes * config.chunks * chunk >= cols
    exact = view.is_aligned(WIDEST_LOAD) and cols % chunk == 0
    dtype, casts = cast.recipe.fmt.dtype, task not in ("kMeasure", "kUnscaled")
    defines: dict[str, Any] = {
        **_reading(cast, view, WIDEST_LOAD),
        **encoding(dtype if casts else torch.float8_e4m3fn, target),
        **({"OUTPUT": INPUT_KERNEL_NAMES[dtype]} if task == "kUnscaled" else {}),
        **{"PROLOGUE": _prologue(cast), "TASK": task, "RESIDENT": resident, "EXACT": exact},
        **{"LANES": config.lanes, "CHUNKS": config.chunks},
        **(_leaving_room(config.threads) if exact else {}),
    }
    if branch := cast.operands.branch:
        defines["BRANCH"] = INPUT_KERNEL_NAMES[branch.dtype]
    if target.is_amd and task == "kMeasure":  # or it would load all of a norm's weights at once
        defines["WAVES_PER_SIMD"] = 4
    # A block that holds a long row computes for a long time, with no load in flight.
    prefetches = fusion != PLAIN and resident and config.lanes > target.wave
    rows_ahead = target.multiprocessors if prefetches else 0
    rule = _scale_rule(cast) | {"follows": cast.peaks is not None and not cast.results.sum}
    arguments = {"t": _tensors(cast), "view": view.argument(WIDEST_LOAD), "eps": fusion.eps}
    residual = {"branch": branch, "sum": cast.results.sum}
    arguments |= {"residual": residual, "rule": rule, "rows_ahead": rows_ahead}
    blocks = ceil_div(view.rows, config.threads // config.lanes)
    return launch(target, "cast/cast_rows.cu", blocks, config.threads, defines, arguments)


def transpose(q: Any, qt: Any, target: Target) -> Launch:
    view, config, pitch = layout_of(q).as_matrix(), transpose_config(target), qt.shape[1]
    tiling = Tiling((view,), config, config.suits(view, pitch))
    defines = view.defines("Byte", config.load_bytes) | _tile_defines(tiling)
    order = config.order(view, pitch, target)
    arguments = {"q": q, "qt": qt, "view": view.argument(config.load_bytes), "qt_pitch": pitch}
    arguments["order"], blocks = order, order["down"] * order["across"]
    return launch(target, "cast/transpose.cu", blocks, config.threads(target), defines, arguments)


def sum_columns(partials: Any, out: Any, target: Target) -> Launch:
    rows, cols = partials.shape
    arguments = {"partials": partials, "out": out, "rows": rows, "cols": cols}
    blocks, defines = ceil_div(cols, _SUM_COLUMNS), {"OUTPUT": INPUT_KERNEL_NAMES[out.dtype]}
    return launch(target, "cast/sum_columns.cu", blocks, _SUM_THREADS, defines, arguments)


def pitch_of(cast: Cast, tiling: Tiling) -> int:
    """Of the kernel's transposed output, or 0 if it has none."""
    if tiling.is_flipped:
        return tiling.views[0].rows
    return cast.results.qt.shape[1] if cast.results.qt else 0


def tile_order(cast: Cast, tiling: Tiling) -> dict[str, int]:
    return tiling.config.order(tiling.views[0], pitch_of(cast, tiling), cast.target)


def encoding(dtype: torch.dtype, target: Target) -> Defines:
    return {"ENCODING": ENCODINGS[dtype].kernel_name, "NATIVE_FP8": target.converts_natively(dtype)}


def _reading(cast: Cast, view: View, load_bytes: int) -> Defines:
    return view.defines(INPUT_KERNEL_NAMES[cast.operands.x.dtype], load_bytes)


def _scale_rule(cast: Cast) -> dict[str, Any]:
    # A sum is written by this call, so no kernel may load it before its PDL wait.
    fmt, follows = cast.recipe.fmt, bool(cast.peaks or cast.statistics) and not cast.results.sum
    scales = {"max": fmt.max, "given_factor": cast.recipe.is_scaled and given_scale_factor(fmt)}
    return scales | {"partial_count": cast.partials, "follows": follows, "delayed": cast.is_delayed}


def _limits_registers(cast: Cast, tiling: Tiling) -> bool:
    """Tuned tiles were measured without a limit, and the largest patches would only spill."""
    fusion, config = cast.recipe.fusion, tiling.config
    if fusion == PLAIN and tiling.scaling == "ByTensor":
        return not tiling.exact and cast.operands.x.dtype == torch.float32
    loaded_bytes = config.load_bytes * config.store_bytes * fusion.operands
    return tiling.exact and tiling.scaling != "ByBlock" and loaded_bytes <= 128


def _leaving_room(threads: int) -> Defines:
    """Keeps a thread to about 64 registers, so that several blocks overlap their waits."""
    return {"BLOCKS_PER_SM": 1024 // threads}


def _tile_defines(tiling: Tiling) -> Defines:
    _, store_bytes, _, tile_cols, _ = tiling.config
    return {"STORE_BYTES": store_bytes, "TILE_COLS": tile_cols, "EXACT": tiling.exact}


def _prologue(cast: Cast) -> str:
    (kind, act, *_), weight = cast.recipe.fusion, cast.operands.weight
    if weight is not None:
        flags = f"{int(cast.operands.bias is not None)}{',1' * cast.recipe.fusion.zero_centred}"
        return f"Norm<{int(kind == 'layer')},{INPUT_KERNEL_NAMES[weight.dtype]},{flags}>"
    if kind == "weighted_gather":
        return "WeightedRows"
    if kind in ("plain", "gather") or (kind == "dbias" and act is None):
        return "Plain"
    template = {"dbias": "ActGradient", "glu": "Glu", "dglu": "GluGradient"}[kind]
    return f"{template}<{ACTIVATIONS[act]}>"


def _tensors(cast: Cast, is_flipped: bool = False) -> dict[str, Any]:
    x, scale, amax, act_input, weight, bias, up, *_, factors = cast.operands
    q, q_scale, qt, qt_scale, *_ = cast.results
    if is_flipped:
        q, qt = qt, q
        q_scale, qt_scale = (qt_scale, q_scale) if cast.recipe.block else (q_scale, None)
    inputs = {"x": x, "act_input": act_input, "weight": weight or up, "amax": amax}
    inputs["bias"] = bias or factors
    scratch = {"statistics": cast.statistics, "column_sums": cast.column_sums}
    outputs = {"q": q, "qt": qt, "q_scale": q_scale, "qt_scale": qt_scale}
    return inputs | scratch | outputs | {"scale_source": cast.peaks or scale}
