"""`quantize` and `cast_transpose`."""

import functools

import torch

from twin8.backends.devices import device_of, stores_fnuz
from twin8.common.formats import Format, resolve_format
from twin8.common.tensor import (
    Fp8Tensor,
    Scaling,
    checked_device,
    checked_scaling,
    matrix_shape,
    unchecked,
)
from twin8.ops import checks, conformance, tuning
from twin8.ops.cast_launch import PreparedCast, layout_key, problem_of
from twin8.ops.reference import cast as reference
from twin8.ops.registry import define_op

Tensor = torch.Tensor


def get_format(fmt: str | torch.dtype, device: torch.device | str | int) -> Format:
    """The dtype that `fmt` is stored in on `device`, and the magnitude that it saturates at."""
    return resolve_format(fmt, stores_fnuz(checked_device(device)))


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
    if not (isinstance(scaling, str) and scaling == "tensor"):
        checked_scaling(scaling)
        raise ValueError(f'scaling must be "tensor" for a cast, got {scaling!r}')
    if scale is not None:
        scale = checks.scale_tensor(scale, device)
    if amax is not None:
        checks.check_scalar("amax", amax, device)
    return x, stored.dtype, stored.max, scale, amax


_MOST_PREPARED = 4096
_prepared: dict[tuple[object, ...], PreparedCast] = {}


def _run(
    transpose: bool,
    x: Tensor,
    dtype: torch.dtype,
    limit: float,
    scale: Tensor | None,
    amax: Tensor | None,
) -> tuple[Tensor, ...]:
    if amax is not None:
        checks.claim_amax(amax, scale)
    device = device_of(x)
    if device is None:
        run = reference.cast_transpose if transpose else reference.quantize
        return run(x, Format(dtype, limit), scale, amax)
    key = (device, layout_key(x), dtype, limit, scale is None, transpose)
    cast = _prepared.get(key)
    if cast is None:
        problem = problem_of(x, Format(dtype, limit), scale is None, transpose)
        cast = PreparedCast(device, problem, tuning.table_for(device.target))
        if conformance.passes_first_use(
            device, x.device, conformance.case_like(problem, cast.plan)
        ):
            if len(_prepared) >= _MOST_PREPARED:
                _prepared.clear()
            _prepared[key] = cast
    return cast(x, scale, amax)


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
