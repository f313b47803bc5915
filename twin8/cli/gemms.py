"""Random GEMMs for the benchmark and the tuner."""

import argparse
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

import twin8
from twin8.backends.devices import device_for
from twin8.cli.timing import Contender, Key, cold_copies, time_in_turns
from twin8.common.errors import KernelError
from twin8.common.target import Target
from twin8.common.tensor import BY_ROW, Block, Fp8Tensor, scaling_of, unchecked
from twin8.ops.cast import reference as cast
from twin8.ops.gemm import reference
from twin8.ops.gemm.plan import as_read, ranked
from twin8.ops.gemm.problem import Gemm, Options, Tensors, gemm_of
from twin8.ops.tuning.table import MODES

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


def work_for(shapes: Sequence[Shape]) -> Sequence[tuple[Shape, str]]:
    """Each shape in every mode or, without any, Llama's."""
    return [(shape, mode) for mode in MODES for shape in shapes] or USUAL


def blocks_for(mode: str) -> tuple[Block, Block]:
    """How x and w are scaled."""
    return ((1, 128), (128, 128)) if mode == "block" else (BY_ROW, BY_ROW)


def add_shape_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        metavar="MxNxK",
        help="for the GEMMs: take this shape, not the usual ones; it may be repeated",
    )


def time_gemms(
    contenders: Mapping[Key, tuple[Contender, list[Tensor]]], rounds: int
) -> dict[Key, float]:
    """In brief turns. A card at its power limit keeps changing its clock, for all alike."""
    return time_in_turns(contenders, rounds, bytes_a_turn=2**29)


def check_result(result: Tensor, expected: Tensor, source: str, most: float = _MOST_ERROR) -> None:
    error = torch.linalg.vector_norm(result - expected, dtype=torch.float32)
    if not error <= most * torch.linalg.vector_norm(expected, dtype=torch.float32):
        raise KernelError(f"wrong result from {source}")
    result.fill_(torch.nan)  # the next contender gets this memory


def own_kernel(problem: Callable[[Target], Gemm], where: torch.device) -> str | None:
    """The kernel that twin8 would choose without the vendor's library, if it has one there."""
    device = device_for(where)
    variants = ranked(problem(device.target)) if device else ()
    return next((str(each) for each in variants if not each.family.calls_library), None)


def _shape(text: str) -> Shape:
    sides = re.fullmatch(r"\s*([0-9]{1,10})[x, ]([0-9]{1,10})[x, ]([0-9]{1,10})\s*", text.lower())
    if not sides or not all(map(int, sides.groups())):
        raise argparse.ArgumentTypeError(f"expected MxNxK, such as 4096x7168x8192; got {text!r}")
    m, n, k = map(int, sides.groups())
    if max(m * n, m * k, n * k) > _LARGEST_MATRIX:
        raise argparse.ArgumentTypeError(f"{text} has a matrix of more than 2**30 elements")
    return Shape(m, n, k)


class RandomGemm:
    """Normal e4m3 operands and a bf16 result. x and w lie in one tensor, to rotate together."""

    def __init__(self, shape: Shape, mode: str, where: torch.device) -> None:
        self.shape, self.mode, self.fast = shape, mode, mode == "fast"
        x_block, w_block = blocks_for(mode)
        self.options = Options(x_block, w_block, None, torch.bfloat16, self.fast)
        self.real = torch.randn(shape.m + shape.n, shape.k, dtype=torch.bfloat16, device=where)
        fmt = twin8.get_format("e4m3", where)
        x, x_scale = cast.quantize(self.real[: shape.m], fmt, block=x_block)
        w, w_scale = cast.quantize(self.real[shape.m :], fmt, block=w_block)
        self.tensors = Tensors(x, x_scale, w, w_scale, None)
        self.inputs = cold_copies(torch.cat([x.view(torch.uint8), w.view(torch.uint8)]))
        self._expected = reference.linear(self.tensors, self.options)

    def problem(self, target: Target) -> Gemm:
        return as_read(gemm_of(self.tensors, self.options, target))

    def operands(self, codes: Tensor) -> tuple[Fp8Tensor, Fp8Tensor]:
        x, w = codes.view(self.tensors.x.dtype).tensor_split([self.shape.m])
        return (
            unchecked(x, self.tensors.x_scale, scaling_of(self.options.x_block)),
            unchecked(w, self.tensors.w_scale, scaling_of(self.options.w_block)),
        )

    def contender(self, multiply: Callable[[Fp8Tensor, Fp8Tensor], Tensor], name: str) -> Contender:
        """Checked against the reference."""
        result = multiply(*self.operands(self.inputs[0]))
        check_result(result, self._expected, f"{name} at {self.shape}, {self.mode}")
        return lambda codes: multiply(*self.operands(codes))

    def ours(self, kernel: str | None) -> Contender:
        multiply = functools.partial(twin8.linear, fast_accum=self.fast, kernel=kernel)
        return self.contender(multiply, self.kernel_name(kernel))

    def kernel_name(self, kernel: str | None) -> str:
        operands = self.operands(self.inputs[0])
        return twin8.linear_kernel(*operands, fast_accum=self.fast, kernel=kernel)
