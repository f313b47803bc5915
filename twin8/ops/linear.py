"""`linear` and `linear_kernel`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.common.tensor import BY_ROW, Fp8Tensor, block_of, describe, scaling_of
from twin8.ops import checks
from twin8.ops.cast import quantize
from twin8.ops.gemm.op import fp8_linear, int_linear, kernel_for
from twin8.ops.gemm.problem import Options, Tensors, int_options
from twin8.ops.ints.dequantize import dequantize_ints
from twin8.ops.ints.packing import Layout
from twin8.ops.ints.weight import IntWeight
from twin8.ops.reference.fusion import derivative

Tensor = torch.Tensor

_W_BLOCKS = ((), BY_ROW, (128, 128))
_X_BLOCKS = (*_W_BLOCKS, (1, 128))


def linear(
    x: Fp8Tensor | Tensor,
    w: Fp8Tensor | IntWeight,
    bias: Tensor | None = None,
    *,
    act: str | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    kernel: str | None = None,
) -> Tensor:
    """`act(x @ w.T + bias)`, summed in fp32 and rounded once.

    Args:
        x: `[..., K]`. Beside FP8 weights, a float tensor is quantized by row, or by (1, 128) if
            `w` has blocks. Beside integer weights it must be fp16 or bf16, or fp32 on the CPU.
        w: `[N, K]`: an IntWeight, or an Fp8Tensor scaled by tensor, by row or by (128, 128).
        bias: `[N]`, in fp32, fp16 or bf16.
        act: "gelu" (the tanh form), "silu", "relu" or None.
        out_dtype: fp32, fp16 or bf16; by default that of a float `x`, else bf16.
        fast_accum: lets long FP8 sums stay in the matrix unit, which drops their low bits.
        kernel: forces one. It is a name from `linear_kernel`, whole or in part.

    In a backward pass, gradients flow to a float `x` and to `bias`.
    """
    if isinstance(w, IntWeight):
        return _linear_of_ints(_checked_ints(x, w, bias, act, out_dtype, kernel))
    tensors, options = _checked(x, w, bias, act, out_dtype, fast_accum, kernel)
    *settings, _ = options  # all but those of integers
    real = x if isinstance(x, Tensor) and x.requires_grad else None
    if torch.is_grad_enabled() and (real is not None or (bias is not None and bias.requires_grad)):
        return _WithGradients.apply(real, *tensors, *settings, kernel)  # type: ignore[no-any-return,no-untyped-call]
    return fp8_linear(*tensors, *settings, kernel)  # type: ignore[no-any-return]


def linear_kernel(
    x: Fp8Tensor | Tensor,
    w: Fp8Tensor | IntWeight,
    bias: Tensor | None = None,
    *,
    act: str | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    kernel: str | None = None,
) -> str:
    """The name of the kernel and tile that `linear` runs for these arguments."""
    if isinstance(w, IntWeight):
        given = _checked_ints(x, w, bias, act, out_dtype, kernel)
        tensors = Tensors(given.x, None, given.blocks, given.scale, bias)  # type: ignore[arg-type]
        return str(kernel_for(tensors, int_options(given.layout, act, given.out_dtype), kernel))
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
        raise TypeError(
            f"w must be an Fp8Tensor or an IntWeight, got {describe(w)}; use twin8.quantize() or "
            "twin8.quantize_weight() first"
        )
    if not isinstance(x, Fp8Tensor):
        checks.check_input("x", x)
    _check_tensors(x.data if isinstance(x, Fp8Tensor) else x, w.data.shape, w.data, bias)
    w_block = _block("w", w, _W_BLOCKS)
    if out_dtype is None:
        out_dtype = torch.bfloat16 if isinstance(x, Fp8Tensor) else x.dtype
    _check_options(act, out_dtype, kernel)
    if not isinstance(x, Fp8Tensor):
        x = quantize(x, scaling=(1, 128) if w_block == (128, 128) else "row")
    options = Options(_block("x", x, _X_BLOCKS), w_block, act, out_dtype, bool(fast_accum))
    return Tensors(x.data, x.scale, w.data, w.scale, bias), options


class _IntArguments(NamedTuple):
    """Those of the op."""

    x: Tensor
    blocks: Tensor
    scale: Tensor | None
    bias: Tensor | None
    layout: Layout
    act: str | None
    out_dtype: torch.dtype
    kernel: str | None


def _checked_ints(
    x: Any,
    w: IntWeight,
    bias: Tensor | None,
    act: str | None,
    out_dtype: torch.dtype | None,
    kernel: str | None,
) -> _IntArguments:
    checks.check_input("x", x)
    if x.dtype == torch.float32 and x.is_cuda:
        raise TypeError("x must be float16 or bfloat16 beside integer weights on a GPU; convert it")
    blocks, layout = w._blocks, w._layout
    if blocks.ndim != 3:
        raise ValueError(f"w is a stack of shape {list(w.shape)}; pass one of its matrices, w[i]")
    _check_tensors(x, (layout.channels, layout.depth), blocks, bias)
    out_dtype = x.dtype if out_dtype is None else out_dtype
    _check_options(act, out_dtype, kernel)
    return _IntArguments(x, blocks, w._channel_scale, bias, layout, act, out_dtype, kernel)


def _linear_of_ints(arguments: _IntArguments) -> Tensor:
    x, bias = arguments.x, arguments.bias
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _IntsWithGradients.apply(*arguments)  # type: ignore[no-any-return,no-untyped-call]
    return int_linear(*arguments)  # type: ignore[no-any-return]


def _check_options(act: object, out_dtype: object, kernel: object) -> None:
    checks.check_activation(act)
    if not isinstance(out_dtype, torch.dtype) or out_dtype not in INPUT_KERNEL_NAMES:
        raise TypeError(f"out_dtype must be float32, float16 or bfloat16, got {out_dtype!r}")
    if not (kernel is None or isinstance(kernel, str)):
        raise TypeError(f'kernel must be a name such as "portable", got {describe(kernel)}')


def _check_tensors(x: Tensor, w_shape: Sequence[int], w: Tensor, bias: Tensor | None) -> None:
    x_shape = x.shape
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
        _check_first_order(act)
        if act:
            before = fp8_linear(*tensors, x_block, w_block, None, torch.float32, fast_accum, None)
            grad = grad * derivative(act, before)
        grad_x = None
        if ctx.dtype is not None:
            weight = Fp8Tensor(w, w_scale, scaling_of(w_block)).dequantize(ctx.dtype)
            grad_x = grad.to(ctx.dtype) @ weight
        return grad_x, None, None, None, None, _bias_gradient(grad, bias), *[None] * 6


class _IntsWithGradients(torch.autograd.Function):
    """Multiplies by the dequantized w in x's dtype."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        x, blocks, scale, bias, ctx.layout, ctx.act, _, _ = arguments
        ctx.dtype = x.dtype
        ctx.save_for_backward(x if ctx.act else None, blocks, scale, bias)
        return int_linear(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        _, blocks, scale, bias = tensors = ctx.saved_tensors
        _check_first_order(ctx.act)
        if ctx.act:
            before = int_linear(*tensors, ctx.layout, None, torch.float32, None)
            grad = grad * derivative(ctx.act, before)
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = grad.to(ctx.dtype) @ dequantize_ints(blocks, scale, ctx.layout, ctx.dtype)
        return grad_x, None, None, _bias_gradient(grad, bias), *[None] * 4


def _check_first_order(act: str | None) -> None:
    if act in ("gelu", "silu") and torch.is_grad_enabled():
        raise RuntimeError(
            f"twin8.linear has no second derivative with act={act!r}, so its backward pass cannot "
            "take create_graph=True; apply the activation afterwards"
        )


def _bias_gradient(grad: Tensor, bias: Tensor | None) -> Tensor | None:
    if bias is None or not bias.requires_grad:
        return None
    return grad.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32).to(bias.dtype)
