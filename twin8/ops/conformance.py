"""Small cases that hold each kernel against the reference.

The self-test, the tuner, the check at first use and `twin8 compile` all draw on them.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from twin8.backends.interface import KernelSpec
from twin8.backends.launcher import Device
from twin8.common.errors import REFERENCE_HINT, KernelError
from twin8.common.formats import (
    ENCODINGS,
    INPUT_KERNEL_NAMES,
    PORTABLE_FORMATS,
    Format,
    dtype_name,
    resolve_format,
)
from twin8.common.target import Target, computes_in_fnuz
from twin8.ops import tuning
from twin8.ops.cast_launch import PreparedCast, problem_of
from twin8.ops.cast_plan import CastPlan, CastProblem, plan
from twin8.ops.reference import cast as reference
from twin8.ops.tiles import TileConfig

Tensor = torch.Tensor

_RAGGED_SHAPE = (131, 197)
_GIVEN_SCALE = 0.013
_SPECIAL_VALUES = (0.0, -0.0, -1e-7, 6e4, -6e4, float("inf"), -float("inf"), float("nan"))


class Case(NamedTuple):
    dtype: torch.dtype
    fmt: Format
    measured: bool
    transpose: bool
    tile: TileConfig | None = None  # None for a ragged shape
    sliced: bool = False

    @property
    def family(self) -> str:
        kernel = "cast_transpose" if self.transpose or self.sliced else "cast"
        return f"amax + {kernel}" if self.measured else kernel

    def __str__(self) -> str:
        shape = self.tile or ("sliced" if self.sliced else "ragged")
        return f"{self.family}, {dtype_name(self.dtype)} to {dtype_name(self.fmt.dtype)}, {shape}"

    def input(self, target: Target, where: torch.device) -> Tensor:
        """Values over many binades. With a given scale, also those that no format can hold."""
        rows, cols = _RAGGED_SHAPE
        if self.tile:
            rows = 3 * self.tile.tile_rows(self.dtype.itemsize, target)
            cols = 2 * self.tile.tile_cols
        seeded = torch.Generator().manual_seed(8)
        noise = torch.randn(2, rows * cols, generator=seeded, dtype=torch.float32, device="cpu")
        values = noise[0] * (2 * noise[1]).exp2()
        if not self.measured:
            values[1000 : 1000 + len(_SPECIAL_VALUES)] = values.new_tensor(_SPECIAL_VALUES)
        x = values.to(self.dtype).view(rows, cols).to(where)
        return x[1:].view(5, -1, cols)[:, 1:, 1:-2] if self.sliced else x

    def table(self) -> tuning.Table:
        return tuning.forced(self.dtype.itemsize, self.tile)


def cases(target: Target, table: tuning.Table) -> Iterator[Case]:
    """Every input dtype, encoding and configuration, with both kinds of scale."""
    portable = [resolve_format(name, computes_in_fnuz(target.arch)) for name in PORTABLE_FORMATS]
    formats = dict.fromkeys([*portable, *(resolve_format(dtype, False) for dtype in ENCODINGS)])
    for dtype, fmt, measured in itertools.product(INPUT_KERNEL_NAMES, formats, (False, True)):
        yield Case(dtype, fmt, measured, transpose=False)
        if fmt in portable:
            yield Case(dtype, fmt, measured, transpose=False, sliced=True)
        for tile in (None, *dict.fromkeys(table.configs(dtype.itemsize, float("inf")))):
            yield Case(dtype, fmt, measured, transpose=True, tile=tile)


def kernels_of(case: Case, target: Target) -> list[KernelSpec]:
    x = case.input(target, torch.device("cpu"))
    planned = plan(problem_of(x, case.fmt, case.measured, case.transpose), target, case.table())
    return [launch.spec for launch in planned.launches]


def mismatch(case: Case, device: Device, where: torch.device) -> str | None:
    """How the kernels' results differ from the reference's on the CPU, or None."""
    x = case.input(device.target, where)
    scale = None if case.measured else x.new_full((), _GIVEN_SCALE, dtype=torch.float32)
    amax = x.new_zeros((), dtype=torch.float32)
    expected_amax = amax.to("cpu", copy=True)
    problem = problem_of(x, case.fmt, case.measured, case.transpose)
    results = PreparedCast(device, problem, case.table())(x, scale, amax)
    run_reference = reference.cast_transpose if case.transpose else reference.quantize
    expected = run_reference(
        x.cpu(), case.fmt, None if scale is None else scale.cpu(), expected_amax
    )
    names = ("q", "qt", "scale", "amax") if case.transpose else ("q", "scale", "amax")
    return first_difference(names, (*results, amax), (*expected, expected_amax))


def first_difference(
    names: Sequence[str], results: Sequence[Tensor], expected: Sequence[Tensor]
) -> str | None:
    """FP8 tensors must agree in every bit; others in value, where NaN equals NaN."""
    for name, got, want in zip(names, results, expected, strict=True):
        got = got.to(want.device)
        if got.dtype in ENCODINGS:
            got, want = got.view(torch.uint8), want.view(torch.uint8)
        wrong = (got != want) & ~(got.isnan() & want.isnan())
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            return (
                f"{int(wrong.sum())} of {wrong.numel()} elements of {name} differ; at {list(at)} "
                f"it has {got[at].item()} for {want[at].item()}"
            )
    return None


def case_like(problem: CastProblem, planned: CastPlan) -> Case:
    """A small case for the kernels that this plan runs."""
    tile = planned.tile if planned.exact else None
    sliced = not tile and len(problem.layout.as_matrix().row_dims) > 1
    return Case(problem.dtype, problem.fmt, problem.measured, bool(planned.tile), tile, sliced)


def passes_first_use(device: Device, where: torch.device, case: Case) -> bool:
    """Checks kernels on untested hardware. False if that must wait, during a graph capture."""
    if not device.target.is_unproven:
        return True
    if _is_capturing(where):
        return False
    _check_once(device, where, case)
    return True


@functools.cache
def _check_once(device: Device, where: torch.device, case: Case) -> None:
    """A pass is remembered. A failure is not, so it stops every later call too."""
    if fault := mismatch(case, device, where):
        raise KernelError(
            f"twin8's kernels failed their first check on {device.target.card} "
            f"({device.target.arch}): {case}: {fault}. {REFERENCE_HINT} Please report this with "
            "the output of `twin8 selftest`."
        )


def _is_capturing(where: torch.device) -> bool:
    if where.type != "cuda":
        return False
    with torch.cuda.device(where):
        return torch.cuda.is_current_stream_capturing()
