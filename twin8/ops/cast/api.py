"""The public casts. Each fused one computes its value in fp32, and rounds it once, to FP8.

A function's checks are part of what is planned, so a call like an earlier one skips them.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from twin8.backends.devices import stores_fnuz
from twin8.common.formats import Format, resolve_format
from twin8.common.tensor import (
    Fp8Tensor,
    Scaling,
    block_of,
    checked_device,
    describe,
    scaling_of,
    unchecked,
)
from twin8.ops import checks
from twin8.ops.cast import batch, op
from twin8.ops.cast.problem import Recipe
from twin8.runtime.cache import run
from twin8.runtime.op import Op

Tensor = torch.Tensor
Pair = tuple[Fp8Tensor, Fp8Tensor]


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
        scaling: which elements share a scale: "tensor", "row" or a block such as (1, 128).
        scale: for "tensor" scaling, a number or an fp32 tensor of one element. Without it, scales
            are measured so that the largest magnitude fills the format.
        amax: an fp32 tensor of one element, raised in place to `x.abs().max()`.
    """
    options = op.quantize, fmt, _exact(scaling)
    how, q, q_scale = run(_plain, options, x, _as_tensor(scale, x), amax)
    return unchecked(q, q_scale, how)


def cast_transpose(
    x: Tensor,
    fmt: str | torch.dtype = "e4m3",
    *,
    scaling: Scaling = "tensor",
    scale: Tensor | float | None = None,
    amax: Tensor | None = None,
) -> tuple[Fp8Tensor, Fp8Tensor]:
    """`quantize(x)` and `quantize(x.T)` together, with the same arguments.

    Leading dimensions count as rows: for `x` of shape [A, B, N], the second result is [N, A * B].
    It is scaled along its own rows and blocks.
    """
    options = op.cast_transpose, fmt, _exact(scaling)
    return _pair(run(_plain, options, x, _as_tensor(scale, x), amax))


def cast_transpose_dbias(
    grad: Tensor,
    fmt: str | torch.dtype = "e5m2",
    *,
    act: str | None = None,
    act_input: Tensor | None = None,
    scaling: Scaling = "tensor",
    scale: Tensor | float | None = None,
    amax: Tensor | None = None,
) -> tuple[Fp8Tensor, Fp8Tensor, Tensor]:
    """Cast-transposes `grad * act'(act_input)`, or `grad` alone, and also gives its column sums.

    The sums are taken before scaling, have `grad`'s dtype, and are the same on every run.
    """
    options = act, fmt, _exact(scaling)
    results = run(_dbias, options, grad, act_input, _as_tensor(scale, grad), amax)
    return *_pair(results), results[5]


def cast_transpose_dglu(
    grad: Tensor,
    act_input: Tensor,
    fmt: str | torch.dtype = "e5m2",
    *,
    act: str | None = "silu",
    scaling: Scaling = "tensor",
    scale: Tensor | float | None = None,
    amax: Tensor | None = None,
) -> Pair:
    """Cast-transposes the gradient of `act(gate) * up` with respect to `act_input = [gate | up]`.

    That is `[act'(gate) * grad * up | grad * act(gate)]`, twice as wide as `grad`.
    """
    options = act, fmt, _exact(scaling)
    return _pair(run(_dglu, options, grad, act_input, _as_tensor(scale, grad), amax))


def glu_quantize(
    act_input: Tensor,
    fmt: str | torch.dtype = "e4m3",
    *,
    act: str | None = "silu",
    transpose: bool = False,
    scaling: Scaling = "tensor",
    scale: Tensor | float | None = None,
    amax: Tensor | None = None,
) -> Fp8Tensor | Pair:
    """Quantizes `act(gate) * up`, where `act_input = [gate | up]`; `(q, qt)` with `transpose`."""
    options, scale = (act, bool(transpose), fmt, _exact(scaling)), _as_tensor(scale, act_input)
    return _q_or_pair(run(_glu, options, act_input, scale, amax), transpose)


def norm_quantize(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    fmt: str | torch.dtype = "e4m3",
    *,
    norm: str = "rms",
    eps: float = 1e-6,
    transpose: bool = False,
    scaling: Scaling = "tensor",
    scale: Tensor | float | None = None,
    amax: Tensor | None = None,
) -> Fp8Tensor | Pair:
    """Quantizes the RMSNorm or LayerNorm of each row of `x`; `(q, qt)` with `transpose`.

    `weight` and `bias` may have other float dtypes than `x`.
    """
    checks.check_norm(norm, eps)  # here, since True would find the plan for 1
    options, scale = (norm, eps, bool(transpose), fmt, _exact(scaling)), _as_tensor(scale, x)
    return _q_or_pair(run(_norm, options, x, weight, bias, scale, amax), transpose)


def multi_cast_transpose(
    xs: Iterable[Tensor],
    fmt: str | torch.dtype = "e4m3",
    *,
    scaling: Scaling = "tensor",
    scale: Sequence[Tensor | float] | Tensor | None = None,
    amax: Sequence[Tensor] | Tensor | None = None,
) -> list[tuple[Fp8Tensor, Fp8Tensor]]:
    """`cast_transpose` of each tensor, in few launches. Shapes and dtypes may differ.

    `scale` and `amax` have one entry for each tensor, in a sequence or a 1-d tensor. All the
    `q` are views of one allocation and all the `qt` of another, which lives as long as any does.
    """
    if isinstance(xs, Tensor) or not isinstance(xs, Iterable):
        raise TypeError(f"xs must be a sequence of tensors, got {describe(xs)}")
    xs, block = list(xs), block_of(scaling)
    scales, amaxes = _one_each("scale", scale, len(xs)), _one_each("amax", amax, len(xs))
    if not xs:
        resolve_format(fmt, False)
        return []
    if scale is not None and not all(isinstance(each, Tensor) for each in scales):
        scales = [_as_tensor(each, xs[0], f"scale[{i}]") for i, each in enumerate(scales)]
    *buffers, runs, how = run(_multi, (fmt, block), xs[0], xs, scales, amaxes)
    return [
        (unchecked(q, q_scale, how), unchecked(qt, qt_scale, how))
        for q, q_scale, qt, qt_scale in batch.views_of(buffers, runs)
    ]


def _multi(fmt: Any, block: Any, first: Tensor, xs: Any, scales: Any, amaxes: Any) -> Any:
    for i, x in enumerate(xs):
        checks.check_input(f"xs[{i}]", x)
        checks.check_device(f"xs[{i}]", x, first.device)
    if scales:
        checks.check_scale_may_be_given(block)
    for name, each in ("scale", scales), ("amax", amaxes):
        for i, scalar in enumerate(each):
            checks.check_scalar(f"{name}[{i}]", scalar, first.device)
    recipe = Recipe(resolve_format(fmt, stores_fnuz(first.device)), block)
    buffers = batch.multi_cast_transpose(xs, *recipe.fmt, block, scales, amaxes)
    return *buffers, batch.runs_of(recipe, [x.shape for x in xs]), scaling_of(block)


def _one_each(name: str, given: object, count: int) -> list[Tensor]:
    if given is None:
        return []
    if not (isinstance(given, (list, tuple)) or (isinstance(given, Tensor) and given.ndim == 1)):
        raise TypeError(
            f"{name} must be a sequence or a 1-d tensor, with an entry for each of xs; got "
            f"{describe(given)}"
        )
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} entries, but xs has {count}")
    # Indexed: autograd forbids writing to the views that iteration gives.
    return [given[i] for i in range(count)] if isinstance(given, Tensor) else list(given)


def _exact(scaling: Scaling) -> Scaling:
    """Checks a block before the cache, to which (1.0, 128) would equal (1, 128)."""
    return scaling if type(scaling) is str else scaling_of(block_of(scaling))


def _as_tensor(scale: Any, x: Tensor, name: str = "scale") -> Any:
    if scale is None or isinstance(scale, Tensor):
        return scale
    return checks.scale_tensor(name, scale, x.device if isinstance(x, Tensor) else "cpu")


def _pair(results: tuple[Any, ...]) -> Pair:
    how, q, q_scale, qt, qt_scale = results[:5]
    return unchecked(q, q_scale, how), unchecked(qt, q_scale if how == "tensor" else qt_scale, how)


def _q_or_pair(results: tuple[Any, ...], transpose: bool) -> Fp8Tensor | Pair:
    return _pair(results) if transpose else unchecked(*results[1:3], results[0])  # type: ignore[call-arg]


def _cast(cast: Op, own: tuple[Any, ...], fmt: Any, scaling: Any, scale: Any, amax: Any) -> Any:
    """Checks what all casts share. It gives the scaling, and then the op's results."""
    device, block = own[0].device, block_of(scaling)
    stored = resolve_format(fmt, stores_fnuz(device))
    if scale is not None:
        checks.check_scale_may_be_given(block)
        checks.check_scalar("scale", scale, device)
    if amax is not None:
        checks.check_scalar("amax", amax, device)
    return scaling_of(block), *cast(*own, *stored, block, scale, amax)


def _plain(cast: Op, fmt: Any, scaling: Any, x: Tensor, *state: Any) -> Any:
    checks.check_input("x", x)
    return _cast(cast, (x,), fmt, scaling, *state)


def _dbias(act: Any, fmt: Any, scaling: Any, grad: Tensor, act_input: Any, *state: Any) -> Any:
    _check_rows("grad", grad)
    checks.check_activation(act)
    if (act is None) != (act_input is None):
        raise ValueError(
            f"act and act_input go together: got act={act!r} and act_input={describe(act_input)}"
        )
    if act_input is not None:
        _check_act_input(act_input, grad.shape, grad)
    return _cast(op.dbias, (grad, act_input, act), fmt, scaling, *state)


def _dglu(act: Any, fmt: Any, scaling: Any, grad: Tensor, act_input: Any, *state: Any) -> Any:
    _check_rows("grad", grad)
    checks.check_activation(act)
    _check_act_input(act_input, (*grad.shape[:-1], 2 * grad.shape[-1]), grad)
    return _cast(op.dglu, (grad, act_input, act), fmt, scaling, *state)


def _glu(act: Any, transpose: bool, fmt: Any, scaling: Any, act_input: Tensor, *state: Any) -> Any:
    _check_rows("act_input", act_input)
    checks.check_activation(act)
    if act_input.shape[-1] % 2:
        raise ValueError(
            f"act_input must be [gate | up], of an even width; got shape {list(act_input.shape)}"
        )
    return _cast(op.glu, (act_input, act, transpose), fmt, scaling, *state)


def _norm(norm: Any, eps: Any, transpose: bool, fmt: Any, scaling: Any, *tensors: Any) -> Any:
    x, weight, bias, *state = tensors
    _check_rows("x", x)
    checks.check_beside("weight", weight, x.shape[-1:], x)
    if bias is not None:
        checks.check_beside("bias", bias, x.shape[-1:], x)
    return _cast(op.norm, (x, weight, bias, norm, float(eps), transpose), fmt, scaling, *state)


def _check_rows(name: str, x: Tensor) -> None:
    checks.check_input(name, x)
    if x.ndim == 0:
        raise ValueError(f"{name} must have at least one dimension, got a scalar")


def _check_act_input(act_input: Tensor, shape: tuple[int, ...], grad: Tensor) -> None:
    checks.check_beside("act_input", act_input, shape, grad)
    if act_input.dtype != grad.dtype:
        raise TypeError(
            f"act_input must have grad's dtype, {grad.dtype}, got {act_input.dtype}; convert one"
        )
