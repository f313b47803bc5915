"""The vendor's own library, cuBLASLt or hipBLASLt, through `torch._scaled_mm`."""

import torch

from twin8.common.errors import KernelError, first_line
from twin8.common.tensor import BY_ROW
from twin8.ops.gemm.problem import GemmProblem, Tensors

_E5M2 = (torch.float8_e5m2, torch.float8_e5m2fnuz)


class VendorError(KernelError):
    """It turned down a problem in which `fault` finds nothing, or failed its first check."""


def fault(problem: GemmProblem) -> str | None:
    """Why it cannot run this in one call, in every PyTorch that twin8 supports, or None."""
    x, w = problem.x, problem.w
    by_row, narrow = x.block == BY_ROW, problem.out_dtype != torch.float32
    refusals = {
        "has no activation": problem.act is not None,
        "takes only two tensor scales or two row scales": x.block != w.block or x.has_blocks,
        "needs N to be a multiple of 16": w.rows % 16 != 0,
        "needs contiguous, aligned tensors": not problem.dense,
        "cannot multiply e5m2 by e5m2": x.dtype in _E5M2 and w.dtype in _E5M2,
        "needs w in e4m3 and a bfloat16 result with row scales": by_row
        and (w.dtype in _E5M2 or problem.out_dtype != torch.bfloat16),
        "takes a bias only in the dtype of a 16-bit result": problem.bias_dtype is not None
        and not (narrow and problem.bias_dtype == problem.out_dtype),
    }
    return next((f"the vendor's library {why}" for why, holds in refusals.items() if holds), None)


@torch.no_grad()
def multiply(problem: GemmProblem, tensors: Tensors) -> torch.Tensor:
    x, x_scale, w, w_scale, bias = tensors
    shape = None if x.ndim == 2 else x.shape[:-1]
    if shape is not None:
        x = x.view(-1, problem.depth)
    if problem.x.block:
        x_scale, w_scale = x_scale.view(-1, 1), w_scale.view(1, -1)
    fast = problem.mode == "fast"
    try:
        out = torch._scaled_mm(x, w.t(), x_scale, w_scale, bias, None, problem.out_dtype, fast)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        raise VendorError(f"torch._scaled_mm refused the product: {first_line(error)}") from error
    return out if shape is None else out.view(*shape, -1).detach()  # a view could not be written to
