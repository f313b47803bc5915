"""The benchmark of `linear` with integer weights."""

import functools
import importlib
import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from twin8.cli import int_gemms
from twin8.cli.bench.rows import Contenders, Row
from twin8.cli.console import format_table, progress
from twin8.cli.gemms import Shape, check_result, own_kernel, time_gemms
from twin8.cli.int_gemms import RandomIntGemm
from twin8.cli.timing import cold_copies
from twin8.common.errors import first_line
from twin8.ops.tuning.table import INT_MODES

Tensor = torch.Tensor

_CPU_SHAPE = Shape(4, 256, 512)
_BANDS = ((1, 16), (128, 256))
_MOST_ROUNDING_ERROR = {8: 0.03, 4: 0.3}  # a peer rounds the weight by its own rule


def measure(shapes: Sequence[Shape], where: torch.device, full: bool) -> tuple[dict[str, Any], str]:
    """The results as data, and as text."""
    if not shapes and where.type != "cuda":
        shapes = [_CPU_SHAPE]
    work = int_gemms.work_for(shapes)
    notes: list[str] = []
    rows = [
        _time([RandomIntGemm(shape, mode, where) for mode in INT_MODES], full, notes)
        for shape in progress(list(dict(work)), "timing")
    ]
    return {"results": rows}, "\n".join([_describe(rows), *dict.fromkeys(notes)])


def beside_pytorch(gemms: Sequence[RandomIntGemm], rounds: int) -> Row:
    """One row, without Humming. Where the default dequantizes, twin8's own kernel is timed too."""
    own = {
        f"{gemm.mode}, own": (gemm, kernel)
        for gemm in gemms
        if (kernel := own_kernel(gemm.problem, gemm.x.device)) and kernel != gemm.kernel_name(None)
    }
    further = {name: (gemm.ours(kernel), gemm.inputs) for name, (gemm, kernel) in own.items()}
    row = _row(gemms, further, rounds)
    row["kernels"] |= {name: kernel for name, (_, kernel) in own.items()}
    return row


def _time(gemms: Sequence[RandomIntGemm], full: bool, notes: list[str]) -> Row:
    further, on_gpu = Contenders(), gemms[0].x.is_cuda
    for gemm in gemms:
        if not on_gpu or "groups" in gemm.mode:
            continue
        if full:
            further[f"{gemm.mode}, portable"] = gemm.ours("portable"), gemm.inputs
        try:
            further |= _humming(gemm)
        except Exception as error:  # other people's libraries fail in many ways
            notes.append(f"Humming was left out: {first_line(error)}")
    return _row(gemms, further, rounds=15 if on_gpu else 3)


def _row(gemms: Sequence[RandomIntGemm], further: Contenders, rounds: int) -> Row:
    x = gemms[0].x
    contenders: Contenders = {"bf16": (lambda w: x @ w.T, cold_copies(gemms[0].real))}
    contenders |= {gemm.mode: (gemm.ours(None), gemm.inputs) for gemm in gemms}
    times = time_gemms(contenders | further, rounds=rounds)
    return {
        "shape": list(gemms[0].shape),
        "kernels": {gemm.mode: gemm.kernel_name(None) for gemm in gemms},
        "us": {name: round(time, 3) for name, time in times.items()},
    }


def _humming(gemm: RandomIntGemm) -> Contenders:
    (m, n, k), name = gemm.shape, f"Humming {gemm.mode}"
    layer = _humming_layer(n, k, gemm.bits, gemm.x.device)
    # Its own choice for this M. Left alone, it would first compile those for every other.
    choices = importlib.import_module("humming.tune").get_heuristics_config(layer.humming_config)
    chosen = [choice for choice in choices if choice[0] < m <= choice[1]]

    def multiply(weight: Tensor) -> Any:
        layer.weight.data = weight
        return layer(gemm.x, tuning_config=chosen)

    inputs, most = cold_copies(layer.weight.data), _MOST_ROUNDING_ERROR[gemm.bits]
    check_result(multiply(inputs[0]), gemm.x @ gemm.real.T, f"{name} at {gemm.shape}", most)
    return {name: (multiply, inputs)}


@functools.lru_cache(2)
def _humming_layer(n: int, k: int, bits: int, where: torch.device) -> Any:
    make = importlib.import_module("humming.layer").HummingLayer
    layer = make(n, k, {"dtype": f"int{bits}"}, torch_dtype=torch.bfloat16).to(where)
    layer.load_from_unquantized(int_gemms.real_weight(n, k, where))
    layer.transform()
    return layer


def _describe(rows: Sequence[Row]) -> str:
    cells = [
        (
            *(Shape(*row["shape"]), name, row["kernels"].get(name, "portable"), f"{time:.1f}"),
            f"{row['us']['bf16'] / time:.2f}",
            f"{ratio:.2f}" if (ratio := _against_humming(row, name)) else "-",
            f"{100 * (time / row['us'][name[:4]] - 1):+.1f}%" if "groups" in name else "-",
        )
        for row in rows
        for name, time in row["us"].items()
        if name.startswith("int")
    ]
    header = ("MxNxK", "weights", "kernel", "us", "vs bf16", "vs Humming", "cost of groups")
    legend = (
        "Results were checked first. 'vs' is a speed ratio. Groups are of 128, with zero points; "
        "other weights have one scale a channel."
    )
    return "\n".join([format_table(header, cells, left=3), legend, *_means(rows)])


def _against_humming(row: Row, name: str) -> float | None:
    peer: float | None = row["us"].get(f"Humming {name}")
    return peer and peer / row["us"][name]


def _means(rows: Sequence[Row]) -> Iterator[str]:
    for name, band in itertools.product(("int4", "int8"), _BANDS):
        ratios = [_against_humming(row, name) for row in rows if row["shape"][0] in band]
        if len(ratios) == len(band) * len(int_gemms.WEIGHTS) and all(ratios):
            mean = statistics.geometric_mean(filter(None, ratios))
            yield f"Geometric mean of 'vs Humming' at M in {band}, {name}: {mean:.3f}"
