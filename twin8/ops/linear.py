"""`linear` and `linear_kernel`."""

from collections.abc import Sequence
from typing import Any

import torch

from twin8.backends.devices import device_for
from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.common.tensor import BY_ROW, Fp8Tensor, block_of, describe, scaling_of
from twin8.ops import checks
from twin8.ops.activation import derivative
from twin8.ops.cast.api import quantize
from twin8.ops.checks import requires_grad
from twin8.ops.families import parse
from twin8.ops.gemm import cases as fp8_cases
from twin8.ops.gemm import op as fp8_op
from twin8.ops.gemm.op import fp8_linear
from twin8.ops.gemm.plan import as_read, chosen
from twin8.ops.gemm.problem import gemm_of
from twin8.ops.int_gemm import cases as int_cases
from twin8.ops.int_gemm import op as int_op
from twin8.ops.int_gemm.dequantize import dequantize_ints
from twin8.ops.int_gemm.op import int_linear
from twin8.ops.int_gemm.weight import IntWeight
from twin8.runtime.cache import run

Tensor = torch.Tensor

W_BLOCKS = ((), BY_ROW, (128, 128))
_X_BLOCKS = (*W_BLOCKS, (1, 128))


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
        fast_accum: lets long FP8 sums stay in the tensor cores, which drops their low bits.
        kernel: forces one. It is a name from `linear_kernel`, whole or in part.

    In a backward pass, gradients flow to a float `x` and to `bias`.
    """
    options, operands = flattened(x, w, bias, act, out_dtype, fast_accum, kernel)
    if not (torch.is_grad_enabled() and (requires_grad(x) or requires_grad(bias))):
        return run(_multiply, options, *operands)  # type: ignore[no-any-return]
    if isinstance(w, IntWeight):
        return _IntsWithGradients.apply(*_checked(*options, *operands))  # type: ignore[no-any-return,no-untyped-call]
    real = x if requires_grad(x) else None
    return _WithGradients.apply(real, *_checked(*options, *operands))  # type: ignore[no-any-return,no-untyped-call]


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
    op, cases = (int_op, int_cases) if isinstance(w, IntWeight) else (fp8_op, fp8_cases)
    settings, operands = flattened(x, w, bias, act, out_dtype, fast_accum, kernel)
    tensors, options, _ = op.parse(*_checked(*settings, *operands))
    device = None if tensors.x.dtype == torch.float32 else device_for(tensors.x.device)
    if device is None or not (tensors.x.numel() and tensors.w.numel()):
        return "reference"
    return str(chosen(as_read(gemm_of(tensors, options, device.target)), kernel, cases.like))


def flattened(x: Any, w: Any, bias: Any, *settings: Any) -> tuple[Any, Any]:
    """The options and the operands of `_checked`."""
    if isinstance(w, IntWeight):
        return (w._layout, None, None, *settings), (x, None, w._blocks, w._beside, bias)
    if not isinstance(w, Fp8Tensor):
        raise TypeError(
            f"w must be an Fp8Tensor or an IntWeight, got {describe(w)}; use twin8.quantize() or "
            "twin8.quantize_weight() first"
        )
    scaling, *of_x = (x.scaling, x.data, x.scale) if isinstance(x, Fp8Tensor) else (None, x, None)
    return (None, scaling, w.scaling, *settings), (*of_x, w.data, w.scale, bias)


def _multiply(layout: Any, *others: Any) -> Any:
    return (int_linear if layout else fp8_linear)(*_checked(layout, *others))


def _checked(layout: Any, x_scaling: Any, w_scaling: Any, *others: Any) -> tuple[Any, ...]:
    """The arguments of the op."""
    act, dtype, fast_accum, kernel, x, x_scale, w, w_scale, bias = others
    dtype = checked_result_dtype(layout, x_scaling, dtype, x)
    if layout and w.ndim != 3:
        shape = [w.shape[0], *layout[:2]]
        raise ValueError(
            f"w is a stack of shape {shape}; pass a matrix w[i], or use grouped_linear"
        )
    # Dynamo in PyTorch 2.8 cannot slice a NamedTuple.
    _check_tensors(x, (layout[0], layout[1]) if layout else w.shape, w, bias)
    _check_options(act, kernel, *(("int_linear", x) if layout else ("linear", w)))
    if layout:
        return x, w, w_scale, bias, layout, act, dtype, kernel
    w_block = checked_block("w", w_scaling, W_BLOCKS)
    x, x_scale, x_block = in_fp8(x, x_scale, x_scaling, w_block == (128, 128))
    blocks = x_block, w_block
    return x, x_scale, w, w_scale, bias, *blocks, act, dtype, bool(fast_accum), kernel, False


def checked_result_dtype(layout: Any, x_scaling: Any, dtype: Any, x: Tensor) -> torch.dtype:
    """It also checks x's dtype."""
    if x_scaling is None:
        checks.check_input("x", x)
    if layout and x.dtype == torch.float32 and x.is_cuda:
        raise TypeError("x must be float16 or bfloat16 beside integer weights on a GPU; convert it")
    if dtype is None:
        return torch.bfloat16 if x_scaling else x.dtype
    if not isinstance(dtype, torch.dtype) or dtype not in INPUT_KERNEL_NAMES:
        raise TypeError(f"out_dtype must be float32, float16 or bfloat16, got {dtype!r}")
    return dtype


def in_fp8(x: Tensor, scale: Any, scaling: Any, has_blocks: bool) -> tuple[Any, ...]:
    """Its codes, scale and block. A float x is quantized to suit whether the weight has blocks."""
    if scaling is None:
        q = quantize(x, scaling=(1, 128) if has_blocks else "row")
        x, scale, scaling = q.data, q.scale, q.scaling
    return x, scale, checked_block("x", scaling, _X_BLOCKS)


def _check_options(act: object, kernel: object, op: str, x: Tensor) -> None:
    checks.check_activation(act)
    if not (kernel is None or isinstance(kernel, str)):
        raise TypeError(f'kernel must be a name such as "portable", got {describe(kernel)}')
    if (
        kernel is None
        or torch.compiler.is_compiling()
        or parse(kernel, op).family.name == "reference"
    ):
        return
    if x.dtype == torch.float32:
        raise ValueError(f"kernel {kernel!r} needs x in float16 or bfloat16; convert it")
    if not x.is_meta and device_for(x.device) is None:
        raise ValueError(
            f"kernel {kernel!r} needs tensors on a GPU, with its kernels on; these run the "
            "reference. Leave `kernel` out, or use twin8.emulate()."
        )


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


def checked_block(name: str, scaling: Any, allowed: tuple[tuple[int, ...], ...]) -> tuple[int, ...]:
    block = block_of(scaling)
    if block not in allowed:
        scalings = ", ".join(repr(scaling_of(each)) for each in allowed)
        raise ValueError(
            f"{name} must be scaled by one of {scalings}, got {scaling!r}; quantize it so"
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
        x_block, w_block, act, _, fast_accum, *_ = ctx.options
        _check_first_order(act)
        if act:
            plain = None, torch.float32, fast_accum, None, False
            before = fp8_linear(*tensors, x_block, w_block, *plain)
            grad = grad * derivative(act, before)
        grad_x = None
        if ctx.dtype is not None:
            weight = Fp8Tensor(w, w_scale, scaling_of(w_block)).dequantize(ctx.dtype)
            grad_x = grad.to(ctx.dtype) @ weight
        return grad_x, None, None, None, None, _bias_gradient(grad, bias), *[None] * 7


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
