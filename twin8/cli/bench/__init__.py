"""Check an op's results, then time it beside its peers and a copy of the same bytes."""

import argparse
import json
import os
from pathlib import Path

import torch

from twin8.backends.devices import device_for
from twin8.cli import gemms, info
from twin8.cli.bench import (
    attention,
    autotune,
    calibration,
    cast,
    decode_attention,
    gemm,
    generate,
    grouped,
    host,
    imported,
    int_gemm,
    layer,
    llama,
    loading,
    mlp,
    moe,
    multi,
    parallel,
    portable,
    recipes,
    serving,
)
from twin8.cli.bench.inputs import read_matrices
from twin8.cli.console import UsageError, best_device, check_writable, writing
from twin8.common.files import write_atomically

_REPORT_VERSION = 1
_CASTS = ("cast-transpose", "quantize")
_OPS = (
    *_CASTS,
    "scalings",
    "fused",
    "multi",
    "gemm",
    "int-gemm",
    "imported",
    "grouped",
    "attention",
    "decode-attention",
    "portable",
    "mlp",
    "layer",
    "llama",
    "moe",
    "parallel",
    "autotune",
    "serving",
    "generate",
    "loading",
    "calibration",
    "host",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "op", nargs="?", default=_OPS[0], choices=_OPS, type=lambda name: name.replace("_", "-")
    )
    data = parser.add_mutually_exclusive_group()
    data.add_argument(
        "--input", type=Path, metavar="FILE.safetensors", help="use this file's matrices"
    )
    data.add_argument(
        "--full",
        action="store_true",
        help="add more variants, such as other scalings, shapes or tiles, and costs on the host",
    )
    gemms.add_shape_argument(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


def run(options: argparse.Namespace) -> int:
    where = best_device()
    workloads, notes = cast.random_workloads(where, options.full), []
    if options.shape and options.op not in ("gemm", "int-gemm", "imported"):
        raise UsageError(f"--shape is for gemm, int-gemm and imported, not for {options.op}")
    if options.input:
        if options.op not in (*_CASTS, "scalings", "fused"):
            raise UsageError(f"{options.op} times random data, and takes no --input")
        matrices, note = read_matrices(options.input)
        workloads, notes = [cast.Workload(*matrix) for matrix in matrices], [note]
    if options.json:
        if options.json.suffix == ".safetensors" or _same_file(options.json, options.input):
            raise UsageError(f"--json would overwrite {options.json}; did you mean --input?")
        check_writable(options.json)

    device = device_for(where)
    name = torch.cuda.get_device_name(where) if where.type == "cuda" else "the CPU"
    print(f"{options.op} on {name}, by {'its kernels' if device else 'the PyTorch reference'}")
    if options.op in _CASTS:
        results, table = cast.measure(options.op == _CASTS[0], workloads, where, options.full)
    elif options.op == "multi":
        results, table = multi.measure(where)
    elif options.op == "gemm":
        results, table = gemm.measure(options.shape, where, options.full)
    elif options.op == "int-gemm":
        results, table = int_gemm.measure(options.shape, where, options.full)
    elif options.op == "imported":
        results, table = imported.measure(options.shape, where, options.full)
    elif options.op == "grouped":
        results, table = grouped.measure(where)
    elif options.op == "moe":
        results, table = moe.measure(where)
    elif options.op == "attention":
        results, table = attention.measure(where, options.full)
    elif options.op == "portable":
        results, table = portable.measure(where)
    elif options.op == "mlp":
        results, table = mlp.measure(where, options.full)
    elif options.op == "layer":
        results, table = layer.measure(where)
    elif options.op == "llama":
        results, table = llama.measure(where, options.full)
    elif options.op == "parallel":
        results, table = parallel.measure(where)
    elif options.op == "autotune":
        results, table = autotune.measure(where)
    elif options.op == "serving":
        results, table = serving.measure(where)
    elif options.op == "generate":
        results, table = generate.measure(where, options.full)
    elif options.op == "decode-attention":
        results, table = decode_attention.measure(where)
    elif options.op == "loading":
        results, table = loading.measure()
    elif options.op == "calibration":
        results, table = calibration.measure(where)
    elif options.op == "host":
        results, table = host.measure(where)
    else:
        loaders = [workload.load for workload in workloads] if options.input else None
        results, table = recipes.measure(options.op, loaders, where, options.full)
    print("\n".join([table, *notes]))

    if options.json:
        machine = info.machine_facts(where)
        report = {"version": _REPORT_VERSION, "op": options.op, "machine": machine, **results}
        with writing(options.json):
            write_atomically(options.json, json.dumps(report, indent=1).encode() + b"\n")
    return 0


def _same_file(path: Path, other: Path | None) -> bool:
    return other is not None and os.path.exists(path) and path.samefile(other)
