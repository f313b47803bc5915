"""The benchmark of `cast_transpose` and `quantize`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import twin8
from twin8.cli.bench import overhead, peers
from twin8.cli.bench.rows import copies, describe_rows, difference_from_reference, make_row
from twin8.cli.console import progress
from twin8.cli.timing import Contender, cold_copies
from twin8.common.errors import KernelError
from twin8.common.formats import LEAST_AMAX, Format
from twin8.ops.cast.problem import Operands, Recipe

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
    lines = [
        describe_rows(rows, peers.NAMES),
        *field.notes,
        *([overhead.describe(costs)] if costs else []),
    ]
    return {"results": rows, **({"overhead": costs} if costs else {})}, "\n".join(lines)


def beside_pytorch(transpose: bool, workload: Workload, where: torch.device) -> dict[str, Any]:
    """One row, without torch.compile and Triton, which take longer to compile than all the rest."""
    op = twin8.cast_transpose if transpose else twin8.quantize
    field = peers.Peers(transpose, where, compilers=False)
    return _measure(op, field, workload, where) | {"absent": field.absent}


def _measure(
    op: Callable[..., Any], field: peers.Peers, workload: Workload, where: torch.device
) -> dict[str, Any]:
    loaded = workload.load()
    x = loaded.to(where).flatten(0, -2)
    fmt = twin8.get_format(workload.fmt, where)
    peak = x.nan_to_num(0, 0, 0).abs().max().float().clamp(min=LEAST_AMAX)
    scale = None if workload.measured else peak / twin8.get_format(workload.fmt, "cpu").max
    amax = torch.zeros((), device=where)
    ours: Contender = functools.partial(op, fmt=workload.fmt, scale=scale, amax=amax)
    result: Any = ours(x)
    q = _checked(workload.name, result if field.transpose else (result,), x, fmt, scale, amax)

    # A measured scale reads x twice.
    moved = x.nbytes * (1 + workload.measured) + x.numel() * (1 + field.transpose)
    inputs = cold_copies(x)
    contenders = {"twin8": (ours, inputs), **copies(moved, where)}
    if workload.with_peers:
        contenders |= {name: (peer, inputs) for name, peer in field.ready(x, q, fmt, amax).items()}
    return make_row(workload.name, loaded.shape, x.dtype, workload.fmt, moved, contenders)


def _checked(
    name: str,
    results: tuple[twin8.Fp8Tensor, ...],
    x: Tensor,
    fmt: Format,
    scale: Tensor | None,
    amax: Tensor,
) -> twin8.Fp8Tensor:
    q, recipe = results[0], Recipe(fmt, transpose=len(results) == 2)
    fault = difference_from_reference(results, recipe, Operands(x, scale, amax))
    # On the CPU that compared the reference with itself, so the rounding error is bounded too:
    # half a step of two mantissa bits, or of a subnormal.
    if not fault and ((q.dequantize() - x).abs() > x.abs() * 0.126 + q.scale * 2**-9).any():
        fault = "some values are more than half a step from the input"
    if fault:
        raise KernelError(f"wrong result for {name} {list(x.shape)}: {fault}")
    return q
