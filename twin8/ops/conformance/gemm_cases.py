"""Cases for the matrix products."""

from typing import NamedTuple

import torch

from twin8.backends.launcher import Device
from twin8.common.formats import resolve_format
from twin8.common.target import Target
from twin8.common.tensor import BY_ROW, Block
from twin8.ops.conformance.cast_cases import noise
from twin8.ops.conformance.compare import Outputs
from twin8.ops.conformance.int_cases import IntCase
from twin8.ops.gemm import launch
from twin8.ops.gemm.kernel import Kernel
from twin8.ops.gemm.problem import GemmProblem, Options, Tensors, problem_of
from twin8.ops.reference import cast
from twin8.ops.reference import linear as reference


class GemmCase(NamedTuple):
    kernel: Kernel
    dtypes: tuple[torch.dtype, torch.dtype]  # in the target's encoding
    options: Options = Options(BY_ROW, BY_ROW, None, torch.bfloat16, False)
    bias_dtype: torch.dtype | None = None
    shape: tuple[int, int, int] = (133, 272, 400)  # M, N, K

    @property
    def family(self) -> str:
        return f"linear, {self.kernel.family}"

    @property
    def exact(self) -> bool:
        return False

    def outputs(self, device: Device | None, target: Target, where: torch.device) -> Outputs:
        rows, cols, depth = self.shape
        x = _operand(rows, depth, self.dtypes[0], self.options.x_block, seed=1)
        w = _operand(cols, depth, self.dtypes[1], self.options.w_block, seed=2)
        bias = noise(cols, seed=3).to(where, self.bias_dtype) if self.bias_dtype else None
        tensors = Tensors(x[0].to(where), x[1].to(where), w[0].to(where), w[1].to(where), bias)
        if device is None:
            return {"product": reference.linear(tensors, self.options)}
        problem = problem_of(tensors, self.options)
        return {"product": launch.prepare(device, problem, self.kernel, (rows, cols))(tensors)}


def product_like(problem: GemmProblem, kernel: Kernel) -> GemmCase | IntCase:
    """A small case that runs the same code, on the targets that check at first use."""
    x, w, kernel = problem.x, problem.w, kernel._replace(splits=min(kernel.splits, 2))
    if problem.ints:
        epilogue = problem.out_dtype, problem.act, problem.bias_dtype
        return IntCase(*problem.ints[2:5], kernel, x.dtype, *epilogue)
    options = Options(x.block, w.block, problem.act, problem.out_dtype, problem.mode == "fast")
    return GemmCase(kernel, (x.dtype, w.dtype), options, problem.bias_dtype)


def _operand(
    rows: int, depth: int, dtype: torch.dtype, block: Block, seed: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Its size varies by row and along the depth, so that no two scales are alike."""
    sizes = (1 + torch.arange(rows)[:, None] / rows) * (2 - torch.arange(depth) / depth)
    real = noise(rows, depth, seed=seed) * sizes.cpu() / 4
    return cast.quantize(real, resolve_format(dtype, False), block=block)
