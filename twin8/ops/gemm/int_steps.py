"""The launches of a product with integer weights."""

from twin8.backends.arguments import TENSOR_MAP
from twin8.backends.interface import Defines, KernelSpec
from twin8.backends.launcher import Launch
from twin8.common.target import Target
from twin8.common.tensor import ceil_div
from twin8.ops.gemm import steps
from twin8.ops.gemm.kernel import Kernel
from twin8.ops.gemm.problem import STEP_DEPTH, GemmProblem
from twin8.ops.ints.dequantize_launch import STRIP_WAVES, reading
from twin8.ops.ints.packing import BLOCK_CHANNELS

_UNIT_SHARED_BYTES, _RESERVED_BYTES = 228 * 1024, 1024  # the second is for each block
_MOST_STAGES = 16
_BARRIER_BYTES = 2 * 8 * _MOST_STAGES


def main_launch(problem: GemmProblem, kernel: Kernel, target: Target) -> Launch:
    launch = _hopper_launch if kernel.family == "hopper" else _portable_launch
    return launch(problem, kernel, target)


def blocks_a_unit(kernel: Kernel) -> int:
    """On Hopper. Each converts while another multiplies, but tall tiles need room for stages."""
    groups = 4 if kernel.rows < 64 else 2
    return max(groups * BLOCK_CHANNELS // kernel.cols, 1)


def memory(problem: GemmProblem, kernel: Kernel) -> tuple[int, int]:
    """On Hopper: the most stages that fit, and then the size of `Shared`."""
    assert problem.ints is not None
    of_weights = kernel.cols // BLOCK_CHANNELS * sum(problem.ints.sections)
    stage = 2 * kernel.rows * STEP_DEPTH + of_weights
    room = _UNIT_SHARED_BYTES // blocks_a_unit(kernel) - _RESERVED_BYTES - _BARRIER_BYTES
    stages = min(room // stage, _MOST_STAGES)
    return stages, ceil_div(stages * stage + _BARRIER_BYTES, 1024) * 1024


def _portable_launch(problem: GemmProblem, kernel: Kernel, target: Target) -> Launch:
    defines = (*_defines(problem, kernel), ("WAVES", STRIP_WAVES))
    threads = STRIP_WAVES * target.wave
    spec = KernelSpec("int_gemm", "int_gemm.cu", defines, 0, (steps.PRODUCT,), threads)
    return Launch(spec, steps.cut(problem, kernel).pieces, steps.values(problem, kernel))


def _hopper_launch(problem: GemmProblem, kernel: Kernel, target: Target) -> Launch:
    groups, sharing = kernel.cols // BLOCK_CHANNELS, blocks_a_unit(kernel)
    stages, shared_bytes = memory(problem, kernel)
    sums_a_thread = kernel.rows if problem.w.has_blocks else kernel.rows // 2
    serving_waves = 4 if groups * sums_a_thread > 128 else 1
    defines = (
        *_defines(problem, kernel),
        ("SLAB_COLS", kernel.rows),
        ("STAGES", stages),
        ("SERVING_WAVES", serving_waves),
        ("SHARED_BYTES", shared_bytes),
        ("BLOCKS_A_UNIT", sharing),
    )
    path, params = "sm90/int_gemm_hopper.cu", (TENSOR_MAP, steps.PRODUCT)
    threads = (groups * STRIP_WAVES + serving_waves) * target.wave
    spec = KernelSpec("int_gemm_hopper", path, defines, 0, params, threads, shared_bytes)
    blocks = min(steps.cut(problem, kernel).pieces, sharing * target.units)
    return Launch(spec, blocks, steps.values(problem, kernel))


def _defines(problem: GemmProblem, kernel: Kernel) -> Defines:
    assert problem.ints is not None
    return (*reading(problem.ints, problem.x.dtype), *steps.tile_defines(problem, kernel))
