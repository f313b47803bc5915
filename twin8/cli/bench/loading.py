"""The benchmark of the host memory that `twin8 quantize` and `load` take, each in a new process."""

import importlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

import twin8
from twin8.cli.bench.models import Workload, build
from twin8.cli.console import format_table, progress
from twin8.common.tensor_files import entries_of
from twin8.hf.checkpoint import skeleton
from twin8.hf.checkpoint.source import Source
from twin8.nn.frozen.making import SCHEMES

Row = dict[str, Any]

_SIZES = (
    Workload("Llama", 8, 768, 1, 1, False, 4096),
    Workload("Llama", 12, 2048, 1, 1, False, 16384),
    Workload("Qwen3-MoE", 6, 512, 1, 1, False, 4096),
    Workload("Qwen3-MoE", 1, 2048, 1, 1, False, 16384),
)


def measure() -> tuple[dict[str, Any], str]:
    loads, quantizings = [], []
    for work in progress(_SIZES, "measuring"):
        with tempfile.TemporaryDirectory() as folder:
            plain, out = Path(folder, "plain"), Path(folder, "out")
            build(work, torch.device("cpu"))[0].save_pretrained(plain)
            for scheme in SCHEMES:
                name = {"name": f"{work.family} {work.layers}x{work.hidden}, {scheme}"}
                quantizings.append(name | _peak(plain, str(out), "--scheme", scheme))
                loads.append(name | _peak(out))
    parts = (
        "load, against the checkpoint's size",
        _table(loads, "bytes"),
        "\ntwin8 quantize, against the largest tensor",
        _table(quantizings, "largest"),
        "The peak is of resident memory, beyond the imports. Code is the part of it that the "
        "imported libraries page in at first use.",
    )
    return {"results": loads, "quantize": quantizings}, "\n".join(parts)


def _table(rows: list[Row], measure: str) -> str:
    cells = [
        (
            *(row["name"], *(row[size] >> 20 for size in ("bytes", "largest", "peak", "code"))),
            *(f"{peak / row[measure]:.2f}" for peak in (row["peak"], row["peak"] - row["code"])),
        )
        for row in rows
    ]
    sizes = ("checkpoint MiB", "largest MiB", "peak MiB", "code MiB")
    return format_table(("model", *sizes, "ratio", "without code"), cells)


def _peak(folder: Path, *of_quantize: str) -> Row:
    program = f"import sys, {__name__} as bench; bench.print_peak(*sys.argv[1:])"
    command = [sys.executable, "-c", program, str(folder), *of_quantize]
    *_, peak, code = subprocess.check_output(command).split()
    entries = (each for path in folder.glob("*.safetensors") for each in entries_of(path).values())
    size = sum(path.stat().st_size for path in folder.iterdir())
    largest = max(each.size for each in entries)
    return {"bytes": size, "largest": largest, "peak": int(peak), "code": int(code)}


def _memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def print_peak(folder: str, *of_quantize: str) -> None:
    """Of the command, if it is given the rest of its arguments; otherwise of `load`."""
    command = importlib.import_module("twin8.cli")
    skeleton.architecture(Source(folder).config())  # it imports the model's code
    before, code = _memory("VmRSS"), _memory("RssFile")
    if not of_quantize:
        twin8.load(folder)
    elif status := command.main(["quantize", folder, *of_quantize]):
        sys.exit(status)
    print(_memory("VmHWM") - before, _memory("RssFile") - code)
