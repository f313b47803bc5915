"""Measures the kernels that could run a matrix product, for `twin8 tune`."""

import itertools
from collections.abc import Iterable, Mapping

import torch

from twin8.backends.launcher import Device
from twin8.cli.console import build_all, progress
from twin8.cli.int_products import IntProduct
from twin8.cli.products import Product, Shape, time_products
from twin8.cli.timing import Contender
from twin8.common.target import Target
from twin8.ops import tuning
from twin8.ops.gemm import launch
from twin8.ops.gemm.kernel import CLUSTERS, Kernel, own_family, parse
from twin8.ops.gemm.plan import fault, ranked
from twin8.ops.gemm.problem import INT_MODES, GemmProblem, Tensors, problem_of, readable
from twin8.ops.gemm.vendor import VendorError

_VENDOR = Kernel("vendor")
_MOST_TILES, _MOST_INT_KERNELS, _FINALISTS = 4, 10, 3
_NOISE = 0.02  # a kernel must beat the vendor's, or the estimate's choice, by more


def measure(
    work: Iterable[tuple[Shape, str]], device: Device, where: torch.device, source: str
) -> list[tuning.GemmEntry]:
    """Each entry covers the token counts from its own down to just over half of that."""
    entries = []
    for shape, mode in progress(list(work), "timing products"):
        if mode in INT_MODES:
            times = _int_times(IntProduct(shape, mode, where), device)
        else:
            times = _times(Product(shape, mode, where), device)
        for kernel in choose(times):
            entries.append(tuning.GemmEntry(mode, shape.m // 2 + 1, *shape, str(kernel), source))
    return entries


def candidates(problem: GemmProblem, target: Target) -> list[Kernel]:
    """The vendor's, then the most promising tiles, with other clusters and panels too."""
    family = own_family(target)
    tiles = ranked(problem, target, tuning.GENERAL_ONLY, parse(family))
    kernels = [_VENDOR]
    for tile in itertools.islice(tiles, _MOST_TILES):
        kernels.append(tile)
        kernels += [tile._replace(cluster=each) for each in CLUSTERS if family == "hopper"]
        if problem.x.rows > tile.rows:
            kernels += [tile._replace(panel=each) for each in (tile.panel // 2, tile.panel * 2)]
    return [kernel for kernel in dict.fromkeys(kernels) if not fault(kernel, problem, target)]


def int_candidates(problem: GemmProblem, target: Target) -> list[Kernel]:
    """The most promising, and the vendor's 16-bit product where there are rows enough for it."""
    kernels = itertools.islice(ranked(problem, target, tuning.GENERAL_ONLY), _MOST_INT_KERNELS)
    return [*dict.fromkeys([*kernels, *[Kernel("dequantize")] * (problem.x.rows > 64)])]


def choose(times: Mapping[Kernel, float]) -> list[Kernel]:
    """The winner. If it is the vendor's, then also our best, for what that library refuses.

    Of ours, the first in `times` is the estimate's choice.
    """
    expected, *others = (kernel for kernel in times if kernel != _VENDOR)
    rivals = [kernel for kernel in others if times[kernel] * (1 + _NOISE) < times[expected]]
    own = min(rivals, key=times.__getitem__, default=expected)
    return [_VENDOR, own] if times.get(_VENDOR, torch.inf) < times[own] * (1 + _NOISE) else [own]


def _times(product: Product, device: Device) -> dict[Kernel, float]:
    target, options = device.target, product.options
    problem = problem_of(readable(product.tensors, options, target), options)
    kernels = candidates(problem, target)
    _build(kernels, problem, device)

    def contender(kernel: Kernel) -> Contender:
        gemm = launch.prepare(device, problem, kernel, product.shape[:2])
        return product.contender(
            lambda x, w: gemm(
                readable(Tensors(x.data, x.scale, w.data, w.scale, None), options, target)
            ),
            str(kernel),
        )

    contenders: dict[Kernel, tuple[Contender, list[torch.Tensor]]] = {}
    for kernel in kernels:
        try:
            contenders[kernel] = contender(kernel), product.inputs
        except VendorError as error:
            print(f"{product.shape}, {product.mode}: {error}")
    return _race(contenders)


def _int_times(product: IntProduct, device: Device) -> dict[Kernel, float]:
    problem = product.problem(device.target)
    kernels = int_candidates(problem, device.target)
    _build(kernels, problem, device)
    return _race({kernel: (product.ours(str(kernel)), product.inputs) for kernel in kernels})


def _build(kernels: Iterable[Kernel], problem: GemmProblem, device: Device) -> None:
    launches = (launch.main_launch(problem, each, device.target) for each in kernels if each.rows)
    build_all((each.spec for each in launches), device.target, device.compiler)


def _race(contenders: Mapping[Kernel, tuple[Contender, list[torch.Tensor]]]) -> dict[Kernel, float]:
    heats = time_products(contenders, rounds=3)
    finalists = [*list(contenders)[:2], *sorted(heats, key=heats.__getitem__)[:_FINALISTS]]
    return time_products({k: contenders[k] for k in finalists}, rounds=15)
