"""`quantize` and `cast_transpose`."""

import torch

from twin8.backends.devices import stores_fnuz
from twin8.common.formats import Format, resolve_format
from twin8.common.tensor import Fp8Tensor, Scaling, checked_device
from twin8.ops import checks
from twin8.ops.cast_op import as_pair, as_q, common_arguments, define_cast, recipe_of
from twin8.ops.cast_problem import Operands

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
        scaling: which elements share a scale: "tensor", "row" or a block such as (1, 128).
        scale: for "tensor" scaling, a number or an fp32 tensor of one element. Without it, scales
            are measured so that the largest magnitude fills the format.
        amax: an fp32 tensor of one element, raised in place to `x.abs().max()`.
    """
    checks.check_input("x", x)
    common = common_arguments(x, fmt, scaling, scale, amax)
    return as_q(_quantize(x, *common), common[2])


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
    checks.check_input("x", x)
    common = common_arguments(x, fmt, scaling, scale, amax)
    return as_pair(_cast_transpose(x, *common), common[2])


_quantize = define_cast(
    "quantize",
    "Tensor x",
    2,
    lambda x, dtype, limit, block, *state: (
        recipe_of(dtype, limit, block, False),
        Operands(x, *state),
    ),
)
_cast_transpose = define_cast(
    "cast_transpose",
    "Tensor x",
    4,
    lambda x, dtype, limit, block, *state: (
        recipe_of(dtype, limit, block, True),
        Operands(x, *state),
    ),
)
