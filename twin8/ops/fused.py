"""Casts fused with the op before them. Each takes `scaling`, `scale` and `amax` as `quantize` does.

The fused value is computed in fp32 and rounded once, to FP8. `amax` is taken over that value.
"""

import torch

from twin8.common.tensor import Fp8Tensor, Scaling, describe
from twin8.ops import checks
from twin8.ops.cast_op import as_pair, as_q, common_arguments, define_cast, recipe_of
from twin8.ops.cast_problem import Operands

Tensor = torch.Tensor
Pair = tuple[Fp8Tensor, Fp8Tensor]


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
    _check_rows("grad", grad)
    checks.check_activation(act)
    if (act is None) != (act_input is None):
        raise ValueError(
            f"act and act_input go together: got act={act!r} and act_input={describe(act_input)}"
        )
    if act_input is not None:
        _check_act_input(act_input, grad.shape, grad)
    common = common_arguments(grad, fmt, scaling, scale, amax)
    results = _dbias(grad, act_input, act, *common)
    return (*as_pair(results, common[2]), results[4])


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
    _check_rows("grad", grad)
    checks.check_activation(act)
    _check_act_input(act_input, (*grad.shape[:-1], 2 * grad.shape[-1]), grad)
    common = common_arguments(grad, fmt, scaling, scale, amax)
    return as_pair(_dglu(grad, act_input, act, *common), common[2])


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
    _check_rows("act_input", act_input)
    checks.check_activation(act)
    if act_input.shape[-1] % 2:
        raise ValueError(
            f"act_input must be [gate | up], of an even width; got shape {list(act_input.shape)}"
        )
    common = common_arguments(act_input, fmt, scaling, scale, amax)
    results = _glu(act_input, act, bool(transpose), *common)
    return as_pair(results, common[2]) if transpose else as_q(results, common[2])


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
    _check_rows("x", x)
    checks.check_beside("weight", weight, x.shape[-1:], x)
    if bias is not None:
        checks.check_beside("bias", bias, x.shape[-1:], x)
    checks.check_norm(norm, eps)
    common = common_arguments(x, fmt, scaling, scale, amax)
    results = _norm(x, weight, bias, norm, float(eps), bool(transpose), *common)
    return as_pair(results, common[2]) if transpose else as_q(results, common[2])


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


_dbias = define_cast(
    "cast_transpose_dbias",
    "Tensor grad, Tensor? act_input, str? act",
    5,
    lambda grad, act_input, act, dtype, limit, block, scale, amax: (
        recipe_of(dtype, limit, block, True, "dbias", act),
        Operands(grad, scale, amax, act_input),
    ),
)
_dglu = define_cast(
    "cast_transpose_dglu",
    "Tensor grad, Tensor act_input, str? act",
    4,
    lambda grad, act_input, act, dtype, limit, block, scale, amax: (
        recipe_of(dtype, limit, block, True, "dglu", act),
        Operands(grad, scale, amax, act_input),
    ),
)
_glu = define_cast(
    "glu_quantize",
    "Tensor act_input, str? act, bool transpose",
    4,
    lambda act_input, act, transpose, dtype, limit, block, scale, amax: (
        recipe_of(dtype, limit, block, transpose, "glu", act),
        Operands(act_input, scale, amax),
    ),
)
_norm = define_cast(
    "norm_quantize",
    "Tensor x, Tensor weight, Tensor? bias, str norm, float eps, bool transpose",
    4,
    lambda x, weight, bias, norm, eps, transpose, dtype, limit, block, scale, amax: (
        recipe_of(dtype, limit, block, transpose, norm, None, eps),
        Operands(x, scale, amax, None, weight, bias),
    ),
)
