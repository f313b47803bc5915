"""`grouped_linear`."""

from typing import Any

import torch

from twin8.common.tensor import BY_ROW, Block, Fp8Tensor, describe
from twin8.ops import checks
from twin8.ops import linear as dense
from twin8.ops.cast.api import quantize
from twin8.ops.checks import requires_grad
from twin8.ops.grouped.op import grouped_fp8_linear, grouped_int_linear
from twin8.ops.grouped.plan import MOST_ROWS
from twin8.ops.int_gemm.weight import IntWeight
from twin8.ops.routing.combine import sum_rows
from twin8.runtime.cache import run

Tensor = torch.Tensor

_SQUARE, _SEGMENT = (128, 128), (1, 128)


def grouped_linear(
    x: Fp8Tensor | Tensor,
    w: Fp8Tensor | IntWeight,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x[rows] @ w[e].T + bias[e]` for each group e of rows, with no sync.

    Args:
        x: `[M, K]`, with each group's rows together. A float tensor is treated as by `linear`.
        w: `[E, N, K]`: an IntWeight, or an Fp8Tensor scaled by tensor, by row or by (128, 128).
        offsets: int32 `[E]`, on x's device: where each group's rows end. A group may be empty.
            Rows past the last group give zeros.
        bias: `[E, N]`, in fp32, fp16 or bf16.
        out_dtype: fp32, fp16 or bf16; by default that of a float `x`, else bf16.

    In a backward pass, gradients flow to a float `x`, through an FP8 GEMM, and to `bias`.
    """
    if torch.is_grad_enabled() and (requires_grad(x) or requires_grad(bias)):
        return _WithGradients.apply(x, w, offsets, bias, out_dtype)  # type: ignore[no-any-return,no-untyped-call]
    (layout, x_scaling, w_scaling), (*operands, w_scale, _) = dense.flattened(x, w, None)
    block = () if layout else dense.checked_block("w", w_scaling, dense.W_BLOCKS)
    if block == _SQUARE and len(w.shape) == 3 and w.shape[1] % _SQUARE[0]:
        # The blocks are of the matrix [E * N, K], so some lie in two groups.
        w_scale = w_scale.repeat_interleave(_SQUARE[0], 0)[: w.shape[0] * w.shape[1]]
        block = _SEGMENT
    options = layout, x_scaling, block, out_dtype
    return run(_multiply, options, *operands, w_scale, bias, offsets)  # type: ignore[no-any-return]


def check_offsets(offsets: Any, groups: int, device: torch.device) -> None:
    if getattr(offsets, "dtype", None) != torch.int32:
        raise TypeError(
            f"offsets must be an int32 tensor, got {describe(offsets)}; make it by "
            "counts.cumsum(0, dtype=torch.int32)"
        )
    if tuple(offsets.shape) != (groups,):
        raise ValueError(
            f"offsets must have shape [{groups}], with the end of each group and no leading 0; got "
            f"{list(offsets.shape)}"
        )
    checks.check_device("offsets", offsets, device)


def check_operands(x: Any, shape: tuple[int, ...], w: Any, bias: Any) -> None:
    """`shape` is that of the weight, whose storage is `w`."""
    if len(shape) != 3 or x.ndim != 2 or x.shape[1] != shape[2] or not shape[0]:
        raise ValueError(
            "x must be [M, K] and the weight [groups, N, K], with the same K and at least one "
            f"group; got x {list(x.shape)} and a weight {list(shape)}"
        )
    if max(x.shape[0], shape[0] * shape[1], shape[2]) > MOST_ROWS:
        raise ValueError(
            f"M, K and groups * N may each be at most 2**30, got x {list(x.shape)} and a weight "
            f"{list(shape)}; split the GEMM"
        )
    checks.check_device("the weight", w, x.device)
    if bias is not None:
        checks.check_beside("bias", bias, shape[:2], x)


def stacked_scale(scale: Any, groups: int, block: Block) -> Any:
    """A stack's scale with three dimensions, as the op takes it. A group has whole blocks."""
    if not block or scale.ndim == 3:
        return scale if block else scale.as_strided((groups, 1, 1), (0, 0, 0))
    (down, across), (step, rest) = scale.shape, scale.stride()
    return scale.as_strided((groups, down // groups, across), (down // groups * step, step, rest))


def _multiply(layout: Any, x_scaling: Any, w_block: Block, dtype: Any, *operands: Any) -> Any:
    x, x_scale, w, w_scale, bias, offsets = operands
    dtype = dense.checked_result_dtype(layout, x_scaling, dtype, x)
    shape = (*w.shape[:-3], layout[0], layout[1]) if layout else tuple(w.shape)
    check_operands(x, shape, w, bias)
    check_offsets(offsets, shape[0], x.device)
    if layout:
        return grouped_int_linear(x, w, w_scale, bias, offsets, layout, dtype, None)
    x, x_scale, x_block = dense.in_fp8(x, x_scale, x_scaling, w_block not in ((), BY_ROW))
    if x_block == _SQUARE:
        raise ValueError("x must be scaled by tensor, by row or by (1, 128); quantize it so")
    stack = w, stacked_scale(w_scale, shape[0], w_block), bias
    return grouped_fp8_linear(x, x_scale, *stack, offsets, x_block, w_block, dtype, None)


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, w: Any, offsets: Tensor, bias: Any, dtype: Any) -> Tensor:
        y = grouped_linear(x, w, offsets, bias, out_dtype=dtype)
        ctx.w, ctx.dtypes = w, (x.dtype, None if bias is None else bias.dtype)
        ctx.save_for_backward(offsets)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        (offsets,), grad_x, grad_bias = ctx.saved_tensors, None, None
        if ctx.needs_input_grad[0]:
            flipped = quantize(ctx.w.dequantize(torch.bfloat16).mT, scaling="row")
            grad_x = grouped_linear(grad, flipped, offsets, out_dtype=ctx.dtypes[0])
        if ctx.needs_input_grad[3]:
            grad_bias = sum_rows(grad, None, None, offsets.cummax(0).values, ctx.dtypes[1])
        return grad_x, None, None, grad_bias, None
