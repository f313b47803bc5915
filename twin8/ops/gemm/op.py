"""The ops behind `linear`, on tensors that have been checked."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from twin8.backends.devices import device_of
from twin8.backends.launcher import Device
from twin8.common.target import Target
from twin8.common.tensor import Block
from twin8.ops import conformance, tuning
from twin8.ops.conformance.check import is_capturing
from twin8.ops.gemm import launch
from twin8.ops.gemm.kernel import Kernel, parse
from twin8.ops.gemm.plan import ranked
from twin8.ops.gemm.problem import GemmProblem, Options, Tensors, int_options, problem_of, readable
from twin8.ops.gemm.vendor import VendorError
from twin8.ops.ints.packing import Layout
from twin8.ops.memo import Memo
from twin8.ops.reference import linear as reference
from twin8.ops.registry import define_op
from twin8.ops.tape import as_one_step
from twin8.ops.views import layout_key

Tensor = torch.Tensor

_prepared: Memo[launch.PreparedGemm] = Memo()
_refused_by_vendor: Memo[bool] = Memo()
_vendor_is_open: set[Device] = set()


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


def _run(tensors: Tensors, options: Options, request: str | None) -> Tensor:
    device = _device_for(tensors.x)
    key = (device, options, request, *[t is None or layout_key(t) for t in tensors])
    if gemm := _prepared.get(key):
        return gemm(tensors)
    if device is None or _is_empty(tensors):
        _check_reference_may_run(device, tensors.x, options, request)
        return reference.linear(tensors, options)
    return _first_call(device, key, tensors, options, request)


def _first_call(
    device: Device, key: object, given: Tensors, options: Options, request: str | None
) -> Tensor:
    target, tensors = device.target, readable(given, options, device.target)
    problem = problem_of(tensors, options)
    kernel, lasts = _chosen(problem, target, request), True
    if kernel.family == "vendor" and request is None and _cannot_open_vendor(device, given.x):
        kernel, lasts = _chosen(problem, target, None, without_vendor=True), False
    if not (target.multiplies_fp8 or options.ints) and request is None:
        _say_once(
            f"{target.card} has no FP8 matrix units, so twin8.linear dequantizes its operands"
        )
    gemm = launch.prepare(device, problem, kernel, (*given.x.shape[:-1], problem.w.rows))
    case = conformance.product_like(problem, kernel)
    try:
        checked, out = conformance.passes_first_use(device, given.x.device, case), gemm(tensors)
    except VendorError as error:
        if request is not None:
            raise
        _say_once(f"{error}. twin8.linear uses its own kernel for it")
        _refused_by_vendor.remember((target, problem), True)
        return _first_call(device, key, given, options, request)
    if kernel.family == "vendor":
        _vendor_is_open.add(device)
    if checked and lasts:
        copies = any(a is not b for a, b in zip(given, tensors, strict=True))
        copying = as_one_step(lambda unread: gemm(readable(unread, options, target)))
        _prepared.remember(key, copying if copies else gemm)
    return out


def _chosen(
    problem: GemmProblem, target: Target, request: str | None, without_vendor: bool = False
) -> Kernel:
    wanted = None if request is None else parse(request, bool(problem.ints))
    without_vendor |= not wanted and (target, problem) in _refused_by_vendor
    kernels = ranked(problem, target, tuning.table_for(target), wanted)
    return next(kernel for kernel in kernels if not (without_vendor and kernel.family == "vendor"))


def _cannot_open_vendor(device: Device, x: Tensor) -> bool:
    """Its first call allocates, which would break a graph's capture."""
    return device not in _vendor_is_open and is_capturing(x.device)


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
