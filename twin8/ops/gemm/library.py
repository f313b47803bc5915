"""The families that leave the multiplying to cuBLAS or hipBLAS, through PyTorch."""

from typing import Any

import torch

from twin8.common.errors import KernelError, first_line
from twin8.common.target import Target
from twin8.common.tensor import BY_ROW, Block, scaling_of, unchecked
from twin8.common.torch_compat import scaled_mm
from twin8.ops.families import Variant
from twin8.ops.gemm.launches import GemmFamily, finish
from twin8.ops.gemm.problem import Gemm, has_blocks
from twin8.ops.views import is_dense
from twin8.runtime.plan import Call, Steps

Tensor = torch.Tensor

_E5M2 = (torch.float8_e5m2, torch.float8_e5m2fnuz)


class VendorError(KernelError):
    """It turned down a problem in which `fault` finds nothing."""


class Vendor(GemmFamily):
    name, rank, calls_library = "vendor", 1, True

    def runs_on(self, target: Target) -> bool:
        return super().runs_on(target) and not target.emulated

    def fault(self, gemm: Gemm, variant: Variant) -> str | None:
        """It must be one call, in every PyTorch that twin8 supports."""
        (x, _, w, _, bias), (x_block, w_block, act, out_dtype, *_) = gemm.tensors, gemm.options
        tensors = gemm.tensors[gemm.m > 1 :]  # the rows of x may lie apart
        refusals = {
            "has no activation": act is not None,
            "takes only two tensor scales or two row scales": x_block != w_block
            or has_blocks(x_block),
            "needs N to be a multiple of 16": gemm.n % 16 != 0,
            "needs contiguous, aligned tensors": not all(t is None or is_dense(t) for t in tensors),
            "cannot multiply e5m2 by e5m2": x.dtype in _E5M2 and w.dtype in _E5M2,
            "needs w in e4m3 and a bfloat16 result with row scales": x_block == BY_ROW
            and (w.dtype in _E5M2 or out_dtype != torch.bfloat16),
            "takes a bias only in the dtype of a 16-bit result": bias is not None
            and (out_dtype == torch.float32 or bias.dtype != out_dtype),
        }
        return next(
            (f"the vendor's library {why}" for why, holds in refusals.items() if holds), None
        )

    def steps(self, gemm: Gemm, variant: Variant, out: Any) -> Steps:
        yield Call(_multiply, (gemm.options.mode == "fast", out, *gemm.tensors))


def _multiply(fast: bool, out: Tensor, x: Tensor, x_scale: Tensor, w: Tensor, *rest: Any) -> None:
    w_scale, bias = rest
    if x.ndim != 2:
        x, out = x.view(-1, x.shape[-1]), out.view(-1, len(w))
    if x_scale.ndim:
        x_scale, w_scale = x_scale.view(-1, 1), w_scale.view(1, -1)
    try:
        if bias is not None and bias.ndim > 1:
            scaled_mm(x, w.t(), x_scale, w_scale, None, None, out.dtype, fast, out=out)
            out += bias.view_as(out)
        else:
            scaled_mm(x, w.t(), x_scale, w_scale, bias, None, out.dtype, fast, out=out)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        raise VendorError(f"torch._scaled_mm refused the GEMM: {first_line(error)}") from error


class Dequantize(GemmFamily):
    """For a GPU without FP8 tensor cores, and for values that only the other encoding has."""

    name, rank, calls_library, recodes = "dequantize", 3, True, False

    def is_default(self, gemm: Gemm) -> bool:
        return not gemm.target.multiplies_fp8

    def steps(self, gemm: Gemm, variant: Variant, out: Any) -> Steps:
        sums = out.new_empty((1, gemm.m, gemm.n), torch.float32)
        in_bf16 = out.is_cuda and not gemm.target.is_amd and gemm.options.mode != "block"
        yield Call(_sum, (in_bf16, *gemm.options[:2], sums, *gemm.tensors[:4]))
        yield finish(gemm, variant, out, sums)


def _sum(in_bf16: bool, x_block: Block, w_block: Block, sums: Tensor, *tensors: Any) -> None:
    """Every code is exact in bf16. The epilogue applies the scales that are not of blocks."""

    def matrix(data: Tensor, scale: Tensor, block: Block) -> Tensor:
        data = unchecked(data, scale, scaling_of(block)).dequantize() if has_blocks(block) else data
        return data.to(torch.bfloat16 if in_bf16 else torch.float32).reshape(-1, data.shape[-1])

    x, w = map(matrix, tensors[::2], tensors[1::2], (x_block, w_block))
    options: dict[str, Any] = {"out_dtype": torch.float32} if in_bf16 else {}
    torch.mm(x, w.T, out=sums[0], **options)  # autocast leaves alone what has `out`
