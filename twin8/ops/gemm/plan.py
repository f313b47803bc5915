"""Which kernel a product gets: by a request, else the tables, else an estimate of its time."""

from collections.abc import Iterator

import torch

from twin8.common.target import Target
from twin8.ops.gemm import estimate, int_estimate, steps, vendor
from twin8.ops.gemm.kernel import Kernel, Request, absence, own_family, parse
from twin8.ops.gemm.problem import GemmProblem
from twin8.ops.tuning import Table

# With more, it is quicker to dequantize integer weights for the vendor's 16-bit product.
_MOST_PORTABLE_ROWS, _MOST_GROUPED_ROWS = 256, 2048


def ranked(
    problem: GemmProblem, target: Target, table: Table, request: Request | None = None
) -> Iterator[Kernel]:
    """The kernels that can run it, best first. If the request leaves none, that is an error."""
    reason, found = None, False
    for kernel in _offered(problem, target, table, request):
        if not request and _may_overflow(kernel, problem):
            continue
        if why_not := fault(kernel, problem, target):
            reason = reason or f'kernel "{kernel}" cannot run this product: {why_not}'
        else:
            found = True
            yield kernel._replace(splits=steps.cut(problem, kernel).splits)
    if not found:
        raise ValueError(f"{reason}. Leave `kernel` out to have one chosen.")


def fault(kernel: Kernel, problem: GemmProblem, target: Target) -> str | None:
    if reason := absence(kernel.family, target, bool(problem.ints)):
        return reason
    if target.emulated and kernel.family in ("hopper", "vendor"):
        return "the emulator runs only the shared kernels"
    if problem.ints:
        return _int_fault(kernel, problem)
    if kernel.family == "vendor":
        return vendor.fault(problem)
    if kernel.needs_fast_accum and problem.mode != "fast":
        return "its sums fill the registers, so it needs fast_accum=True and no block scales"
    return None


def _int_fault(kernel: Kernel, problem: GemmProblem) -> str | None:
    if kernel.family == "dequantize" and problem.out_dtype != problem.x.dtype:
        return "its result can only have the dtype of x"
    if problem.w.has_blocks and not kernel.takes_int_groups:
        return "with groups, its sums would not fit in the registers"
    return None


def _may_overflow(kernel: Kernel, problem: GemmProblem) -> bool:
    """Real weights and plain sums need fp32's range, which bf16 has and fp16 has not."""
    return kernel.family == "dequantize" and problem.x.dtype == torch.float16


def _offered(
    problem: GemmProblem, target: Target, table: Table, request: Request | None
) -> Iterator[Kernel]:
    shape = problem.x.rows, problem.w.rows, problem.depth
    ints = problem.ints is not None
    for name in table.kernels(problem.mode, *shape):
        for kernel in _completed(parse(name, ints), problem, target):
            if not request or request.admits(kernel):
                yield request.applied(kernel) if request else kernel
    families = _int_families(problem, target) if ints else _families(target)
    for wanted in [request] if request else [parse(family, ints) for family in families]:
        yield from _completed(wanted, problem, target)


def _families(target: Target) -> tuple[str, ...]:
    """In the order of preference, where nothing has been measured."""
    if not target.multiplies_fp8:
        return ("dequantize",)
    return ("hopper",) if own_family(target) == "hopper" else ("vendor", "portable")


def _int_families(problem: GemmProblem, target: Target) -> tuple[str, ...]:
    own, rows = own_family(target), problem.x.rows
    if own == "portable":
        is_tall = rows > _MOST_PORTABLE_ROWS
    else:
        is_tall = problem.w.has_blocks and rows > _MOST_GROUPED_ROWS
    return ("dequantize", own) if is_tall else (own,)


def _completed(request: Request, problem: GemmProblem, target: Target) -> list[Kernel]:
    """With what the request leaves open filled in, the most promising first."""
    model = int_estimate if problem.ints else estimate
    variants = model.variants(request.family, problem, target)
    kernels = dict.fromkeys(request.applied(each) for each in variants if request.admits(each))
    return sorted(kernels, key=lambda kernel: model.cycles(kernel, problem, target))
