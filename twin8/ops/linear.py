"""`linear` and `linear_kernel`."""

from typing import Any

import torch

from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.common.tensor import BY_ROW, Fp8Tensor, block_of, describe, scaling_of
from twin8.ops import checks
from twin8.ops.cast import quantize
from twin8.ops.gemm.op import fp8_linear, kernel_for
from twin8.ops.gemm.problem import Options, Tensors
from twin8.ops.reference.fusion import derivative

Tensor = torch.Tensor

_W_BLOCKS = ((), BY_ROW, (128, 128))
_X_BLOCKS = (*_W_BLOCKS, (1, 128))


def linear(
    x: Fp8Tensor | Tensor,
    w: Fp8Tensor,
    bias: Tensor | None = None,
    *,
    act: str | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    kernel: str | None = None,
) -> Tensor:
    """`act(x @ w.T + bias)`, multiplied in FP8, summed in fp32 and rounded once.

    Args:
        x: `[..., K]`. A float tensor is quantized by row, or by (1, 128) if `w` has blocks.
        w: `[N, K]`, scaled by tensor, by row or by (128, 128).
        bias: `[N]`, in fp32, fp16 or bf16.
        act: "gelu" (the tanh form), "silu", "relu" or None.
        out_dtype: fp32, fp16 or bf16; by default that of a float `x`, else bf16.
        fast_accum: lets long sums stay in the matrix unit, which drops their low bits.
        kernel: forces one. It is a name from `linear_kernel`, whole or in part.

    In a backward pass, gradients flow to a float `x` and to `bias`.
    """
    tensors, options = _checked(x, w, bias, act, out_dtype, fast_accum, kernel)
    real = x if isinstance(x, Tensor) and x.requires_grad else None
    if torch.is_grad_enabled() and (real is not None or (bias is not None and bias.requires_grad)):
        return _WithGradients.apply(real, *tensors, *options, kernel)  # type: ignore[no-any-return,no-untyped-call]
    return fp8_linear(*tensors, *options, kernel)  # type: ignore[no-any-return]


def linear_kernel(
    x: Fp8Tensor | Tensor,
    w: Fp8Tensor,
    bias: Tensor | None = None,
    *,
    act: str | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    kernel: str | None = None,
) -> str:
    """The name of the kernel and tile that `linear` runs for these arguments."""
    return str(kernel_for(*_checked(x, w, bias, act, out_dtype, fast_accum, kernel), kernel))


def _checked(
    x: Fp8Tensor | Tensor,
    w: Fp8Tensor,
    bias: Tensor | None,
    act: str | None,
    out_dtype: torch.dtype | None,
    fast_accum: bool,
    kernel: str | None,
) -> tuple[Tensors, Options]:
    if not isinstance(w, Fp8Tensor):
        raise TypeError(f"w must be an Fp8Tensor, got {describe(w)}; use twin8.quantize() first")
    if not isinstance(x, Fp8Tensor):
        checks.check_input("x", x)
    _check_tensors(x.data if isinstance(x, Fp8Tensor) else x, w.data, bias)
    w_block = _block("w", w, _W_BLOCKS)
    checks.check_activation(act)
    if out_dtype is None:
        out_dtype = torch.bfloat16 if isinstance(x, Fp8Tensor) else x.dtype
    if not isinstance(out_dtype, torch.dtype) or out_dtype not in INPUT_KERNEL_NAMES:
        raise TypeError(f"out_dtype must be float32, float16 or bfloat16, got {out_dtype!r}")
    if not (kernel is None or isinstance(kernel, str)):
        raise TypeError(f'kernel must be a name such as "portable", got {describe(kernel)}')
    if not isinstance(x, Fp8Tensor):
        x = quantize(x, scaling=(1, 128) if w_block == (128, 128) else "row")
    options = Options(_block("x", x, _X_BLOCKS), w_block, act, out_dtype, bool(fast_accum))
    return Tensors(x.data, x.scale, w.data, w.scale, bias), options


def _check_tensors(x: Tensor, w: Tensor, bias: Tensor | None) -> None:
    x_shape, w_shape = x.shape, w.shape
    if len(w_shape) != 2 or not x_shape or x_shape[-1] != w_shape[1]:
        raise ValueError(
            f"x must be [..., K] and w must be [N, K] with the same K, got x {list(x_shape)} and "
            f"w {list(w_shape)}"
        )
    cols, device = w_shape[0], x.device
    checks.check_device("w", w, device)
    if bias is not None:
        checks.check_input("bias", bias)
        if bias.shape != (cols,):
            raise ValueError(
                f"bias must have shape [{cols}], one for each row of w, got {list(bias.shape)}"
            )
        checks.check_device("bias", bias, device)


def _block(name: str, operand: Fp8Tensor, allowed: tuple[tuple[int, ...], ...]) -> tuple[int, ...]:
    block = block_of(operand.scaling)
    if block not in allowed:
        scalings = ", ".join(repr(scaling_of(each)) for each in allowed)
        raise ValueError(
            f"{name} must be scaled by one of {scalings}, got {operand.scaling!r}; quantize it so"
        )
    return block


class _WithGradients(torch.autograd.Function):
    """Treats the rounding of x as exact, and multiplies by the dequantized w in x's dtype."""

    @staticmethod
    def forward(ctx: Any, real: Tensor | None, *arguments: Any) -> Any:
        x, x_scale, w, w_scale, bias = arguments[:5]
        ctx.options, ctx.dtype = arguments[5:], None if real is None else real.dtype
        # An activation's input is computed again, which costs no memory until then.
        kept = (x, x_scale) if arguments[7] else (None, None)
        ctx.save_for_backward(*kept, w, w_scale, bias)
        return fp8_linear(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        _, _, w, w_scale, bias = tensors = ctx.saved_tensors
        x_block, w_block, act, _, fast_accum, _ = ctx.options
        if act:
            before = fp8_linear(*tensors, x_block, w_block, None, torch.float32, fast_accum, None)
            grad = grad * derivative(act, before)
        grad_x = grad_bias = None
        if ctx.dtype is not None:
            weight = Fp8Tensor(w, w_scale, scaling_of(w_block)).dequantize(ctx.dtype)
            grad_x = grad.to(ctx.dtype) @ weight
        if bias is not None and bias.requires_grad:
            grad_bias = grad.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32).to(bias.dtype)
        return grad_x, None, None, None, None, grad_bias, *[None] * 6
