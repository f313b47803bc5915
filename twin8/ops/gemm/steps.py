"""Each kernel of a product as a launch: its parameters, its grid and its shared memory."""

from typing import NamedTuple

import torch

from twin8.backends.arguments import TENSOR_MAP, Param
from twin8.backends.interface import Defines, KernelSpec
from twin8.backends.launcher import Launch
from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.common.target import Target
from twin8.common.tensor import BY_ROW, ceil_div
from twin8.ops.cast_problem import ACTIVATIONS
from twin8.ops.gemm.kernel import Kernel
from twin8.ops.gemm.problem import STEP_DEPTH, GemmProblem, Operand

PRODUCT = Param("7Q9q6i3I4x", 8)  # `Product` in product.cuh
_BIAS_DTYPES = (None, torch.float32, torch.float16, torch.bfloat16)
_E4M3 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)

_PORTABLE_WAVES = 8
_FINISH_THREADS, _FINISH_RUN = 256, 4

_HOPPER_SHARED_BYTES = 227 * 1024
_GROUP_ROWS, _GROUP_THREADS = 64, 128


class Cut(NamedTuple):
    """How a kernel divides a problem."""

    down: int  # tiles, or clusters of them
    across: int
    splits: int
    steps_a_split: int

    @property
    def pieces(self) -> int:
        return self.down * self.across * self.splits


def cut(problem: GemmProblem, kernel: Kernel) -> Cut:
    """No split is empty, so there may be fewer than the kernel asks for."""
    if not kernel.rows:
        return Cut(1, 1, 1, problem.steps)
    steps_a_split = ceil_div(problem.steps, kernel.splits)
    return Cut(
        ceil_div(problem.x.rows, kernel.rows * kernel.cluster[0]),
        ceil_div(problem.w.rows, kernel.cols * kernel.cluster[1]),
        ceil_div(problem.steps, steps_a_split),
        steps_a_split,
    )


def main_launch(problem: GemmProblem, kernel: Kernel, target: Target) -> Launch:
    launch = _hopper_launch if kernel.family == "hopper" else _portable_launch
    return launch(problem, kernel, target)


def _portable_launch(problem: GemmProblem, kernel: Kernel, target: Target) -> Launch:
    defines = (
        *tile_defines(problem, kernel),
        *_formats(problem),
        ("WAVES", _PORTABLE_WAVES),
    )
    spec = KernelSpec("gemm", "gemm.cu", defines, 0, (PRODUCT,), _PORTABLE_WAVES * target.wave)
    return Launch(spec, cut(problem, kernel).pieces, values(problem, kernel))


def finish_launch(problem: GemmProblem, kernel: Kernel, target: Target) -> Launch:
    defines = (*_epilogue(problem, partial=False), ("WAVES", _FINISH_THREADS // target.wave))
    spec = KernelSpec("gemm_finish", "gemm_finish.cu", defines, 0, (PRODUCT,), _FINISH_THREADS)
    runs = problem.x.rows * ceil_div(problem.w.rows, _FINISH_RUN)
    return Launch(spec, ceil_div(runs, _FINISH_THREADS), values(problem, kernel))


def _hopper_launch(problem: GemmProblem, kernel: Kernel, target: Target) -> Launch:
    groups, cluster = kernel.rows // _GROUP_ROWS, kernel.cluster[0] * kernel.cluster[1]
    staged, has_bias = stages_output(problem, kernel), problem.bias_dtype is not None
    stages, shared_bytes = _hopper_memory(kernel, groups, staged, has_bias)
    defines = (
        *tile_defines(problem, kernel),
        *_formats(problem),
        ("GROUPS", groups),
        ("PINGPONG", int(kernel.pingpong)),
        ("PRECISE", int(problem.mode != "fast")),
        ("SLAB_COLS", kernel.cols // slabs(problem, kernel)),
        ("CLUSTER_ROWS", kernel.cluster[0]),
        ("CLUSTER_COLS", kernel.cluster[1]),
        ("STAGES", stages),
        ("STAGED_OUTPUT", int(staged)),
        ("W_BY_ROW", int(problem.w.block == BY_ROW)),
        ("HAS_BIAS", int(has_bias)),
        ("SHARED_BYTES", shared_bytes),
        ("BLOCKS_A_UNIT", 1),
    )
    params, threads = (*[TENSOR_MAP] * 3, PRODUCT), (1 + groups) * _GROUP_THREADS
    spec = KernelSpec(
        "gemm_hopper", "sm90/gemm_hopper.cu", defines, 0, params, threads, shared_bytes, cluster
    )
    clusters = min(cut(problem, kernel).pieces, target.units // cluster)
    return Launch(spec, clusters * cluster, values(problem, kernel))


def slabs(problem: GemmProblem, kernel: Kernel) -> int:
    """The instructions across a Hopper tile. A precise product keeps a step's sums beside all."""
    if problem.mode == "fast" or kernel.cols <= STEP_DEPTH:
        return 1
    if kernel.cols % STEP_DEPTH == 0:
        return kernel.cols // STEP_DEPTH
    return kernel.cols // 64 if problem.w.has_blocks else 1  # each lies within one block


def stages_output(problem: GemmProblem, kernel: Kernel) -> bool:
    """Whether results leave through the copy engine, which takes aligned rows of 16-bit numbers."""
    suits = problem.out_dtype.itemsize == 2 and problem.w.rows % 8 == 0
    return suits and kernel.cols % 64 == 0 and cut(problem, kernel).splits == 1


def _hopper_memory(kernel: Kernel, groups: int, staged: bool, has_bias: bool) -> tuple[int, int]:
    """The most stages that fit, and then the size of `Shared` in pipeline.cuh."""
    teams = groups if kernel.pingpong else 1
    staging = staged * 2 * kernel.rows * kernel.cols
    terms_and_barriers = teams * 4 * ((1 + has_bias) * kernel.cols + kernel.rows) + 512
    rest = staging + ceil_div(terms_and_barriers, 1024) * 1024
    stage = (kernel.rows + kernel.cols) * STEP_DEPTH
    stages = (_HOPPER_SHARED_BYTES - rest) // stage
    return stages, rest + stages * stage


def tile_defines(problem: GemmProblem, kernel: Kernel) -> Defines:
    return (
        *_epilogue(problem, partial=cut(problem, kernel).splits > 1),
        ("TILE_ROWS", kernel.rows),
        ("TILE_COLS", kernel.cols),
    )


def _formats(problem: GemmProblem) -> Defines:
    return (
        ("X_MANTISSA", 3 if problem.x.dtype in _E4M3 else 2),
        ("W_MANTISSA", 3 if problem.w.dtype in _E4M3 else 2),
    )


def _epilogue(problem: GemmProblem, partial: bool) -> Defines:
    return (
        ("X_BLOCKS", int(problem.x.has_blocks)),
        ("W_BLOCKS", int(problem.w.has_blocks)),
        ("ACTIVATION", ACTIVATIONS[None if partial else problem.act]),
        ("OUTPUT", INPUT_KERNEL_NAMES[torch.float32 if partial else problem.out_dtype]),
        ("PARTIAL", int(partial)),
    )


def values(problem: GemmProblem, kernel: Kernel) -> tuple[int, ...]:
    x, w, (down, across, splits, steps_a_split) = problem.x, problem.w, cut(problem, kernel)
    panel = min(ceil_div(kernel.panel, kernel.cluster[1]), across)
    return (
        *(x.pitch, w.pitch, problem.bias_stride, *_scale_grid(x), *_scale_grid(w)),
        *(x.rows, w.rows, problem.depth, _BIAS_DTYPES.index(problem.bias_dtype)),
        *(splits, steps_a_split, down, across, panel),
    )


def _scale_grid(operand: Operand) -> tuple[int, int, int]:
    return *operand.scale_strides, operand.block[0].bit_length() - 1 if operand.block else 0
