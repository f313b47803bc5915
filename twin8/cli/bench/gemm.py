"""The benchmark of `linear`."""

import importlib
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

import twin8
from twin8.backends.devices import device_for
from twin8.cli import gemms
from twin8.cli.bench.rows import Contenders, Row
from twin8.cli.console import format_table, progress
from twin8.cli.gemms import RandomGemm, Shape
from twin8.cli.timing import cold_copies
from twin8.common.errors import first_line
from twin8.common.tensor import Fp8Tensor, scaling_of
from twin8.common.torch_compat import scaled_mm
from twin8.ops.families import own_families
from twin8.ops.tuning.table import MODES

Tensor = torch.Tensor
Multiply = Callable[[Fp8Tensor, Fp8Tensor], Tensor]
Peers = Mapping[str, Callable[[RandomGemm], Multiply]]

_CPU_SHAPE = Shape(64, 256, 512)
_LONG_K = 16384
_LLAMA_MLP = Shape(8192, 14336, 4096)
_PEERS = ("_scaled_mm", "MSLK", "DeepGEMM")


def measure(shapes: Sequence[Shape], where: torch.device, full: bool) -> tuple[dict[str, Any], str]:
    """The results as data, and as text."""
    if not shapes and where.type != "cuda":
        shapes = [_CPU_SHAPE]
    work = gemms.work_for(shapes) if shapes else [*gemms.USUAL, (_LLAMA_MLP, "block")]
    rows = [_time(RandomGemm(*each, where), full) for each in progress(work, "timing")]
    results, text = {"results": rows}, [_describe(rows), *_notes(rows)]
    if full:
        results["errors"] = _errors(where)
        cells = [(row["data"], *(f"{row[m]:.1e}" for m in MODES)) for row in results["errors"]]
        text += ["", format_table((f"relative error at K = {_LONG_K}", *MODES), cells)]
    return results, "\n".join(text)


def measure_blocks(where: torch.device) -> tuple[dict[str, Any], str]:
    """Only the row of block scales at the size of Llama-8B's MLP."""
    shape = _LLAMA_MLP if where.type == "cuda" else _CPU_SHAPE
    rows = [_time(RandomGemm(shape, "block", where), False)]
    return {"results": rows}, "\n".join([_describe(rows), *_notes(rows)])


def beside_pytorch(gemm: RandomGemm, rounds: int) -> Row:
    """One row, without the peers from other libraries, which may compile for minutes."""
    peer = _scaled_mm_of_blocks if gemm.mode == "block" else _scaled_mm
    return _row(gemm, False, {"_scaled_mm": peer}, rounds)


def _time(gemm: RandomGemm, full: bool) -> Row:
    if not gemm.real.is_cuda:
        return _row(gemm, full, {}, rounds=3)
    by_row = {"_scaled_mm": _scaled_mm, "MSLK": _mslk}
    return _row(gemm, full, {"DeepGEMM": _deep_gemm} if gemm.mode == "block" else by_row, rounds=45)


def _row(gemm: RandomGemm, full: bool, peers: Peers, rounds: int) -> Row:
    requests = dict[str, str | None](twin8=None)
    if own := gemms.own_kernel(gemm.problem, gemm.real.device):
        requests["own"] = own
        if full and own.startswith("hopper"):
            # Ping-pong leaves the tensor cores idle while a precise GEMM adds.
            schedule = "pingpong" if gemm.fast else "cooperative"
            requests |= {"128x128": f"hopper-128x128-{schedule}", "128x256": "hopper-128x256"}
            requests["portable"] = "portable"
    contenders: Contenders = {
        name: (gemm.ours(kernel), gemm.inputs) for name, kernel in requests.items()
    }
    absent = {}
    for name, peer in peers.items():
        try:
            contenders[name] = (gemm.contender(peer(gemm), name), gemm.inputs)
        except Exception as error:  # other people's libraries fail in many ways
            absent[name] = first_line(error)
    rows = gemm.shape.m
    contenders["bf16"] = (lambda real: real[:rows] @ real[rows:].T, cold_copies(gemm.real))
    times = gemms.time_gemms(contenders, rounds=rounds)
    return {
        "shape": list(gemm.shape),
        "mode": gemm.mode,
        "kernels": {name: gemm.kernel_name(kernel) for name, kernel in requests.items()},
        "us": {name: round(time, 3) for name, time in times.items()},
        "absent": absent,
    }


def _notes(rows: Sequence[Row]) -> Iterable[str]:
    absent = (each for row in rows for each in row["absent"].items())
    return dict.fromkeys(f"{name} was left out: {reason}" for name, reason in absent)


def _scaled_mm(gemm: RandomGemm) -> Multiply:
    return lambda x, w: scaled_mm(
        x.data, w.data.T, x.scale, w.scale.view(1, -1), None, None, torch.bfloat16, gemm.fast
    )


def _scaled_mm_of_blocks(gemm: RandomGemm) -> Multiply:
    """Only recent CUDA builds have it. It wants both grids of scales column-major."""
    x_scale = gemm.tensors.x_scale.T.contiguous().T
    return lambda x, w: scaled_mm(
        x.data, w.data.T, x_scale, w.scale.T, None, None, torch.bfloat16, False
    )


def _mslk(gemm: RandomGemm) -> Multiply:
    importlib.import_module("mslk.gemm")
    return lambda x, w: torch.ops.mslk.f8f8bf16_rowwise(
        x.data, w.data, x.scale.view(-1), w.scale.view(-1), use_fast_accum=gemm.fast
    )


def _deep_gemm(gemm: RandomGemm) -> Multiply:
    deep_gemm = importlib.import_module("deep_gemm")
    (m, n, _), scale = gemm.shape, gemm.tensors.x_scale
    # It wants x's scales in columns that are aligned to 16 bytes, or it copies them in each call.
    x_scale = scale.new_empty(scale.shape[1], m + -m % 4).T[:m].copy_(scale)

    def multiply(x: Fp8Tensor, w: Fp8Tensor) -> Tensor:
        y = torch.empty(m, n, dtype=torch.bfloat16, device=scale.device)
        # It may compile a kernel for this N and K, which a layer's weight fixes.
        deep_gemm.fp8_gemm_nt((x.data, x_scale), (w.data, w.scale), y, compiled_dims="nk")
        return y

    return multiply


def _describe(rows: Sequence[Row]) -> str:
    names = [*dict.fromkeys(name for row in rows for name in row["us"])]
    ours = [name for name in ("twin8", "own") if name in names]
    header = ("MxNxK", "mode", "kernel", "us", *names, *(f"{name} vs best" for name in ours))
    cells = [
        (
            *(Shape(*row["shape"]), row["mode"], row["kernels"]["twin8"]),
            f"{row['us']['twin8']:.1f}",
            *(_teraflops(row, name) for name in names),
            *(f"{ratio:.3f}" if (ratio := _against_peers(row, name)) else "-" for name in ours),
        )
        for row in rows
    ]
    return "\n".join(
        [
            format_table(header, cells, left=3),
            "Results were checked first. Columns with a contender's name are in TFLOPS. 'own' is "
            "twin8 without the vendor's library.",
            "'vs best' is the speed ratio to the faster FP8 peer in the same mode.",
            *(line for mode in MODES if (line := _mean(rows, mode))),
        ]
    )


def _teraflops(row: Row, name: str) -> str:
    if name not in row["us"]:
        return "-"
    rate = 2 * math.prod(row["shape"]) / row["us"][name] / 1e6
    return f"{rate:.0f}" if rate >= 100 else f"{rate:.3g}"


def _against_peers(row: Row, name: str) -> float | None:
    peers = [row["us"][peer] for peer in _PEERS if peer in row["us"]]
    return min(peers) / row["us"][name] if peers and name in row["us"] else None


def _mean(rows: Sequence[Row], mode: str) -> str | None:
    large = (row for row in rows if row["mode"] == mode and tuple(row["shape"]) in gemms.LARGE)
    ratios = [ratio for row in large if (ratio := _against_peers(row, "own"))]
    if len(ratios) < len(gemms.LARGE):
        return None
    mean = statistics.geometric_mean(ratios)
    return f"Geometric mean of 'own vs best' at M = 16384, {mode}: {mean:.3f}"


def _errors(where: torch.device) -> list[dict[str, Any]]:
    """Against float64 on the same FP8 operands, with fp32 results and an unsplit sum."""
    rows, normal = [], torch.randn(2, 256, _LONG_K, device=where)
    for data, real in (("normal", normal), ("positive", normal.abs())):
        row: dict[str, Any] = {"data": data}
        for mode in MODES:
            scalings = map(scaling_of, gemms.blocks_for(mode))
            x, w = (twin8.quantize(r, scaling=how) for r, how in zip(real, scalings, strict=True))
            exact = x.dequantize(torch.float64) @ w.dequantize(torch.float64).T
            kernel = (family := _own_family(where)) and f"{family}-split1"
            y = twin8.linear(
                x, w, out_dtype=torch.float32, fast_accum=mode == "fast", kernel=kernel
            )
            row[mode] = ((y - exact).norm() / exact.norm()).item()
        rows.append(row)
    return rows


def _own_family(where: torch.device) -> str | None:
    device = device_for(where)
    families = own_families("linear", device.target) if device else []
    return str(families[0]) if families else None
