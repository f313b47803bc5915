"""Which kernel a GEMM gets: by a request, else the tables, else an estimate of its time."""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from twin8.backends.devices import device_of
from twin8.common.formats import ENCODINGS
from twin8.common.target import Target
from twin8.common.torch_compat import is_capturing, stream_of
from twin8.ops import tuning
from twin8.ops.families import Request, Variant, families_of, parse
from twin8.ops.gemm.launches import GemmFamily
from twin8.ops.gemm.library import VendorError
from twin8.ops.gemm.problem import Gemm, Tensors, gemm_of, readable, recoding_may_change
from twin8.ops.gemm.scheduler import cut
from twin8.runtime.cache import forget_plans
from twin8.runtime.conformance import Case, MismatchError, passes_first_use
from twin8.runtime.op import OPS
from twin8.runtime.plan import Call, NothingToLaunchError, Steps, result_of

Tensor = torch.Tensor
CaseLike = Callable[[Gemm, Variant], Case]  # gives a small case that runs the same code
Rerun = Callable[[Tensors, str], Tensor]  # the op again, with the kernel of this name


class Reference(GemmFamily):
    name, rank = "reference", 9

    def absence(self, target: Target) -> str:
        return "the reference runs only CPU tensors, or under TWIN8_KERNELS=0"


class _Handles(threading.local):
    def __init__(self) -> None:
        self.made: set[object] = set()


_handles, _refused_by_vendor = _Handles(), set[object]()


def plan(gemm: Gemm, out: Any, request: str | None, case_like: CaseLike, rerun: Rerun) -> Steps:
    """`gemm` has the tensors as they were given."""
    given, options, target, *_ = gemm
    if not given.w.numel() or given.x.dtype == torch.float32:
        raise NothingToLaunchError
    variant = chosen(as_read(gemm), request, case_like)
    gemm = gemm_of((yield from readable(*gemm[:3], variant.family.recodes)), options, target)
    steps = variant.family.steps(gemm, variant, out)
    may_give_way = request is None and variant.family.calls_library
    own = (
        next((v for v in ranked(gemm) if not v.family.calls_library), None)
        if may_give_way
        else None
    )
    if own is None:
        if may_give_way:
            say_once(f"{target.card} has no FP8 tensor cores, so twin8.linear dequantizes")
        yield from (*steps, case_like(gemm, variant))
    else:
        ((multiply, arguments),), case = steps, case_like(gemm, variant)
        key = target, case, gemm.n
        guarded = _unless_library_fails(multiply, key, lambda tensors: rerun(tensors, str(own)))
        yield from (Call(guarded, arguments), case_like(gemm, own))  # a capture could not check it
    if variant.family.recodes and any(recoding_may_change(t, target) for t in (given.x, given.w)):
        # Both run, since the host would have to wait to learn whether recoding changed a value.
        exact = out.new_empty(out.shape)
        yield from plan(gemm._replace(tensors=given), exact, "dequantize", case_like, rerun)
        yield Call(_keep_true_values, (out, exact, given.x, given.w))


def as_read(gemm: Gemm) -> Gemm:
    """As kernels would get it. Nothing is copied, so only the layouts of its tensors count."""
    return gemm_of(result_of(readable(*gemm[:3])), gemm.options, gemm.target)


def chosen(gemm: Gemm, request: str | None, case_like: CaseLike) -> Variant:
    def is_refused(variant: Variant) -> bool:
        may_be = variant.family.calls_library and request is None
        return may_be and (gemm.target, case_like(gemm, variant), gemm.n) in _refused_by_vendor

    wanted = None if request is None else parse(request, gemm.options.op)
    return next(variant for variant in ranked(gemm, wanted) if not is_refused(variant))


def ranked(gemm: Gemm, request: Request | None = None, tuned: bool = True) -> Iterator[Variant]:
    """The variants that can run it, best first. If the request leaves none, that is an error."""
    reason, found, typical = None, False, gemm.typical()
    for variant in _offered(gemm, typical, request, tuned):
        if why_not := fault(gemm, variant):
            reason = reason or f'kernel "{variant}" cannot run this GEMM: {why_not}'
        elif request or not (variant.family.calls_library and _may_overflow(gemm)):
            found = True
            yield variant._replace(splits=cut(typical, variant).splits)
    if not found:
        raise ValueError(f"{reason}. Leave `kernel` out to have one chosen.")


def fault(gemm: Gemm, variant: Variant) -> Any:
    if not variant.family.runs_on(gemm.target):
        return variant.family.absence(gemm.target) or "the emulator runs only the shared kernels"
    return variant.family.fault(gemm, variant)


def _may_overflow(gemm: Gemm) -> bool:
    """Real weights and plain sums need fp32's range, which bf16 has and fp16 has not."""
    return bool(gemm.tensors.x.dtype == torch.float16)


def _offered(gemm: Gemm, typical: Gemm, request: Request | None, tuned: bool) -> Iterator[Variant]:
    table = tuning.table_for(gemm.target) if tuned else tuning.GENERAL_ONLY
    for name in table.kernels(gemm.options.mode, gemm.m, gemm.n, gemm.k):
        for variant in _completed(parse(name, gemm.options.op), typical):
            if not request or request.admits(variant):
                yield request.applied(variant) if request else variant
    families = (each for each in families_of(gemm.options.op) if each.runs_on(gemm.target))
    defaults = (Request(each, {}) for each in families if each.is_default(typical))
    for wanted in [request] if request else defaults:
        yield from _completed(wanted, typical)


def _completed(request: Request, gemm: Gemm) -> list[Variant]:
    """With what the request leaves open filled in, the most promising first."""
    admitted = filter(request.admits, request.family.candidates(gemm))
    variants = dict.fromkeys(map(request.applied, admitted))
    return sorted(variants, key=functools.partial(request.family.cycles, gemm))


def _unless_library_fails(
    multiply: Callable[..., object], key: Any, own: Callable[[Tensors], Tensor]
) -> Callable[..., object]:
    """twin8's own kernel stands in where the library refuses, is wrong, or would break a capture.

    A library's first call makes a handle, which allocates. PyTorch keeps one for each thread, and
    from 2.12 hipBLASLt's is also for one stream.
    """
    target, case, _ = key

    def guarded(setting: object, out: Tensor, *tensors: Any) -> None:
        handle = out.device, multiply, stream_of(out) if target.is_amd else None
        if handle in _handles.made or not is_capturing(out.device):
            try:
                passes_first_use(OPS[case.op], case, device_of(out), out.device)  # type: ignore[arg-type]
                multiply(setting, out, *tensors)
                _handles.made.add(handle)
                return
            except (VendorError, MismatchError) as error:
                fault = getattr(error, "fault", None)
                told = f"the vendor's GEMM failed its first check: {fault}" if fault else error
                say_once(f"{told}. twin8.linear uses its own kernel for it")
                _refused_by_vendor.add(key)
                forget_plans()
        out.copy_(own(Tensors(*tensors)))

    return guarded


def _keep_true_values(out: Tensor, exact: Tensor, x: Tensor, w: Tensor) -> None:
    """In the rows and columns with an Inf, or with one of FNUZ's largest values."""
    rows, cols = (
        (t.view(torch.uint8) & 0x7F).amax(-1) > ENCODINGS[t.dtype].last_shared_code for t in (x, w)
    )
    torch.where(rows[..., None] | cols, exact, out, out=out)


@functools.cache
def say_once(message: str) -> None:
    warnings.warn(f"{message}.", stacklevel=1)
