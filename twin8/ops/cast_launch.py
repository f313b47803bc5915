"""Runs a planned cast on a device."""

import torch

from twin8.backends.launcher import Device, Launcher
from twin8.common.formats import Format
from twin8.common.tensor import matrix_shape
from twin8.ops import tuning
from twin8.ops.cast_plan import CastProblem, plan
from twin8.ops.views import WIDEST_LOAD, Layout

Tensor = torch.Tensor


class PreparedCast:
    """A cast of one layout, planned and loaded, so that a call only allocates and launches."""

    def __init__(self, device: Device, problem: CastProblem, table: tuning.Table) -> None:
        self.plan = plan(problem, device.target, table)
        self.unchecked = device.target.is_unproven
        self._amax = Launcher(device, self.plan.amax) if self.plan.amax else None
        self._partials = self.plan.amax.blocks if self.plan.amax else 0
        self._cast = Launcher(device, self.plan.cast)
        self._dtype, self._shape = problem.fmt.dtype, problem.layout.shape
        self._transposed_shape = matrix_shape(self._shape)[::-1] if problem.transpose else None

    def __call__(self, x: Tensor, scale: Tensor | None, amax: Tensor | None) -> tuple[Tensor, ...]:
        q, qt = x.new_empty(self._shape, dtype=self._dtype), None
        if self._transposed_shape:
            qt = q.new_empty(self._transposed_shape)
        scale_out = x.new_empty((), dtype=torch.float32)
        if self._amax:
            scale = scale_out.new_empty(self._partials)
            self._amax(x, scale)
        if self.plan.tile is None:
            self._cast(x, q, scale, scale_out, amax)
        elif self.plan.swapped:
            self._cast(x, qt, q, scale, scale_out, amax)
        else:
            self._cast(x, q, qt, scale, scale_out, amax)
        return (q, scale_out) if qt is None else (q, qt, scale_out)


def problem_of(x: Tensor, fmt: Format, measured: bool, transpose: bool) -> CastProblem:
    layout = Layout(tuple(x.shape), x.stride(), x.itemsize, x.data_ptr() % WIDEST_LOAD)
    return CastProblem(layout, x.dtype, fmt, measured, transpose)
