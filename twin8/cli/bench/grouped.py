"""The benchmark of `grouped_linear`, on the experts of published models."""

import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import twin8
from twin8.cli.bench.rows import Contenders, Row
from twin8.cli.console import format_table, progress
from twin8.cli.gemms import blocks_for, check_result, time_gemms
from twin8.cli.timing import cold_copies
from twin8.common import torch_compat
from twin8.common.errors import first_line
from twin8.common.tensor import Fp8Tensor, scaling_of, unchecked
from twin8.ops.grouped import reference

Tensor = torch.Tensor
Multiply = Callable[[Tensor], Tensor]  # of the weights' codes


class Shape(NamedTuple):
    groups: int
    rows: int  # of each, on average
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.groups} of {self.rows}x{self.n}x{self.k}"


# Both projections of Qwen3-30B-A3B, the first of DeepSeek-V3 and of Mixtral, and decoding.
SHAPES = (
    *(Shape(128, 1024, 1536, 2048), Shape(128, 1024, 2048, 768), Shape(32, 1024, 4096, 7168)),
    *(Shape(8, 2048, 28672, 4096), Shape(128, 4, 1536, 2048)),
)
_ON_A_CPU = (Shape(3, 16, 128, 128),)
_TILE_ROWS = 128  # DeepGEMM needs groups of whole tiles, or else a buffer of its own for each


class RandomGroups:
    """Normal e4m3 operands, with row scales or block scales."""

    def __init__(self, shape: Shape, mode: str, where: torch.device) -> None:
        (groups, rows, n, k), self.shape, self.mode = shape, shape, mode
        self.real_x = torch.randn(groups * rows, k, dtype=torch.bfloat16, device=where)
        self.real_w = torch.randn(groups, n, k, dtype=torch.bfloat16, device=where)
        x_scaling, w_scaling = map(scaling_of, blocks_for(mode))
        self.x = twin8.quantize(self.real_x, scaling=x_scaling)
        self.w = twin8.quantize(self.real_w, scaling=w_scaling)
        self.inputs = cold_copies(self.w.data.view(torch.uint8))
        shares = torch.randn(groups, generator=torch.Generator().manual_seed(0)).exp().cumsum(0)
        self.uneven = (shares / shares[-1] * groups * rows).round().to(where, torch.int32)
        self.even = rows * torch.arange(1, groups + 1, dtype=torch.int32, device=where)

    def weight(self, codes: Tensor) -> Fp8Tensor:
        return unchecked(codes.view(self.w.dtype), self.w.scale, self.w.scaling)

    def ours(self, offsets: Tensor) -> Multiply:
        return lambda codes: twin8.grouped_linear(self.x, self.weight(codes), offsets)

    def dense(self, codes: Tensor) -> Tensor:
        """The same FLOPs, with the first group's weight for all the rows."""
        scale = self.w.scale.unflatten(0, (self.shape.groups, -1))[0].flatten(0, -2)
        return twin8.linear(self.x, unchecked(codes[0].view(self.w.dtype), scale, self.w.scaling))

    def checked(self, multiply: Multiply, offsets: Tensor, name: str) -> Multiply:
        """Against the dequantized operands."""
        x, w = self.x.dequantize(torch.bfloat16), self.w.dequantize(torch.bfloat16)
        runs = enumerate(reference.runs_of(offsets, len(x)))
        expected = torch.cat([x[rows] @ w[group].T for group, rows in runs])
        result = multiply(self.inputs[0]).flatten(0, -2)
        check_result(result, expected, f"{name} at {self.shape}, {self.mode}")
        return multiply


def measure(where: torch.device) -> tuple[dict[str, Any], str]:
    shapes = SHAPES if where.type == "cuda" else _ON_A_CPU
    works = progress([*itertools.product(("row", "block"), shapes)], "timing")
    rows = [_row(RandomGroups(shape, mode, where)) for mode, shape in works]
    cells = [
        (
            *(row["name"], row["mode"], f"{us['twin8']:.0f}"),
            *(_ratio(us, name, "twin8") for name in ("bf16", "peer")),
            _ratio(us, "dense", "uneven"),
            f"{us['copy'] / 2 / us['twin8']:.2f}" if "copy" in us else "-",
        )
        for row in rows
        for us in [row["us"]]
    ]
    header = "groups", "scales", "us", "vs bf16", "vs peer", "uneven vs dense", "of a copy's rate"
    legend = (
        "Results were checked first. The peer is _scaled_grouped_mm with fast accumulation for row "
        "scales, and DeepGEMM for blocks.\nUneven groups have log-normal sizes, and the dense GEMM "
        "has their FLOPs. The last column is the rate at which the weights are read."
    )
    absent = (each for row in rows for each in row["absent"].items())
    notes = dict.fromkeys(f"The {name} GEMM was left out: {reason}" for name, reason in absent)
    return {"results": rows}, "\n".join([format_table(header, cells, left=2), legend, *notes])


def _ratio(us: dict[str, float], peer: str, ours: str) -> str:
    return f"{us[peer] / us[ours]:.2f}" if peer in us else "-"


def _row(gemm: RandomGroups) -> Row:
    calls = {"twin8": gemm.checked(gemm.ours(gemm.even), gemm.even, "twin8")}
    if gemm.shape.rows < _TILE_ROWS:
        calls["copy"] = torch.empty_like(gemm.inputs[0]).copy_
    else:
        calls["uneven"] = gemm.checked(gemm.ours(gemm.uneven), gemm.uneven, "twin8, uneven")
        calls["dense"] = gemm.dense
    absent, peer = {}, _deep_gemm if gemm.mode == "block" else _scaled_grouped_mm
    contenders: Contenders = {name: (call, gemm.inputs) for name, call in calls.items()}
    try:
        if gemm.real_w.is_cuda:
            contenders["peer"] = gemm.checked(peer(gemm), gemm.even, "the peer"), gemm.inputs
    except Exception as error:  # other people's libraries fail in many ways
        absent["peer's"] = first_line(error)
    if gemm.real_w.is_cuda and not torch.version.hip:  # there it waits, and so cannot be captured
        bf16 = functools.partial(torch_compat.grouped_mm, gemm.real_x, offs=gemm.even)
        contenders["bf16"] = lambda w: bf16(w.mT), cold_copies(gemm.real_w)
    times = {name: round(time, 2) for name, time in time_gemms(contenders, rounds=11).items()}
    return {"name": str(gemm.shape), "mode": gemm.mode, "us": times, "absent": absent}


def _scaled_grouped_mm(gemm: RandomGroups) -> Multiply:
    scales = gemm.x.scale[..., 0], gemm.w.scale[..., 0]
    options = {"offs": gemm.even, "out_dtype": torch.bfloat16, "use_fast_accum": True}
    return lambda codes: torch_compat.scaled_grouped_mm(
        gemm.x.data, gemm.weight(codes).data.mT, *scales, **options
    )


def _deep_gemm(gemm: RandomGroups) -> Multiply:
    deep_gemm = importlib.import_module("deep_gemm")
    (groups, rows, n, _), x, scale = gemm.shape, gemm.x.data, gemm.x.scale
    w_scale, is_masked = gemm.w.scale.unflatten(0, (groups, -1)), rows % _TILE_ROWS
    if is_masked:
        padding = 0, 0, 0, -rows % _TILE_ROWS
        x = F.pad(x.view(torch.uint8).unflatten(0, (groups, rows)), padding).view(x.dtype)
        scale = F.pad(scale.unflatten(0, (groups, rows)), padding)
    scale = scale.mT.contiguous().mT  # or it would copy them in each call
    counts = torch.full_like(gemm.even, rows)
    of_row = torch.arange(groups, device=x.device).int().repeat_interleave(rows)

    def multiply(codes: Tensor) -> Tensor:
        y, w = gemm.real_x.new_empty(*x.shape[:-1], n), (gemm.weight(codes).data, w_scale)
        if is_masked:
            deep_gemm.fp8_m_grouped_gemm_nt_masked((x, scale), w, y, counts, rows)
            return y[:, :rows]
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous((x, scale), w, y, of_row)
        return y

    return multiply
