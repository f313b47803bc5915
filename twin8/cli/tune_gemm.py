"""Measures the kernels that could run a GEMM, for `twin8 tune`."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch

from twin8.backends.launcher import Device
from twin8.cli.console import build_all, progress
from twin8.cli.gemms import RandomGemm, Shape, time_gemms
from twin8.cli.int_gemms import RandomIntGemm
from twin8.cli.timing import Contender
from twin8.common.errors import KernelError
from twin8.ops import tuning
from twin8.ops.families import Variant, parse
from twin8.ops.gemm.library import VendorError
from twin8.ops.gemm.op import fp8_linear
from twin8.ops.gemm.plan import fault, ranked
from twin8.ops.gemm.problem import Gemm
from twin8.ops.int_gemm import op as int_op
from twin8.ops.tuning.table import INT_MODES
from twin8.runtime.op import Op
from twin8.runtime.plan import Launch, plan_of

(_VENDOR,) = parse("vendor", "linear").family.variants()
(_DEQUANTIZE,) = parse("dequantize", "int_linear").family.variants()
_MOST_TILES, _MOST_INT_KERNELS, _FINALISTS = 4, 10, 3
_NOISE = 0.02  # a kernel must beat the vendor's, or the estimate's choice, by more


def measure(
    work: Iterable[tuple[Shape, str]],
    device: Device,
    where: torch.device,
    source: str,
    without: Collection[str] = (),
) -> list[tuning.GemmEntry]:
    """Each entry covers the token counts from its own down to just over half of that.

    The families that `without` names are neither run nor chosen.
    """
    entries = []
    for shape, mode in progress(list(work), "timing gemms"):
        if mode in INT_MODES:
            times = _int_times(RandomIntGemm(shape, mode, where), device, without)
        else:
            times = _times(RandomGemm(shape, mode, where), device, without)
        for kernel in choose(times) if times else ():
            entries.append(tuning.GemmEntry(mode, shape.m // 2 + 1, *shape, str(kernel), source))
    return entries


def candidates(gemm: Gemm, without: Collection[str] = ()) -> list[Variant]:
    """The vendor's, then the most promising tiles, with other clusters and panels too."""
    variants = [_VENDOR]
    own = (each for each in _promising(gemm, without) if not each.family.calls_library)
    for tile in itertools.islice(own, _MOST_TILES):
        variants += [tile, *(tile._replace(cluster=each) for each in tile.family.clusters)]
        if gemm.m > tile.rows:
            variants += [tile._replace(panel=each) for each in (tile.panel // 2, tile.panel * 2)]
    allowed = (each for each in dict.fromkeys(variants) if each.family.name not in without)
    return [variant for variant in allowed if not fault(gemm, variant)]


def int_candidates(gemm: Gemm, without: Collection[str] = ()) -> list[Variant]:
    """The most promising, and the vendor's 16-bit GEMM where there are rows enough for it."""
    variants = _promising(gemm, without)[:_MOST_INT_KERNELS]
    may_dequantize = gemm.m > 64 and _DEQUANTIZE.family.name not in without
    return [*dict.fromkeys([*variants, *[_DEQUANTIZE] * may_dequantize])]


def _promising(gemm: Gemm, without: Collection[str]) -> list[Variant]:
    variants = [each for each in ranked(gemm, tuned=False) if each.family.name not in without]
    if all(each.family.calls_library for each in variants):
        raise KernelError(f"none of twin8's kernels is left for {gemm.m}x{gemm.n}x{gemm.k}")
    return variants


def choose(times: Mapping[Variant, float]) -> list[Variant]:
    """The winner. If it is the vendor's, then also our best, for what that library refuses.

    Of ours, the first in `times` is the estimate's choice.
    """
    expected, *others = (kernel for kernel in times if kernel != _VENDOR)
    rivals = [kernel for kernel in others if times[kernel] * (1 + _NOISE) < times[expected]]
    own = min(rivals, key=times.__getitem__, default=expected)
    return [_VENDOR, own] if times.get(_VENDOR, torch.inf) < times[own] * (1 + _NOISE) else [own]


def _times(gemm: RandomGemm, device: Device, without: Collection[str]) -> dict[Variant, float]:
    tensors, options, problem = gemm.tensors, gemm.options, gemm.problem(device.target)
    if _VENDOR.family.name in without and next(ranked(problem, tuned=False)) == _VENDOR:
        # An entry would displace a library that may be far faster, and is checked at first use.
        print(f"{gemm.shape}, {gemm.mode}: no entry, since the default is the vendor's library")
        return {}
    kernels = candidates(problem, without)
    _build(fp8_linear, [(*tensors, *options[:5], str(each), False) for each in kernels], device)

    def contender(kernel: Variant) -> Contender:
        settings = None, *options[:5], str(kernel), False
        return gemm.contender(
            lambda x, w: fp8_linear(x.data, x.scale, w.data, w.scale, *settings), str(kernel)
        )

    contenders: dict[Variant, tuple[Contender, list[torch.Tensor]]] = {}
    for kernel in kernels:
        try:
            contenders[kernel] = contender(kernel), gemm.inputs
        except VendorError as error:
            print(f"{gemm.shape}, {gemm.mode}: {error}")
    return _race(contenders)


def _int_times(
    gemm: RandomIntGemm, device: Device, without: Collection[str]
) -> dict[Variant, float]:
    arguments, kernels = gemm.arguments(), int_candidates(gemm.problem(device.target), without)
    _build(int_op.int_linear, [(*arguments, str(each)) for each in kernels], device)
    return _race({kernel: (gemm.ours(str(kernel)), gemm.inputs) for kernel in kernels})


def _build(op: Op, calls: Iterable[Sequence[object]], device: Device) -> None:
    steps = (step for call in calls for step in plan_of(*op.split(call), device.target).steps)
    specs = (step.spec for step in steps if isinstance(step, Launch))
    build_all(specs, device.target, device.compiler)


def _race(
    contenders: Mapping[Variant, tuple[Contender, list[torch.Tensor]]],
) -> dict[Variant, float]:
    heats = time_gemms(contenders, rounds=3)
    finalists = [*list(contenders)[:2], *sorted(heats, key=heats.__getitem__)[:_FINALISTS]]
    return time_gemms({k: contenders[k] for k in finalists}, rounds=15)
