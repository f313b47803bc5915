"""The benchmark of `cast_transpose` and `quantize`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import twin8
from twin8.cli.bench import overhead, peers
from twin8.cli.console import format_table, progress
from twin8.cli.timing import Contender, cold_copies, time_in_turns
from twin8.common.errors import KernelError
from twin8.common.formats import INPUT_KERNEL_NAMES, LEAST_AMAX, Format
from twin8.ops.conformance import first_difference
from twin8.ops.reference import cast as reference

Tensor = torch.Tensor

_GPU_SHAPES = (
    (2048, 12288),
    (256, 65536),
    (65536, 128),
    (768, 1024),
    (16384, 8192),
    (8192, 28672),
)
_CPU_SHAPES = ((768, 1024), (65536, 128))


class Workload(NamedTuple):
    name: str
    load: Callable[[], Tensor]
    fmt: str = "e4m3"
    measured: bool = False
    with_peers: bool = True


def random_workloads(where: torch.device, full: bool) -> list[Workload]:
    def normal(rows: int, cols: int, dtype: torch.dtype = torch.bfloat16, skip: int = 0) -> Any:
        def load() -> Tensor:
            values = torch.randn(skip + rows * cols, dtype=dtype, device=where)
            return values[skip:].view(rows, cols)

        return load

    shapes = _GPU_SHAPES if where.type == "cuda" else _CPU_SHAPES
    workloads = [Workload("given scale", normal(*shape)) for shape in shapes]
    if full:
        variant = functools.partial(Workload, with_peers=False)
        large = [shape for shape in shapes if shape != (768, 1024)]
        workloads += [variant("fp32 input", normal(*shape, torch.float32)) for shape in large]
        workloads += [variant("e5m2 output", normal(*shape), "e5m2") for shape in large]
        workloads += [variant("measured scale", normal(*shape), measured=True) for shape in large]
        workloads.append(variant("ragged", normal(4097, 12289)))
        workloads.append(variant("misaligned", normal(4096, 12288, skip=1)))
    return workloads


def measure(
    transpose: bool, workloads: list[Workload], where: torch.device, full: bool
) -> tuple[dict[str, Any], str]:
    """The results as data, and as text."""
    op = twin8.cast_transpose if transpose else twin8.quantize
    costs = overhead.measure(op, where) if full and where.type == "cuda" else None
    field = peers.Peers(transpose, where)
    rows = [_measure(op, field, workload, where) for workload in progress(workloads, "timing")]
    names = [name for name in peers.NAMES if any(name in row["us"] for row in rows)]
    header = ("input", "shape", "dtype", "twin8 us", "GB/s", "of copy", *(f"vs {n}" for n in names))
    lines = [
        format_table(header, [_cells(row, names) for row in rows], left=3),
        "Results were checked first. 'of copy' and 'vs' are speed ratios: higher is faster.",
        *field.notes,
        *([overhead.describe(costs)] if costs else []),
    ]
    return {"results": rows, **({"overhead": costs} if costs else {})}, "\n".join(lines)


def _cells(row: dict[str, Any], peer_names: list[str]) -> list[str]:
    times, ours = row["us"], row["us"]["twin8"]
    return [
        row["name"],
        "x".join(map(str, row["shape"])),
        row["dtype"],
        f"{ours:.1f}",
        f"{row['bytes'] / ours / 1e3:.1f}",
        f"{times['copy'] / ours:.3f}",
        *(f"{times[name] / ours:.2f}x" if name in times else "-" for name in peer_names),
    ]


def _measure(
    op: Callable[..., Any], field: peers.Peers, workload: Workload, where: torch.device
) -> dict[str, Any]:
    loaded = workload.load()
    x = loaded.to(where).flatten(0, -2)
    fmt = twin8.get_format(workload.fmt, where)
    peak = x.nan_to_num(0, 0, 0).abs().max().float().clamp(min=LEAST_AMAX)
    scale = None if workload.measured else peak / twin8.get_format(workload.fmt, "cpu").max
    amax = torch.zeros((), device=where)
    ours = functools.partial(op, fmt=workload.fmt, scale=scale, amax=amax)
    result = ours(x)
    q = _checked(workload.name, result if field.transpose else (result,), x, fmt, scale, amax)

    # A measured scale reads x twice. A copy moves each of its bytes twice.
    moved = x.nbytes * (1 + workload.measured) + x.numel() * (1 + field.transpose)
    inputs = cold_copies(x)
    words = cold_copies(torch.rand(max(1, moved // 8), dtype=torch.float32, device=where))
    contenders: dict[str, tuple[Contender, list[Tensor]]] = {
        "twin8": (ours, inputs),
        "memcpy": (torch.clone, words),
        "elementwise copy": (torch.neg, words),
    }
    if workload.with_peers:
        contenders |= {name: (peer, inputs) for name, peer in field.ready(x, q, fmt, amax).items()}
    times = time_in_turns(contenders, rounds=9 if x.is_cuda else 3)
    times["copy"] = min(times["memcpy"], times["elementwise copy"])
    return {
        "name": workload.name,
        "shape": list(loaded.shape),
        "dtype": INPUT_KERNEL_NAMES[x.dtype].lower(),
        "fmt": workload.fmt,
        "bytes": moved,
        "us": {name: round(time, 3) for name, time in times.items()},
    }


def _checked(
    name: str,
    results: tuple[twin8.Fp8Tensor, ...],
    x: Tensor,
    fmt: Format,
    scale: Tensor | None,
    amax: Tensor,
) -> twin8.Fp8Tensor:
    q, expected_amax = results[0], torch.zeros_like(amax)
    data, transposed, expected_scale = reference.cast_transpose(x, fmt, scale, expected_amax)
    fault = first_difference(
        ("scale", "amax", "q", "qt")[: 2 + len(results)],
        (q.scale, amax, *(result.data for result in results)),
        (expected_scale, expected_amax, data, transposed)[: 2 + len(results)],
    )
    # On the CPU that compared the reference with itself, so the rounding error is bounded too:
    # half a step of two mantissa bits, or of a subnormal.
    if not fault and ((q.dequantize() - x).abs() > x.abs() * 0.126 + q.scale * 2**-9).any():
        fault = "some values are more than half a step from the input"
    if fault:
        raise KernelError(f"wrong result for {name} {list(x.shape)}: {fault}")
    return q
