"""The benchmark of `attention`, with its casts, beside PyTorch's fused bf16 attention."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import twin8
from twin8.cli.bench.rows import Row
from twin8.cli.console import format_table, progress
from twin8.cli.gemms import check_result, time_gemms
from twin8.cli.timing import cold_copies
from twin8.common.errors import first_line

Tensor = torch.Tensor
Attend = Callable[..., Tensor]

_MOST_ERROR, _MOST_GRADIENT_ERROR = 0.07, 0.12


class Work(NamedTuple):
    tokens: int
    heads: int = 16
    head_size: int = 128
    is_causal: bool = True

    def __str__(self) -> str:
        mask = "causal" if self.is_causal else "full"
        return f"{self.tokens}, {self.heads}x{self.head_size}, {mask}"

    @property
    def flops(self) -> int:
        return (2 if self.is_causal else 4) * self.tokens**2 * self.heads * self.head_size


_USUAL = (Work(4096), Work(16384))
_MORE = (Work(2048), Work(8192), Work(16384, is_causal=False), Work(16384, 32, 64))


def measure(where: torch.device, full: bool) -> tuple[dict[str, Any], str]:
    works = (_USUAL + _MORE * full) if where.type == "cuda" else (Work(256, 2, 64),)
    peer = _peer(where)
    rows = [_time(work, peer, where) for work in progress(works, "timing")]
    cells = [
        (
            *(row["name"], f"{(us := row['us'])['forward']:.0f}"),
            *(f"{row['flops'] / us[name] / 1e6:.0f}" for name in ("forward", "bf16 forward")),
            *(f"{us[f'bf16 {name}'] / us[name]:.3f}" for name in ("forward", "both")),
        )
        for row in rows
    ]
    header = ("tokens, heads", "us", "TFLOPS", "bf16 TFLOPS", "forward vs bf16", "both passes")
    legend = (
        "Results were checked first. twin8's times include rounding q, k and v. "
        f"bf16 is PyTorch's {peer.name}."
    )
    return {"results": rows}, f"{format_table(header, cells)}\n{legend}"


def beside_pytorch(work: Work, backward: bool, where: torch.device, rounds: int) -> Row:
    """One row, of the forward pass or of both, which does without a peer that PyTorch lacks."""
    name, peer, inputs = "both" if backward else "forward", _peer(where), _inputs(work, where)
    absent = {}
    try:
        _PASSES[name](functools.partial(_in_bf16, peer, work), inputs[0])
    except RuntimeError as error:
        absent[f"bf16 {name}"] = first_line(error)
    times = _time_pass(name, work, None if absent else peer, inputs, rounds)
    return _row(work, times) | {"peer": peer.name, "absent": absent}


def _peer(where: torch.device) -> SDPBackend:
    is_nvidia = where.type == "cuda" and torch.version.hip is None
    return SDPBackend.CUDNN_ATTENTION if is_nvidia else SDPBackend.FLASH_ATTENTION


def _inputs(work: Work, where: torch.device) -> list[Tensor]:
    shape = 4, 1, work.heads, work.tokens, work.head_size  # q, k, v and the gradient
    inputs = cold_copies(torch.randn(shape, dtype=torch.bfloat16, device=where))
    return inputs if where.type == "cuda" else inputs[:2]


def _time(work: Work, peer: SDPBackend, where: torch.device) -> Row:
    inputs, rounds = _inputs(work, where), 25 if where.type == "cuda" else 3
    forward, both = (_time_pass(name, work, peer, inputs, rounds) for name in _PASSES)
    return _row(work, forward | both)


def _row(work: Work, times: dict[str, float]) -> Row:
    us = {name: round(time, 2) for name, time in times.items()}
    return {"name": str(work), "flops": work.flops, "us": us}


def _time_pass(
    name: str, work: Work, peer: SDPBackend | None, inputs: list[Tensor], rounds: int
) -> dict[str, float]:
    run, heads = _PASSES[name], work.heads if peer else 1  # unfused, all scores are in memory
    in_fp8 = functools.partial(twin8.attention, is_causal=work.is_causal)
    in_bf16 = functools.partial(_in_bf16, peer or SDPBackend.MATH, work)
    source = str(work) if name == "forward" else f"the backward pass of {work}"
    most = _MOST_ERROR if name == "forward" else _MOST_GRADIENT_ERROR
    results = run(in_fp8, inputs[0]), run(in_bf16, inputs[0][:, :, :heads])
    for got, expected in zip(*results, strict=True):
        check_result(got[:, :heads], expected, source, most)

    contenders = {name: (functools.partial(run, in_fp8), inputs)}
    if peer:
        contenders[f"bf16 {name}"] = functools.partial(run, in_bf16), inputs
    return time_gemms(contenders, rounds=rounds)


def _in_bf16(backend: SDPBackend, work: Work, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=work.is_causal)


def _forward(attend: Attend, inputs: Tensor) -> tuple[Tensor, ...]:
    return (attend(*inputs[:3]),)


def _both(attend: Attend, inputs: Tensor) -> tuple[Tensor, ...]:
    operands = [each.detach().requires_grad_() for each in inputs[:3]]
    return torch.autograd.grad(attend(*operands), operands, inputs[3])


_PASSES = {"forward": _forward, "both": _both}
