"""Runs a planned cast on a device."""

import torch

from twin8.backends.launcher import Device, Launcher
from twin8.common.formats import Format
from twin8.common.tensor import matrix_shape
from twin8.ops import tuning
from twin8.ops.cast_plan import CastProblem, plan
from twin8.ops.outputs import allocator, dense
from twin8.ops.views import WIDEST_LOAD, Layout

Tensor = torch.Tensor


class PreparedCast:
    """A cast of one layout, planned and loaded, so that a call only allocates and launches."""

    def __init__(self, device: Device, problem: CastProblem, table: tuning.Table) -> None:
        self.plan = plan(problem, device.target, table)
        self._amax = Launcher(device, self.plan.amax) if self.plan.amax else None
        self._cast = Launcher(device, self.plan.cast)
        shape, dtype = problem.layout.shape, problem.fmt.dtype
        self._q = dense(shape, dtype)
        self._qt = dense(matrix_shape(shape)[::-1], dtype) if problem.transpose else None
        self._partials = dense([self.plan.amax.blocks if self.plan.amax else 0], torch.float32)

    def __call__(self, x: Tensor, scale: Tensor | None, amax: Tensor | None) -> tuple[Tensor, ...]:
        empty = allocator(x)
        q, qt = empty(*self._q), empty(*self._qt) if self._qt else None
        scale_out = empty((), (), torch.float32)
        if self._amax:
            scale = empty(*self._partials)
            self._amax(x, scale)
        if self.plan.tile is None:
            self._cast(x, q, scale, scale_out, amax)
        elif self.plan.swapped:
            self._cast(x, qt, q, scale, scale_out, amax)
        else:
            self._cast(x, q, qt, scale, scale_out, amax)
        return (q, scale_out) if qt is None else (q, qt, scale_out)


def layout_key(x: Tensor) -> tuple[object, ...]:
    """Equal for tensors that make the same problem, and much quicker to build."""
    return x.shape, x.stride(), x.dtype, x.data_ptr() % WIDEST_LOAD


def problem_of(x: Tensor, fmt: Format, measured: bool, transpose: bool) -> CastProblem:
    layout = Layout(tuple(x.shape), x.stride(), x.itemsize, x.data_ptr() % WIDEST_LOAD)
    return CastProblem(layout, x.dtype, fmt, measured, transpose)
