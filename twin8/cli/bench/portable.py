"""The shared matrix kernels beside bf16, even on a GPU that would use other kernels."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from twin8.backends.devices import device_for
from twin8.cli.bench.rows import Contenders, Row
from twin8.cli.console import UsageError, format_table, progress
from twin8.cli.gemms import RandomGemm, Shape, check_result, time_gemms
from twin8.cli.int_gemms import RandomIntGemm
from twin8.cli.timing import cold_copies
from twin8.ops.attention import op
from twin8.ops.attention.problem import Options

Tensor = torch.Tensor

_HEAD_SIZE, _MOST_ATTENTION_ERROR = 128, 0.07
_FP8 = [(Shape(m, 8192, 8192), mode) for m in (8192, 16) for mode in ("precise", "block")]
_INTS = [(Shape(m, 28672, 8192), mode) for mode in ("int4", "int4-groups") for m in (16, 64, 256)]
_ATTENTION = [(1, 16, 4096), (4, 32, 4096), (1, 16, 16384)]  # batch, heads and tokens


def measure(where: torch.device) -> tuple[dict[str, Any], str]:
    if (device := device_for(where)) is None:
        raise UsageError("portable times GPU kernels, and none run here")
    works = [functools.partial(_ints, *each) for each in _INTS]
    if device.target.multiplies_fp8:
        works += [functools.partial(_fp8, *each) for each in _FP8]
        works += [functools.partial(_attention, *each) for each in _ATTENTION]
    rows = [work(where) for work in progress(works, "timing")]
    cells = [
        (row["name"], row["kernel"], f"{ours:.1f}", f"{bf16:.1f}", f"{bf16 / ours:.2f}")
        for row in rows
        for ours, bf16 in [row["us"].values()]
    ]
    table = format_table(("problem", "kernel", "us", "bf16 us", "vs bf16"), cells, left=2)
    legend = "Attention is causal, includes its casts, and is timed beside SDPA's flash backend."
    return {"results": rows}, f"{table}\nResults were checked first. {legend}"


def _row(name: str, kernel: str, contenders: Contenders) -> Row:
    times = time_gemms(contenders, rounds=15)
    return {"name": name, "kernel": kernel, "us": {n: round(t, 2) for n, t in times.items()}}


def _ints(shape: Shape, mode: str, where: torch.device) -> Row:
    gemm = RandomIntGemm(shape, mode, where)
    ours, peer = gemm.ours("portable"), functools.partial(F.linear, gemm.x)
    contenders: Contenders = {"twin8": (ours, gemm.inputs), "bf16": (peer, cold_copies(gemm.real))}
    return _row(f"{mode} {shape}", gemm.kernel_name("portable"), contenders)


def _fp8(shape: Shape, mode: str, where: torch.device) -> Row:
    def peer(real: Tensor) -> Tensor:
        return F.linear(*real.tensor_split([shape.m]))

    gemm = RandomGemm(shape, mode, where)
    ours = gemm.ours("portable"), gemm.inputs
    contenders = {"twin8": ours, "bf16": (peer, cold_copies(gemm.real))}
    return _row(f"fp8 {mode} {shape}", gemm.kernel_name("portable"), contenders)


def _attention(batch: int, heads: int, tokens: int, where: torch.device) -> Row:
    options = Options(tokens, tokens, 0, _HEAD_SIZE**-0.5, torch.bfloat16, False)

    def ours(qkv: Tensor) -> Tensor:
        q, k, v = qkv
        return op.attend(op.rounded(q, k, v, op.MEASURED), options, kernel="portable").out

    def peer(qkv: Tensor) -> Tensor:
        q, k, v = qkv
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    shape, name = (3, batch, heads, tokens, _HEAD_SIZE), f"attention {batch}x{heads}x{tokens}"
    inputs = cold_copies(torch.randn(shape, dtype=torch.bfloat16, device=where))
    check_result(ours(inputs[0]), peer(inputs[0]), name, _MOST_ATTENTION_ERROR)
    return _row(name, "portable", {"twin8": (ours, inputs), "bf16": (peer, inputs)})
