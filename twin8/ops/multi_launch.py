"""Runs the tile routine over many matrices in few launches."""

import itertools
import math
import operator
import struct
from collections.abc import Callable, Iterator, Sequence

import torch

from twin8.backends.arguments import Param
from twin8.backends.interface import KernelSpec
from twin8.backends.launcher import Device, Launch, Launcher
from twin8.common.target import Target
from twin8.ops import tuning
from twin8.ops.cast_plan import tiled
from twin8.ops.cast_problem import CastProblem
from twin8.ops.cast_steps import TENSORS, Step
from twin8.ops.packing import PackedResults, Packing

Tensor = torch.Tensor
Place = tuple[int, int]  # one of a call's tensors, and a count of bytes into it

_ROUTINES = {"measure": "measure_tile", "cast_transpose": "cast_tile"}
_MOST_JOBS = 64
_BEYOND_THE_GRID = 2**32 - 1
_NULL: Place = (-1, 0)


class PreparedBatch:
    """Casts of these layouts. It leaves the results of a matrix without elements unwritten."""

    def __init__(
        self,
        device: Device,
        problems: Sequence[CastProblem],
        results: PackedResults,
        table: tuning.Table,
    ) -> None:
        self.results, target, count = results, device.target, len(problems)
        plans = {i: tiled(p, target, table) for i, p in enumerate(problems) if all(p.layout.shape)}
        peaks = [plans[i].scratch.get("peaks") if i in plans else None for i in range(count)]
        self._peaks = Packing([each.shape if each else (0,) for each in peaks], torch.float32)

        def places_of(i: int) -> dict[str, Place]:
            """A call lists q, qt, scales and peaks, and then every x, amax and given scale."""
            scale_starts = results.scales.starts
            return {
                "q": (0, results.q.starts[i]),
                "qt": (1, results.qt.starts[i]),
                "q_scale": (2, 4 * scale_starts[i]),
                "qt_scale": (2, 4 * scale_starts[-count + i]),
                "peaks": (3, 4 * self._peaks.starts[i]),
                **{name: (4 + n * count + i, 0) for n, name in enumerate(("x", "amax", "scale"))},
            }

        self._launches: list[tuple[Launcher, Callable[..., Sequence[int]], Sequence[int]]] = []
        jobs = [(step, places_of(i)) for i, each in plans.items() for step in each.steps]
        for batch in _batches(jobs, target):
            capacity, launch = _batched([step for step, _ in batch], target)
            places = [where.get(name, _NULL) for step, where in batch for name in step.tensors]
            places += [_NULL] * (capacity * len(TENSORS) - len(places))
            which, offsets = zip(*places, strict=True)
            self._launches.append((Launcher(device, launch), operator.itemgetter(*which), offsets))

    def __call__(
        self,
        buffers: Sequence[Tensor],
        xs: list[Tensor],
        scales: list[Tensor],
        amaxes: list[Tensor],
    ) -> None:
        peaks = self._peaks.allocate(xs[0])
        if self._peaks.size:
            peaks.zero_()  # just ahead of the first pass, which counts on it to wait for the input
        tensors = [*buffers, peaks, *xs, *amaxes, *scales]
        starts = list(map(Tensor.data_ptr, tensors))
        if not amaxes:
            starts[4 + len(xs) : 4 + len(xs)] = [0] * len(xs)
        starts.append(0)
        for launcher, pick, offsets in self._launches:
            launcher.at(map(operator.add, pick(starts), offsets), tensors)


Job = tuple[Step, dict[str, Place]]


def _batches(jobs: list[Job], target: Target) -> Iterator[list[Job]]:
    """Jobs that share a kernel, with all first passes before the casts."""
    by_kernel: dict[KernelSpec, list[Job]] = {}
    for job in sorted(jobs, key=lambda job: job[0].launch.spec.name != "measure"):
        by_kernel.setdefault(job[0].launch.spec, []).append(job)
    for spec, alike in by_kernel.items():
        capacity = _capacity(spec, target)
        yield from (alike[first : first + capacity] for first in range(0, len(alike), capacity))


def _capacity(spec: KernelSpec, target: Target) -> int:
    job_bytes = sum(param.size for param in spec.params) + 4
    return min(_MOST_JOBS, 2 ** int(math.log2(target.argument_bytes // job_bytes)))


def _batched(steps: list[Step], target: Target) -> tuple[int, Launch]:
    """`Batch` in tile_routine.cuh. All that follows its pointers is packed here, once."""
    single = steps[0].launch.spec
    (tensors, job), capacity = single.params, _capacity(single, target)
    jobs = b"".join(struct.pack("=" + job.fields, *step.launch.values) for step in steps)
    *firsts, blocks = itertools.accumulate((step.launch.blocks for step in steps), initial=0)
    firsts += [_BEYOND_THE_GRID] * (capacity - len(firsts))
    fields = f"{capacity * tensors.size // 8}Q{capacity * job.size}s{capacity}I"
    defines = (*single.defines, ("ROUTINE", _ROUTINES[single.name]), ("MOST_JOBS", capacity))
    spec = KernelSpec("batch", "batch.cu", defines, 0, (Param(fields, 8),), single.threads)
    return capacity, Launch(spec, blocks, (jobs, *firsts))
