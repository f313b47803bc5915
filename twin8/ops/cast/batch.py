"""The op behind `multi_cast_transpose`: the tile routine over many matrices, in few launches.

Its results lie in three allocations, since one each would cost more than casting a small matrix.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from twin8.backends.interface import KernelSpec
from twin8.common.formats import Format, resolve_format
from twin8.common.target import Target, computes_in_fnuz
from twin8.common.tensor import Block, ceil_div
from twin8.ops import checks
from twin8.ops.cast import launches, plan, reference
from twin8.ops.cast.cases import EVEN, GIVEN_SCALE, RAGGED
from twin8.ops.cast.op import FORMAT_SCHEMA
from twin8.ops.cast.problem import Operands, Recipe, Results
from twin8.runtime.buffers import dense_strides
from twin8.runtime.conformance import Case, exact, noise
from twin8.runtime.op import Op
from twin8.runtime.plan import Call, Launch, Steps, launch
from twin8.runtime.symbols import example

_ROUTINES = {"measure": "measure_tile", "cast_transpose": "cast_tile"}
_MOST_JOBS, _BEYOND_THE_GRID = 64, 2**32 - 1
_JOB_BYTES, _ROW_DIM_BYTES = 196, 16  # of `Batch` in tile_routine.cuh
_ALIGNMENT = 32  # in bytes: a memory sector, and enough for any vector access

Run = tuple[tuple[int, ...], tuple[int, ...], int]  # the shape, strides and start of a stack


def runs_of(recipe: Recipe, shapes: Sequence[Sequence[int]]) -> tuple[tuple[Run, ...], ...]:
    """In the buffers of q, qt and the scales: the neighbours of one shape, each as a stack.

    The scales are every q's, and then every qt's that is not its q's own.
    """
    q, q_scale, qt, qt_scale, *_ = zip(*map(recipe.result_shapes, shapes), strict=True)
    scales = q_scale + qt_scale * bool(recipe.block)
    return _runs(q, _ALIGNMENT), _runs(qt, _ALIGNMENT), _runs(scales, _ALIGNMENT // 4)


def _runs(shapes: Sequence[Any], step: int) -> tuple[Run, ...]:
    runs: list[Run] = []
    end = 0
    for shape in shapes:
        size = ceil_div(math.prod(shape), step) * step
        # Comparing would make torch.compile fix the sizes.
        if runs and not torch.compiler.is_compiling() and runs[-1][0][1:] == shape:
            runs[-1] = (runs[-1][0][0] + 1, *shape), *runs[-1][1:]
        else:
            runs.append(((1, *shape), (size, *dense_strides(shape)), end))
        end = end + size
    return tuple(runs)


def views_of(buffers: Sequence[Any], runs: Sequence[Sequence[Run]]) -> list[tuple[Any, ...]]:
    qs, qts, scales = (
        [view for run in own for view in buffer.as_strided(*run).unbind()]
        for buffer, own in zip(buffers, runs, strict=True)
    )
    return [*zip(qs, scales, qts, scales[-len(qs) :], strict=False)]


def _results(xs: list[Any], dtype: torch.dtype, limit: float, block: Block, *_: Any) -> Any:
    runs = runs_of(Recipe(Format(dtype, limit), tuple(block)), [x.shape for x in xs])
    sizes = (start + shape[0] * strides[0] for *_, (shape, strides, start) in runs)
    dtypes = dtype, dtype, torch.float32
    return tuple(xs[0].new_empty((n,), dtype=each) for n, each in zip(sizes, dtypes, strict=True))


def _parts(buffers: Any, xs: Any, dtype: Any, limit: float, block: Block, *state: Any) -> Any:
    """The recipe, and each matrix's operands and results."""
    recipe, (scales, amaxes) = Recipe(Format(dtype, limit), tuple(block)), state
    checks.check_apart(amaxes, scales)
    places = views_of(buffers, runs_of(recipe, [tuple(map(int, x.shape)) for x in xs]))
    results = (Results(*each[: 4 if block else 3]) for each in places)
    operands = itertools.starmap(Operands, itertools.zip_longest(xs, scales, amaxes))
    return recipe, list(zip(operands, results, strict=True))


def _reference(*arguments: Any) -> Any:
    buffers = _results(*arguments)
    for each in buffers:
        each.view(torch.uint8).zero_()
    recipe, parts = _parts(buffers, *arguments)
    for operands, places in parts:
        for place, result in zip(places, reference.cast(recipe, operands), strict=True):
            if result is not None:
                place.copy_(result)
    return buffers


def _plan(target: Target, buffers: Any, *arguments: Any) -> Steps:
    recipe, parts = _parts(buffers, *arguments)
    casts = [launches.Cast(recipe, given, made, target) for given, made in parts]
    for cast in casts:
        if not cast.operands.x.numel():
            tensors = *cast.operands[:2], *cast.results[:4]
            yield Call(_fill_empty, ((*recipe.fmt,), recipe.block, *tensors))
    tilings = [(cast, plan.tiling_of(cast)) for cast in casts if cast.operands.x.numel()]
    counts = [plan.peak_count(*each) for each in tilings]
    starts = [0, *itertools.accumulate(ceil_div(count, 8) * 8 for count in counts)]
    if starts[-1]:
        peaks = buffers[2].new_empty((starts[-1],))
        yield launches.clear(peaks, Operands(peaks), target)
    by_kernel: dict[KernelSpec, list[Launch]] = {}
    for (cast, tiling), start, count in zip(tilings, starts, counts, strict=False):
        if count:
            own = peaks.narrow(0, start, count)
            cast = cast._replace(peaks=own, partials=0 if recipe.block else count)
        for step in plan.tiled(cast, tiling):
            by_kernel.setdefault(step.spec, []).append(step)
    for spec in sorted(by_kernel, key=lambda spec: spec.name != "measure"):
        yield from _batches(by_kernel[spec], target)
    fmt, measured = Format(recipe.fmt.dtype, example(recipe.fmt.max)), not arguments[4]
    for dtype in {cast.operands.x.dtype for cast in casts}:
        yield Case(_Matrices(dtype, fmt, recipe.block, measured), _outside_gaps)


def _fill_empty(fmt: Any, block: Block, x: Any, scale: Any, *places: Any) -> None:
    """A matrix without elements still has scales."""
    results = reference.cast(Recipe(Format(*fmt), block), Operands(x, scale))
    for place, result in zip(places[1::2], results[1:4:2], strict=True):
        if result is not None:
            place.copy_(result)


def _batches(jobs: list[Launch], target: Target) -> Iterator[Launch]:
    single = jobs[0].spec
    job_bytes = _JOB_BYTES + _ROW_DIM_BYTES * int(dict(single.defines)["ROW_DIMS"])
    capacity = min(_MOST_JOBS, 2 ** int(math.log2(target.argument_bytes // job_bytes)))
    defines = dict(single.defines, ROUTINE=_ROUTINES[single.name], MOST_JOBS=capacity)
    for first in range(0, len(jobs), capacity):
        these = jobs[first : first + capacity]
        *firsts, blocks = itertools.accumulate((job.grid[0] for job in these), initial=0)
        unused = capacity - len(these)
        batch = {
            "tensors": [job.arguments["t"] for job in these] + [None] * unused,
            "jobs": [job.arguments["job"] for job in these] + [None] * unused,
            "first_block": firsts + [_BEYOND_THE_GRID] * unused,
        }
        yield launch(target, "cast/batch.cu", blocks, single.threads, defines, {"all": batch})


class _Matrices(NamedTuple):
    dtype: torch.dtype
    fmt: Format
    block: Block
    measured: bool = True

    def __call__(self) -> tuple[Any, ...]:
        shapes = [RAGGED, EVEN, (1, 43), (128, 256)]
        xs = [noise(*shape, seed=i).to(self.dtype) for i, shape in enumerate(shapes)]
        amaxes = [x.new_zeros((), dtype=torch.float32) for x in xs]
        scales = [amax + GIVEN_SCALE * i for i, amax in enumerate(amaxes, 1) if not self.measured]
        return xs, *self.fmt, self.block, scales, amaxes


def _outside_gaps(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    """The gaps between results hold zeros in the reference's buffers, and anything in others."""
    return exact(got, want) & (want != 0)


def _cases(target: Target) -> Iterator[Case]:
    e4m3, e5m2 = (resolve_format(name, computes_in_fnuz(target.arch)) for name in ("e4m3", "e5m2"))
    yield Case(_Matrices(torch.bfloat16, e4m3, ()), _outside_gaps)
    yield Case(_Matrices(torch.float32, e5m2, (1, 128)), _outside_gaps)


multi_cast_transpose = Op(
    f"multi_cast_transpose(Tensor[] xs, {FORMAT_SCHEMA}, Tensor[] scales, Tensor(a!)[] amaxes) "
    "-> (Tensor, Tensor, Tensor)",
    results=_results,
    plan=_plan,
    reference=_reference,
    cases=_cases,
)
