"""Measures the kernels that could run a matrix product, for `twin8 tune`."""

import itertools
from collections.abc import Iterable, Mapping

import torch

from twin8.backends.launcher import Device
from twin8.cli.console import build_all, progress
from twin8.cli.products import Product, Shape, time_products
from twin8.cli.timing import Contender
from twin8.common.target import Target
from twin8.ops import tuning
from twin8.ops.gemm import launch, steps
from twin8.ops.gemm.kernel import CLUSTERS, Kernel, own_family, parse
from twin8.ops.gemm.plan import fault, ranked
from twin8.ops.gemm.problem import GemmProblem, Tensors, problem_of, readable
from twin8.ops.gemm.vendor import VendorError

_VENDOR = Kernel("vendor")
_MOST_TILES, _FINALISTS = 4, 3
_NOISE = 0.02  # a kernel must beat the vendor's, or the estimate's choice, by more


def measure(
    work: Iterable[tuple[Shape, str]], device: Device, where: torch.device, source: str
) -> list[tuning.GemmEntry]:
    """Each entry covers the token counts from its own down to just over half of that."""
    entries = []
    for shape, mode in progress(list(work), "timing products"):
        for kernel in choose(_times(Product(shape, mode, where), device)):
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
    specs = (steps.main_launch(problem, each, target).spec for each in kernels if each.rows)
    build_all(specs, target, device.compiler)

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
    heats = time_products(contenders, rounds=3)
    finalists = [*list(contenders)[:2], *sorted(heats, key=heats.__getitem__)[:_FINALISTS]]
    return time_products({k: contenders[k] for k in finalists}, rounds=15)
