"""Random matrix products for the benchmark and the tuner."""

import argparse
import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import torch

import twin8
from twin8.cli.timing import Contender, cold_copies
from twin8.common.errors import KernelError
from twin8.common.tensor import Fp8Tensor, Scaling, block_of, unchecked
from twin8.ops.gemm.problem import Options, Tensors
from twin8.ops.reference import linear as reference

Tensor = torch.Tensor

_LARGEST_MATRIX = 2**30  # elements
_MOST_ERROR = 1e-2  # bf16's rounding is 2e-3, and a fast sum errs by as much again


class Shape(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


# The layers of Llama 70B and 405B, each split over eight GPUs.
LARGE = tuple(
    Shape(16384, n, k)
    for n, k in (
        *((1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)),
        *((13312, 6656), (13312, 16384), (16384, 6656), (16384, 16384)),
    )
)
DECODING = tuple(Shape(m, 7168, 8192) for m in (1, 16, 128))
WITH_BLOCKS = (Shape(4096, 7168, 8192),)
USUAL = (
    *((shape, mode) for mode in ("fast", "precise") for shape in (*LARGE, *DECODING)),
    *((shape, "block") for shape in WITH_BLOCKS),
)


def shape_argument(text: str) -> Shape:
    sides = re.fullmatch(r"\s*([0-9]{1,10})[x, ]([0-9]{1,10})[x, ]([0-9]{1,10})\s*", text.lower())
    if not sides or not all(map(int, sides.groups())):
        raise argparse.ArgumentTypeError(f"expected MxNxK, such as 4096x7168x8192; got {text!r}")
    m, n, k = map(int, sides.groups())
    if max(m * n, m * k, n * k) > _LARGEST_MATRIX:
        raise argparse.ArgumentTypeError(f"{text} has a matrix of more than 2**30 elements")
    return Shape(m, n, k)


class Product:
    """Normal e4m3 operands and a bf16 result. x and w lie in one tensor, to rotate together."""

    def __init__(self, shape: Shape, mode: str, where: torch.device) -> None:
        self.shape, self.mode, self.fast = shape, mode, mode == "fast"
        scalings: tuple[Scaling, ...] = ((1, 128), (128, 128)) if mode == "block" else ("row", "row")
        self.real = torch.randn(shape.m + shape.n, shape.k, dtype=torch.bfloat16, device=where)
        parts = zip(self.real.split(shape[:2]), scalings, strict=True)
        self._x, self._w = x, w = [twin8.quantize(real, scaling=how) for real, how in parts]
        self.inputs = cold_copies(torch.cat([x.data.view(torch.uint8), w.data.view(torch.uint8)]))
        self.options = Options(*map(block_of, scalings), None, torch.bfloat16, self.fast)  # type: ignore[call-arg,arg-type]
        self.tensors = Tensors(x.data, x.scale, w.data, w.scale, None)
        self._expected = reference.linear(self.tensors, self.options)

    def operands(self, codes: Tensor) -> tuple[Fp8Tensor, Fp8Tensor]:
        x, w = codes.view(self._x.dtype).split(self.shape[:2])
        return (
            unchecked(x, self._x.scale, self._x.scaling),
            unchecked(w, self._w.scale, self._w.scaling),
        )

    def contender(self, multiply: Callable[[Fp8Tensor, Fp8Tensor], Tensor], name: str) -> Contender:
        """Checked against the reference."""
        result = multiply(*self.operands(self.inputs[0]))
        error = torch.linalg.vector_norm(result - self._expected, dtype=torch.float32)
        if not error <= _MOST_ERROR * torch.linalg.vector_norm(self._expected, dtype=torch.float32):
            raise KernelError(f"wrong result from {name} at {self.shape}, {self.mode}")
        result.fill_(torch.nan)  # the next contender gets this memory
        return lambda codes: multiply(*self.operands(codes))

    def ours(self, kernel: str | None) -> Contender:
        multiply = functools.partial(twin8.linear, fast_accum=self.fast, kernel=kernel)
        return self.contender(multiply, self.kernel_name(kernel))

    def kernel_name(self, kernel: str | None) -> str:
        operands = self.operands(self.inputs[0])
        return twin8.linear_kernel(*operands, fast_accum=self.fast, kernel=kernel)
