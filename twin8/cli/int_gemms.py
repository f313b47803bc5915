"""Random GEMMs with integer weights, for the benchmark and the tuner."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

import twin8
from twin8.cli.gemms import Shape, check_result
from twin8.cli.timing import Contender, cold_copies
from twin8.common.target import Target
from twin8.common.torch_compat import tree_flatten, tree_unflatten
from twin8.ops.gemm.plan import as_read
from twin8.ops.gemm.problem import Gemm, gemm_of
from twin8.ops.int_gemm.op import parse
from twin8.ops.int_gemm.weight import IntWeight
from twin8.ops.tuning.table import INT_MODES

Tensor = torch.Tensor

WEIGHTS = ((4096, 4096), (4096, 16384), (1536, 12288), (28672, 8192))
ROWS = (1, 16, 128, 256, 4096)


def work_for(shapes: Sequence[Shape]) -> list[tuple[Shape, str]]:
    """Each shape in every mode or, without any, those of large models' layers."""
    shapes = shapes or [Shape(m, *weight) for weight in WEIGHTS for m in ROWS]
    return [(shape, mode) for shape in shapes for mode in INT_MODES]


@functools.lru_cache(1)
def real_weight(n: int, k: int, where: torch.device) -> Tensor:
    return torch.randn(n, k, dtype=torch.bfloat16, device=where).mul_(0.02)


class RandomIntGemm:
    """Of normal bf16 tensors. Only the weight rotates: an input comes straight from another op."""

    def __init__(
        self, shape: Shape, mode: str, where: torch.device, weight: IntWeight | None = None
    ) -> None:
        self.x = torch.randn(shape.m, shape.k, dtype=torch.bfloat16, device=where)
        self.real, grouped = real_weight(shape.n, shape.k, where), mode.endswith("groups")
        if weight is None:
            options = {"group_size": 128, "zero_point": True} if grouped else {}
            weight = twin8.quantize_weight(self.real, int(mode[len("int")]), **options)  # type: ignore[arg-type]
        self.shape, self.mode, self.bits = shape, mode, weight.bits
        (blocks, *self._scales), self._structure = tree_flatten(weight)
        self.inputs = cold_copies(blocks)
        self._expected = self.x.float() @ weight.dequantize().T

    def weight(self, blocks: Tensor) -> IntWeight:
        return tree_unflatten([blocks, *self._scales], self._structure)  # type: ignore[no-any-return]

    def arguments(self) -> tuple[Any, ...]:
        """The op's, but for the kernel."""
        w = self.weight(self.inputs[0])
        return self.x, w._blocks, w._beside, None, w._layout, None, self.x.dtype

    def problem(self, target: Target) -> Gemm:
        return as_read(gemm_of(*parse(*self.arguments(), None)[:2], target))

    def ours(self, kernel: str | None) -> Contender:
        """Checked against the dequantized weight."""

        def multiply(blocks: Tensor) -> Tensor:
            return twin8.linear(self.x, self.weight(blocks), kernel=kernel)

        where = f"{self.kernel_name(kernel)} at {self.shape}, {self.mode}"
        check_result(multiply(self.inputs[0]), self._expected, where)
        return multiply

    def kernel_name(self, kernel: str | None) -> str:
        return twin8.linear_kernel(self.x, self.weight(self.inputs[0]), kernel=kernel)
