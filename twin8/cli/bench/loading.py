"""The benchmark of the host memory that `load` takes, in a new process for each checkpoint."""

import copy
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
from twin8.nn.frozen.making import SCHEMES

_SIZES = (
    Workload("Llama", 8, 768, 1, 1, False, 4096),
    Workload("Llama", 12, 2048, 1, 1, False, 16384),
)


def measure() -> tuple[dict[str, Any], str]:
    rows = []
    for work in progress(_SIZES, "measuring"):
        plain, _ = build(work, torch.device("cpu"))
        for scheme in SCHEMES:
            twin8.freeze(model := copy.deepcopy(plain), scheme)
            rows.append({"name": f"Llama {work.layers}x{work.hidden}, {scheme}", **_sizes(model)})
    cells = [
        (
            *(row["name"], *(row[size] >> 20 for size in ("bytes", "peak", "code"))),
            *(f"{peak / row['bytes']:.2f}" for peak in (row["peak"], row["peak"] - row["code"])),
        )
        for row in rows
    ]
    header = ("model", "checkpoint MiB", "peak MiB", "code MiB", "ratio", "without code")
    legend = (
        "The peak is of resident memory, beyond the imports. Code is the part of it that the "
        "imported libraries page in at first use."
    )
    return {"results": rows}, f"{format_table(header, cells)}\n{legend}"


def _sizes(model: torch.nn.Module) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        twin8.save(model, folder)
        program = f"import sys, {__name__} as bench; bench.print_peak(sys.argv[1])"
        peak, code = subprocess.check_output([sys.executable, "-c", program, folder]).split()
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
    return {"bytes": size, "peak": int(peak), "code": int(code)}


def _memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def print_peak(folder: str) -> None:
    importlib.import_module("transformers.models.llama.modeling_llama")
    before, code = _memory("VmRSS"), _memory("RssFile")
    twin8.load(folder)
    print(_memory("VmHWM") - before, _memory("RssFile") - code)
