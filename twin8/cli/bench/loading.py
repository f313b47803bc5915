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
        (row["name"], row["bytes"] >> 20, row["peak"] >> 20, f"{row['peak'] / row['bytes']:.2f}")
        for row in rows
    ]
    table = format_table(("model", "checkpoint MiB", "peak MiB", "ratio"), cells)
    return {"results": rows}, f"{table}\nThe peak is of resident memory, beyond the imports."


def _sizes(model: torch.nn.Module) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        twin8.save(model, folder)
        peak = subprocess.check_output([sys.executable, "-m", __name__, folder])
        return {"bytes": sum(p.stat().st_size for p in Path(folder).iterdir()), "peak": int(peak)}


def _memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    importlib.import_module("transformers.models.llama.modeling_llama")
    before = _memory("VmRSS")
    twin8.load(sys.argv[1])
    print(_memory("VmHWM") - before)
