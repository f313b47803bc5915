"""`quantize` and `cast_transpose`."""

import functools

import torch

from twin8.backends.devices import device_for, stores_fnuz
from twin8.backends.launcher import Device, Launcher
from twin8.common.formats import Format, resolve_format
from twin8.common.tensor import Fp8Tensor, Scaling, checked_scaling, matrix_shape, unchecked
from twin8.ops import checks, tuning
from twin8.ops.cast_plan import CastProblem, plan
from twin8.ops.reference import cast as reference
from twin8.ops.registry import define_op
from twin8.ops.views import WIDEST_LOAD, Layout

Tensor = torch.Tensor


def get_format(fmt: str | torch.dtype, device: torch.device | str | int) -> Format:
    """The dtype that `fmt` is stored in on `device`, and the magnitude that it saturates at."""
    return resolve_format(fmt, stores_fnuz(torch.device(device)))


def quantize(
    x: Tensor,
    fmt: str | torch.dtype = "e4m3",
    *,
    scaling: Scaling = "tensor",
    scale: Tensor | float | None = None,
    amax: Tensor | None = None,
) -> Fp8Tensor:
    """Rounds `x / scale` to FP8. The result is contiguous and has no gradient.

    Args:
        x: fp32, fp16 or bf16, of any shape and strides.
        fmt: "e4m3" or "e5m2", which give the same real values on every device, or an FP8 dtype.
        scaling: which elements share a scale.
        scale: a number or an fp32 tensor of one element. Without it, the scale is measured so
            that the largest magnitude fills the format.
        amax: an fp32 tensor of one element, raised in place to `x.abs().max()`.
    """
    data, scale = _quantize(*_op_arguments(x, fmt, scaling, scale, amax))
    return unchecked(data, scale, "tensor")


def cast_transpose(
    x: Tensor,
    fmt: str | torch.dtype = "e4m3",
    *,
    scaling: Scaling = "tensor",
    scale: Tensor | float | None = None,
    amax: Tensor | None = None,
) -> tuple[Fp8Tensor, Fp8Tensor]:
    """`quantize(x)` and `quantize(x.T)` from one pass over `x`, with the same arguments.

    Leading dimensions count as rows: for `x` of shape [A, B, N], the second result is [N, A * B].
    """
    data, transposed, scale = _cast_transpose(*_op_arguments(x, fmt, scaling, scale, amax))
    return unchecked(data, scale, "tensor"), unchecked(transposed, scale, "tensor")


def _op_arguments(
    x: Tensor,
    fmt: str | torch.dtype,
    scaling: Scaling,
    scale: Tensor | float | None,
    amax: Tensor | None,
) -> tuple[Tensor, torch.dtype, float, Tensor | None, Tensor | None]:
    checks.check_input("x", x)
    device = x.device
    stored = resolve_format(fmt, stores_fnuz(device))
    if checked_scaling(scaling) != "tensor":
        raise ValueError(f'scaling must be "tensor" for a cast, got {scaling!r}')
    if scale is not None:
        scale = checks.scale_tensor(scale, device)
    if amax is not None:
        checks.check_scalar("amax", amax, device)
        if amax is scale:
            raise ValueError("amax and scale must be two tensors: the cast writes to amax")
    return x, stored.dtype, stored.max, scale, amax


class PreparedCast:
    """A cast of one layout, planned and loaded, so that a call only allocates and launches."""

    def __init__(self, device: Device, problem: CastProblem, table: tuning.Table) -> None:
        self.plan = plan(problem, device.target, table)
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


@functools.lru_cache(maxsize=4096)
def _prepared(device: Device, problem: CastProblem) -> PreparedCast:
    return PreparedCast(device, problem, tuning.table_for(device.target))


def _run(
    transpose: bool,
    x: Tensor,
    dtype: torch.dtype,
    limit: float,
    scale: Tensor | None,
    amax: Tensor | None,
) -> tuple[Tensor, ...]:
    fmt, device = Format(dtype, limit), device_for(x.device)
    if device is None:
        return (reference.cast_transpose if transpose else reference.quantize)(x, fmt, scale, amax)
    return _prepared(device, problem_of(x, fmt, scale is None, transpose))(x, scale, amax)


def _fake(transpose: bool, x: Tensor, dtype: torch.dtype, *_: object) -> tuple[Tensor, ...]:
    shapes = (x.shape, matrix_shape(x.shape)[::-1]) if transpose else (x.shape,)
    outputs = (x.new_empty(shape, dtype=dtype) for shape in shapes)
    return (*outputs, x.new_empty((), dtype=torch.float32))


_ARGUMENTS = "(Tensor x, ScalarType dtype, float limit, Tensor? scale, Tensor(a!)? amax)"
_quantize = define_op(
    f"quantize{_ARGUMENTS} -> (Tensor, Tensor)",
    functools.partial(_run, False),
    functools.partial(_fake, False),
)
_cast_transpose = define_op(
    f"cast_transpose{_ARGUMENTS} -> (Tensor, Tensor, Tensor)",
    functools.partial(_run, True),
    functools.partial(_fake, True),
)
