"""The ops behind `linear`, on tensors that have been checked."""

import functools
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from twin8.backends.devices import device_of, stream_of
from twin8.backends.launcher import Device
from twin8.common.target import Target
from twin8.common.tensor import Block
from twin8.ops import conformance, tuning
from twin8.ops.conformance.check import MismatchError, is_capturing
from twin8.ops.gemm import launch
from twin8.ops.gemm.kernel import Kernel, parse
from twin8.ops.gemm.plan import ranked
from twin8.ops.gemm.problem import (
    GemmProblem,
    Options,
    Tensors,
    int_options,
    problem_of,
    readable,
    recoding_may_change,
    rows_changed_by_recoding,
)
from twin8.ops.gemm.vendor import VendorError
from twin8.ops.ints.packing import Layout
from twin8.ops.memo import Memo
from twin8.ops.reference import linear as reference
from twin8.ops.registry import define_op
from twin8.ops.tape import as_one_step
from twin8.ops.views import layout_key

Tensor = torch.Tensor

_CALL_A_LIBRARY = ("vendor", "dequantize")


class _Handles(threading.local):
    def __init__(self) -> None:
        self.made: set[object] = set()


_prepared: Memo[launch.PreparedGemm] = Memo()
_refused_by_vendor: Memo[bool] = Memo()
_handles = _Handles()


def kernel_for(tensors: Tensors, options: Options, request: str | None) -> Kernel:
    device = _device_for(tensors.x)
    if device is None or _is_empty(tensors):
        _check_reference_may_run(device, tensors.x, options, request)
        return Kernel("reference")
    problem = problem_of(readable(tensors, options, device.target), options)
    return _chosen(problem, device.target, request)


def _run_fp8(
    x: Tensor,
    x_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    x_block: Block,
    w_block: Block,
    act: str | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
    request: str | None,
) -> Tensor:
    options = Options(tuple(x_block), tuple(w_block), act, out_dtype, fast_accum)
    return _run(Tensors(x, x_scale, w, w_scale, bias), options, request)


def _run_int(
    x: Tensor,
    blocks: Tensor,
    scale: Any,
    bias: Tensor | None,
    layout: Sequence[int],
    act: str | None,
    out_dtype: torch.dtype,
    request: str | None,
) -> Tensor:
    options = int_options(Layout(*layout), act, out_dtype)
    return _run(Tensors(x, None, blocks, scale, bias), options, request)  # type: ignore[arg-type]


def _run(tensors: Tensors, options: Options, request: str | None, own: bool = False) -> Tensor:
    """With `own`, by a kernel that calls no vendor library."""
    device = _device_for(tensors.x)
    key = (device, options, request, own, *[t is None or layout_key(t) for t in tensors])
    if gemm := _prepared.get(key):
        return gemm(tensors)
    if device is None or _is_empty(tensors):
        _check_reference_may_run(device, tensors.x, options, request)
        return reference.linear(tensors, options)
    return _first_call(device, key, tensors, options, request, own)


def _first_call(
    device: Device, key: object, given: Tensors, options: Options, request: str | None, own: bool
) -> Tensor:
    target = device.target
    problem = problem_of(readable(given, options, target), options)
    kernel, has_own = _chosen(problem, target, request, own), target.multiplies_fp8 or options.ints
    if not has_own and request is None:
        _say_once(
            f"{target.card} has no FP8 matrix units, so twin8.linear dequantizes its operands"
        )
    try:
        gemm, checked = _prepare(device, kernel, given, options)
        if kernel.family in _CALL_A_LIBRARY and has_own and request is None:
            gemm = as_one_step(functools.partial(_safe_in_capture, device, kernel, gemm, options))
            # A capture cannot check the kernel that stands in.
            case = conformance.product_like(problem, _chosen(problem, target, None, own=True))
            conformance.passes_first_use(device, given.x.device, case)
            checked &= not is_capturing(given.x.device)  # the library may yet turn it down
        out = gemm(given)
    except VendorError as error:
        if request is not None:
            raise
        _say_once(f"{error}. twin8.linear uses its own kernel for it")
        _refused_by_vendor.remember((target, problem), True)
        return _first_call(device, key, given, options, request, own)
    if checked:
        _prepared.remember(key, gemm)
    return out


def _prepare(
    device: Device, kernel: Kernel, given: Tensors, options: Options
) -> tuple[launch.PreparedGemm, bool]:
    """For tensors like these, and whether its check at first use is done."""
    target, recodes = device.target, kernel.family != "dequantize"  # which reads any encoding
    tensors = readable(given, options, target, recodes)
    problem = problem_of(tensors, options)
    gemm = launch.prepare(device, problem, kernel, (*given.x.shape[:-1], problem.w.rows))
    case = conformance.product_like(problem, kernel)
    try:
        checked = conformance.passes_first_use(device, given.x.device, case)
    except MismatchError as error:
        if kernel.family != "vendor":
            raise
        raise VendorError(f"torch._scaled_mm failed its first check: {error.fault}") from None
    if all(a is b for a, b in zip(given, tensors, strict=True)):
        return gemm, checked

    def copying(unread: Tensors) -> Tensor:
        return gemm(readable(unread, options, target, recodes))

    if recodes and (recoding_may_change(given.x, target) or recoding_may_change(given.w, target)):
        exact, _ = _prepare(device, Kernel("dequantize"), given, options)
        return as_one_step(functools.partial(_with_true_values, copying, exact)), checked
    return as_one_step(copying), checked


def _with_true_values(
    recoding: launch.PreparedGemm, exact: launch.PreparedGemm, tensors: Tensors
) -> Tensor:
    """Both run, since the host would have to wait to learn whether recoding changed a value."""
    (x, _, w, *_), out = tensors, recoding(tensors)
    changed = rows_changed_by_recoding(x)[..., None] | rows_changed_by_recoding(w)
    return torch.where(changed, exact(tensors), out, out=out)


def _safe_in_capture(
    device: Device, kernel: Kernel, gemm: launch.PreparedGemm, options: Options, tensors: Tensors
) -> Tensor:
    """A library's first call makes a handle, which allocates and would break a graph capture.

    PyTorch keeps a handle for each thread. From 2.12, hipBLASLt's is also for one stream.
    """
    x = tensors[0]
    handle = device, kernel.family, stream_of(x) if device.target.is_amd else None
    if handle not in _handles.made and is_capturing(x.device):
        return _run(Tensors(*tensors), options, None, own=True)
    out = gemm(tensors)
    _handles.made.add(handle)
    return out


def _chosen(problem: GemmProblem, target: Target, request: str | None, own: bool = False) -> Kernel:
    wanted = None if request is None else parse(request, bool(problem.ints))
    is_refused = not wanted and (target, problem) in _refused_by_vendor
    left_out = _CALL_A_LIBRARY if own else ("vendor",) * is_refused
    kernels = ranked(problem, target, tuning.table_for(target), wanted)
    return next(kernel for kernel in kernels if kernel.family not in left_out)


def _is_empty(tensors: Tensors) -> bool:
    """There is then nothing to launch."""
    return not (tensors.x.numel() and tensors.w.numel())


def _device_for(x: Tensor) -> Device | None:
    """No kernel takes fp32, which the checks allow only on the CPU."""
    return None if x.dtype == torch.float32 else device_of(x)


def _check_reference_may_run(
    device: Device | None, x: Tensor, options: Options, request: str | None
) -> None:
    family = "reference" if request is None else parse(request, bool(options.ints)).family
    if family != "reference" and x.dtype == torch.float32:
        raise ValueError(f"kernel {request!r} needs x in float16 or bfloat16; convert it")
    if family != "reference" and device is None:
        raise ValueError(
            f"kernel {request!r} needs tensors on a GPU, with its kernels on; these run the "
            "reference. Leave `kernel` out, or use twin8.emulate()."
        )


@functools.cache
def _say_once(message: str) -> None:
    warnings.warn(f"{message}.", stacklevel=1)


fp8_linear = define_op(
    "linear(Tensor x, Tensor x_scale, Tensor w, Tensor w_scale, Tensor? bias, int[] x_block, "
    "int[] w_block, str? act, ScalarType out_dtype, bool fast_accum, str? kernel) -> Tensor",
    _run_fp8,
    lambda x, x_scale, w, w_scale, bias, x_block, w_block, act, out_dtype, *_: x.new_empty(
        (*x.shape[:-1], w.shape[0]), dtype=out_dtype
    ),
)
int_linear = define_op(
    "int_linear(Tensor x, Tensor blocks, Tensor? scale, Tensor? bias, int[] layout, str? act, "
    "ScalarType out_dtype, str? kernel) -> Tensor",
    _run_int,
    lambda x, blocks, scale, bias, layout, act, out_dtype, _: x.new_empty(
        (*x.shape[:-1], layout[0]), dtype=out_dtype
    ),
)
