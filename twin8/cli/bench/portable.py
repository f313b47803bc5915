"""The shared matrix kernels beside bf16, even on a GPU that would use other kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from twin8.backends.devices import device_for
from twin8.cli.bench.attention import MOST_ERROR, PASSES
from twin8.cli.bench.rows import Contenders, Row
from twin8.cli.console import UsageError, format_table, progress
from twin8.cli.gemms import RandomGemm, Shape, check_result, time_gemms
from twin8.cli.int_gemms import RandomIntGemm
from twin8.cli.timing import cold_copies
from twin8.ops.attention import op
from twin8.ops.attention.problem import Operands, Options, band

Tensor = torch.Tensor

_HEAD_SIZE, _ROUNDS = 128, 15
_FP8 = [(Shape(m, 8192, 8192), mode) for m in (8192, 16) for mode in ("precise", "block")]
_INTS = [(Shape(m, 28672, 8192), mode) for mode in ("int4", "int4-groups") for m in (16, 64, 256)]
# Batch, heads, tokens, and whether it is the backward pass.
_ATTENTION = [
    (1, 16, 4096, False),
    (4, 32, 4096, False),
    (1, 16, 16384, False),
    (4, 32, 4096, True),
]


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
    legend = (
        "Attention is causal, includes its casts, and is timed beside SDPA's flash backend.\n"
        "Its backward pass is the time of both passes less that of the forward pass."
    )
    return {"results": rows}, f"{table}\nResults were checked first. {legend}"


def _row(name: str, kernel: str, times: dict[str, float]) -> Row:
    return {"name": name, "kernel": kernel, "us": {n: round(t, 2) for n, t in times.items()}}


def _ints(shape: Shape, mode: str, where: torch.device) -> Row:
    gemm = RandomIntGemm(shape, mode, where)
    ours, peer = gemm.ours("portable"), functools.partial(F.linear, gemm.x)
    contenders: Contenders = {"twin8": (ours, gemm.inputs), "bf16": (peer, cold_copies(gemm.real))}
    return _row(f"{mode} {shape}", gemm.kernel_name("portable"), time_gemms(contenders, _ROUNDS))


def _fp8(shape: Shape, mode: str, where: torch.device) -> Row:
    def peer(real: Tensor) -> Tensor:
        return F.linear(*real.tensor_split([shape.m]))

    gemm = RandomGemm(shape, mode, where)
    ours = gemm.ours("portable"), gemm.inputs
    contenders = {"twin8": ours, "bf16": (peer, cold_copies(gemm.real))}
    return _row(
        f"fp8 {mode} {shape}", gemm.kernel_name("portable"), time_gemms(contenders, _ROUNDS)
    )


def _attention(batch: int, heads: int, tokens: int, backward: bool, where: torch.device) -> Row:
    first, last = band(True, None, 0, tokens, tokens)
    options = Options(tokens, _HEAD_SIZE, first, last, _HEAD_SIZE**-0.5, 0.0, torch.bfloat16, False)

    def ours(passes: str, data: Tensor) -> Sequence[Tensor]:
        q, k, v, of_out = data
        operands = Operands(q, *op.tiles_of(k, v))
        result = op.attend(operands, options, kernel="portable")
        if passes == "forward":
            return result[:1]
        return op.gradients(operands, options, result, of_out, None, kernel="portable")[:3]

    def peer(passes: str, data: Tensor) -> Sequence[Tensor]:
        attend = functools.partial(F.scaled_dot_product_attention, is_causal=True)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return PASSES[passes](attend, data.unbind())

    name = f"attention{' backward' * backward} {batch}x{heads}x{tokens}"
    shape = 4, batch, heads, tokens, _HEAD_SIZE
    inputs = cold_copies(torch.randn(shape, dtype=torch.bfloat16, device=where))
    sides = {"twin8": ours, "bf16": peer}
    contenders: dict[tuple[str, str], Any] = {}
    for passes in PASSES if backward else ["forward"]:
        for got, expected in zip(ours(passes, inputs[0]), peer(passes, inputs[0]), strict=True):
            check_result(got, expected, name, MOST_ERROR[passes])
        contenders |= {
            (n, passes): (functools.partial(f, passes), inputs) for n, f in sides.items()
        }
    times = time_gemms(contenders, _ROUNDS)
    # A graph cannot capture PyTorch's backward pass without its forward pass.
    us = {
        n: times[n, "both"] - times[n, "forward"] if backward else times[n, "forward"]
        for n in sides
    }
    return _row(name, "portable", us)
