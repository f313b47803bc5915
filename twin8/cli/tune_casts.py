"""Measures the tiles of the cast-transpose, for `twin8 tune`."""

import functools
import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from twin8.backends.devices import compiler_for
from twin8.backends.launcher import Device
from twin8.cli.console import (
    build_all,
    progress,
)
from twin8.cli.timing import cold_copies, time_in_turns
from twin8.common.errors import KernelError
from twin8.common.formats import resolve_format
from twin8.common.target import Target, computes_in_fnuz
from twin8.ops import tuning
from twin8.ops.cast import cases, reference
from twin8.ops.cast.op import layer_cast
from twin8.ops.cast.problem import Operands, Recipe, Results
from twin8.ops.tiles import TileConfig
from twin8.ops.views import layout_of
from twin8.runtime import conformance

Shape = tuple[int, int]
Times = Mapping[TileConfig, float]

# By the least elements an SM or CU, the shapes that stand for tensors of that size.
_SIZE_CLASSES: dict[int, tuple[Shape, ...]] = {
    2**19: ((16384, 8192), (8192, 28672), (28672, 4096)),
    2**15: ((2048, 12288), (256, 65536), (65536, 128), (4096, 4096)),
    0: ((768, 1024), (1024, 2048)),
}
DTYPES = (torch.bfloat16, torch.float32)  # fp16 moves as bf16 does
_PANELS = (4, 1024)
_MOST_TILES_A_CLASS = 3
_MOST_REGISTERS = 128  # beyond that, too few waves are resident to hide the wait for memory


def measure(
    device: Device, where: torch.device, source: str, dtypes: Sequence[torch.dtype] = DTYPES
) -> list[tuning.Entry]:
    entries, target = [], device.target
    for dtype in dtypes:
        configs = _verified(candidates(dtype.itemsize, target), dtype, device, where)
        for least, shapes in progress(_SIZE_CLASSES.items(), f"timing {dtype}"):
            times = [_times(configs, shape, dtype, device, where) for shape in shapes]
            winners = choose(times, dtype.itemsize, target)
            entries += [tuning.Entry(dtype.itemsize, least, config, source) for config in winners]
    return entries


def candidates(input_bytes: int, target: Target) -> list[TileConfig]:
    grid = itertools.product((8, 16), (4, 8, 16), (128, 256, 512, 1024), (64, 128, 256))
    configs = (TileConfig(load, store, n // target.wave, cols, 1) for load, store, n, cols in grid)
    return [
        config
        for config in configs
        if not config.fault(input_bytes, target)
        and 64 <= config.tile_rows(input_bytes, target) <= 256
    ]


def choose(times: Sequence[Times], input_bytes: int, target: Target) -> list[TileConfig]:
    """The fastest configuration over some shapes, then the fastest for what it does not divide."""

    def slowdown(config: TileConfig) -> float:
        return statistics.geometric_mean(t[config] / min(t.values()) for t in times if config in t)

    def divides(first: TileConfig, second: TileConfig) -> bool:
        rows = (config.tile_rows(input_bytes, target) for config in (first, second))
        return next(rows) <= next(rows) and first.tile_cols <= second.tile_cols

    winners: list[TileConfig] = []
    for config in sorted({config: None for t in times for config in t}, key=slowdown):
        if not any(divides(winner, config) for winner in winners):
            winners.append(config)
    return winners[:_MOST_TILES_A_CLASS]


def _verified(
    configs: list[TileConfig], dtype: torch.dtype, device: Device, where: torch.device
) -> list[TileConfig]:
    target = device.target
    fmt = resolve_format("e4m3", computes_in_fnuz(target.arch))
    inputs = cases.Inputs(dtype, Recipe(fmt), measured=False)
    of_config = {config: cases.with_tile(inputs, config, target).case() for config in configs}
    specs = {
        c: conformance.kernels_of(layer_cast, case, target)[-1] for c, case in of_config.items()
    }
    codes, compiler = build_all(specs.values(), target, device.compiler), compiler_for(target)
    verified = []
    for config, case in of_config.items():
        registers, _, spill_bytes = compiler.resources(codes[specs[config]])
        if spill_bytes or registers > _MOST_REGISTERS:
            continue
        if fault := conformance.mismatch(layer_cast, case, device, where):
            raise KernelError(
                f"{case.arguments}: {fault}. Nothing was written; run `twin8 selftest`."
            )
        verified += [config._replace(panel=panel) for panel in _PANELS]
    return verified


def _times(
    configs: list[TileConfig], shape: Shape, dtype: torch.dtype, device: Device, where: torch.device
) -> Times:
    fmt = resolve_format("e4m3", computes_in_fnuz(device.target.arch))
    inputs = cold_copies(torch.randn(shape, dtype=dtype, device=where))
    scale, amax = torch.full((), 0.02, device=where), torch.zeros((), device=where)
    expected = Results(*reference.cast(Recipe(fmt), Operands(inputs[0], scale, amax)))._asdict()

    def cast(config: TileConfig, x: torch.Tensor) -> Any:
        plain = None, None, None, None, "plain", None, None, True, None
        unused = False, None, None, None, 0, None, None, None, 0
        return layer_cast(x, *plain, fmt.dtype, True, (), scale, amax, False, config, *unused)

    contenders, view = {}, layout_of(inputs[0]).as_matrix()
    for config in configs:
        if not config.suits(view, shape[0]) or shape[0] < config.tile_rows(
            dtype.itemsize, device.target
        ):
            continue
        results = Results(*cast(config, inputs[0]))._asdict()
        if fault := conformance.first_difference(results, expected):
            raise KernelError(f"{config} at {list(shape)}: {fault}. Nothing was written.")
        for result in (each for each in results.values() if each is not None and each.ndim):
            result.view(torch.uint8).zero_()  # the next candidate gets this memory
        contenders[config] = (functools.partial(cast, config), inputs)
    return time_in_turns(contenders, rounds=5)
