"""The benchmark of the 4-bit weights that only checkpoints have, beside twin8's own int4."""

from collections.abc import Sequence
from typing import Any

import torch

from twin8.cli import int_gemms
from twin8.cli.console import format_table, progress
from twin8.cli.gemms import Shape, time_gemms
from twin8.cli.int_gemms import RandomIntGemm
from twin8.ops.int_gemm import fp4
from twin8.ops.int_gemm.quantize import quantize_weight
from twin8.ops.int_gemm.weight import IntWeight, from_fp4, with_order

_CPU_SHAPE = Shape(4, 64, 256)
_WEIGHTS = ((4096, 4096), (6144, 4096), (4096, 14336), (28672, 4096), (28672, 8192))
_PLAIN, KINDS = "int4-groups", ("mxfp4", "nvfp4", "activation order")


def measure(shapes: Sequence[Shape], where: torch.device, full: bool) -> tuple[dict[str, Any], str]:
    """The results as data, and as text."""
    usual = [Shape(m, *weight) for weight in _WEIGHTS for m in (1, 16, *[128, 1024] * full)]
    shapes = shapes or (usual if where.type == "cuda" else [_CPU_SHAPE])
    rows = [_time(shape, where) for shape in progress(shapes, "timing")]
    cells = [
        (
            *(Shape(*row["shape"]), f"{row['us'][_PLAIN]:.1f}"),
            *(f"{row['us'][kind] / row['us'][_PLAIN] - 1:+.0%}" for kind in KINDS),
        )
        for row in rows
    ]
    legend = (
        "Results were checked first. The last columns are the extra time over int4 in groups of "
        "128 with zero points, which is what freeze makes."
    )
    return {"results": rows}, f"{format_table(('MxNxK', 'int4 us', *KINDS), cells)}\n{legend}"


def random_weight(kind: str, n: int, k: int, where: torch.device) -> IntWeight:
    if kind == KINDS[-1]:
        real = int_gemms.real_weight(n, k, where)
        order = torch.randperm(k, dtype=torch.int32, device=where)
        return with_order(quantize_weight(real, 4, group_size=128, zero_point=True), order)

    def random_bytes(least: int, most: int, block: int) -> torch.Tensor:
        return torch.randint(least, most, (n, -(-k // block)), dtype=torch.uint8, device=where)

    if kind == "mxfp4":
        return from_fp4(random_bytes(0, 16, 1), random_bytes(118, 122, fp4.MX_BLOCK), None)
    scales = random_bytes(96, 120, fp4.NV_BLOCK).view(torch.float8_e4m3fn)
    return from_fp4(random_bytes(0, 16, 1), scales, torch.full((n,), 1e-4, device=where))


def _time(shape: Shape, where: torch.device) -> dict[str, Any]:
    gemms = {_PLAIN: RandomIntGemm(shape, _PLAIN, where)}
    for kind in KINDS:
        gemms[kind] = RandomIntGemm(shape, kind, where, random_weight(kind, *shape[1:], where))
    contenders = {name: (gemm.ours(None), gemm.inputs) for name, gemm in gemms.items()}
    times = time_gemms(contenders, rounds=15 if where.type == "cuda" else 3)
    return {"shape": list(shape), "us": {name: round(time, 3) for name, time in times.items()}}
