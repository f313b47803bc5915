"""The Hessian of a layer's squared output error: the sum of `x x^T` over its tokens, in fp32."""

import torch

from twin8.common.tensor import ceil_div
from twin8.nn.report import shown

Tensor = torch.Tensor

_STRIPS, _LEAST_STRIP = 8, 256


def rows_of(x: Tensor, tokens: Tensor | None) -> Tensor:
    """`[tokens, width]`. None stands for all."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if tokens is None else rows[tokens]


def add_tokens(hessian: Tensor, rows: Tensor) -> None:
    """Only to the lower triangle, which nearly halves the work."""
    rows, strip = rows.float(), max(ceil_div(len(hessian), _STRIPS), _LEAST_STRIP)
    for start in range(0, len(hessian), strip):
        end = start + strip
        hessian[start:end, :end].addmm_(rows[:, start:end].T, rows[:, :end])


def completed(lower: Tensor, layer: str) -> Tensor:
    """Fills in the upper triangle, in place."""
    if not lower.diagonal(dim1=-2, dim2=-1).isfinite().all():
        raise ValueError(
            f"the calibration data gives {shown(layer)} inputs that are NaN, Inf or too large to "
            "square; check the data, or use bfloat16 if float16 overflows. The model is unchanged"
        )
    return lower.tril_().add_(lower.tril(-1).mT)
