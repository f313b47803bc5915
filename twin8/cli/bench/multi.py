"""The benchmark of `multi_cast_transpose`: wall time, since the host's share is what it saves."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import twin8
from twin8.cli.bench.rows import difference_from_reference
from twin8.cli.console import format_table
from twin8.cli.timing import cold_copies
from twin8.common.errors import KernelError
from twin8.ops.cast.problem import Operands, Recipe

Tensor = torch.Tensor

_COUNT, _SHAPE = 64, (768, 768)


def measure(where: torch.device) -> tuple[dict[str, Any], str]:
    stack = torch.randn(_COUNT, *_SHAPE, dtype=torch.bfloat16, device=where)
    lists = [list(each) for each in cold_copies(stack)]
    rows = [_measure(lists, given, where) for given in (False, True)]
    header = (f"{_COUNT} matrices of {_SHAPE[0]}x{_SHAPE[1]}", "multi us", "loop us", "vs loop")
    cells = [
        (row["name"], *(f"{us:.0f}" for us in times), f"{times[1] / times[0]:.2f}x")
        for row in rows
        for times in [tuple(row["us"].values())]
    ]
    note = "Wall time, from the call until the device has finished. Results were checked first."
    return {"results": rows}, f"{format_table(header, cells)}\n{note}"


def _measure(lists: list[list[Tensor]], given: bool, where: torch.device) -> dict[str, Any]:
    scales = [torch.full((), 0.02, device=where) for _ in range(_COUNT)] if given else None
    amaxes = [torch.zeros((), device=where) for _ in range(_COUNT)] if given else None
    states = [(scales[i], amaxes[i]) if scales and amaxes else (None, None) for i in range(_COUNT)]

    def multi(xs: list[Tensor]) -> list[Any]:
        return twin8.multi_cast_transpose(xs, scale=scales, amax=amaxes)

    def loop(xs: list[Tensor]) -> list[Any]:
        each = zip(xs, states, strict=True)
        return [twin8.cast_transpose(x, scale=scale, amax=amax) for x, (scale, amax) in each]

    recipe = Recipe(twin8.get_format("e4m3", where))
    for x, state, pair in zip(lists[0], states, multi(lists[0]), strict=True):
        if fault := difference_from_reference(pair, recipe, Operands(x, *state)):
            raise KernelError(f"wrong result for multi_cast_transpose: {fault}")
    turns = [
        [
            _wall_time(call, lists[(2 * turn + n) % len(lists)])
            for n, call in enumerate((multi, loop))
        ]
        for turn in range(41 if where.type == "cuda" else 3)
    ]
    medians = (round(statistics.median(times), 1) for times in zip(*turns, strict=True))
    name = "given scale and amax" if given else "measured scale"
    return {"name": name, "us": dict(zip(("twin8", "loop"), medians, strict=True))}


def _wall_time(call: Callable[[list[Tensor]], object], xs: list[Tensor]) -> float:
    finish: Callable[[], None] = torch.cuda.synchronize if xs[0].is_cuda else lambda: None
    finish()
    start = time.perf_counter()
    call(xs)
    finish()
    return (time.perf_counter() - start) * 1e6
