"""What a cast costs apart from its time on the GPU."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import twin8
from twin8.cli.bench.host import host_times

_FIRST_CALL = """
import sys, time, torch, twin8
x = torch.randn(2048, 12288, dtype=torch.bfloat16, device="cuda")
scale, amax = torch.ones((), device="cuda"), torch.zeros((), device="cuda")
torch.cuda.synchronize()
start = time.perf_counter()
getattr(twin8, sys.argv[1])(x, scale=scale, amax=amax)
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def measure(op: Callable[..., Any], where: torch.device) -> dict[str, Any]:
    x = torch.randn(768, 1024, dtype=torch.bfloat16, device=where)
    scale, amax = torch.ones((), device=where), torch.zeros((), device=where)
    calls: dict[str, Callable[[], object]] = {
        "x.neg()": x.neg,
        "given scale": lambda: op(x, scale=scale, amax=amax),
        "measured scale": lambda: op(x),
    }
    return {
        "host_us": host_times(calls, where),
        "cold_first_call_s": round(_first_call_seconds(op.__name__), 2),
        "extra_bytes": _extra_bytes(op, where),
    }


def describe(costs: dict[str, Any]) -> str:
    host = costs["host_us"]
    times = ", ".join(f"{n} {us:.1f} us ({us / host['x.neg()']:.2f}x)" for n, us in host.items())
    return (
        f"Host time a call: {times}.\n"
        f"First call with a cold cache: {costs['cold_first_call_s']:.2f} s. "
        f"Peak memory beyond the FP8 outputs: {costs['extra_bytes']} bytes."
    )


def _first_call_seconds(op_name: str) -> float:
    with tempfile.TemporaryDirectory() as empty_cache:
        done = subprocess.run(
            [sys.executable, "-c", _FIRST_CALL, op_name],
            cwd=Path(twin8.__file__).parent.parent,  # so that a bare checkout imports too
            env={**os.environ, "TWIN8_CACHE_DIR": empty_cache},
            stdout=subprocess.PIPE,
            check=True,
        )
    return float(done.stdout)


def _extra_bytes(op: Callable[..., Any], where: torch.device) -> int:
    """For the hungriest call: a measured scale, on a view."""
    x = torch.randn(4096, 8200, dtype=torch.bfloat16, device=where)[:, :8192]
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = op(x)
    outputs = x.numel() * (len(result) if isinstance(result, tuple) else 1)
    return torch.cuda.max_memory_allocated() - before - outputs
