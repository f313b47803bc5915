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

Tensor = torch.Tensor
Attend = Callable[..., Tensor]

_MOST_ERROR, _MOST_GRADIENT_ERROR = 0.07, 0.12


class _Work(NamedTuple):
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


_USUAL = (_Work(4096), _Work(16384))
_MORE = (_Work(2048), _Work(8192), _Work(16384, is_causal=False), _Work(16384, 32, 64))


def measure(where: torch.device, full: bool) -> tuple[dict[str, Any], str]:
    works = (_USUAL + _MORE * full) if where.type == "cuda" else (_Work(256, 2, 64),)
    is_nvidia = where.type == "cuda" and torch.version.hip is None
    peer = SDPBackend.CUDNN_ATTENTION if is_nvidia else SDPBackend.FLASH_ATTENTION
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


def _time(work: _Work, peer: SDPBackend, where: torch.device) -> Row:
    def in_bf16(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(peer):
            return F.scaled_dot_product_attention(q, k, v, is_causal=work.is_causal)

    in_fp8 = functools.partial(twin8.attention, is_causal=work.is_causal)
    shape = 4, 1, work.heads, work.tokens, work.head_size  # q, k, v and the gradient
    inputs = cold_copies(torch.randn(shape, dtype=torch.bfloat16, device=where))
    check_result(_forward(in_fp8, inputs[0]), _forward(in_bf16, inputs[0]), str(work), _MOST_ERROR)
    for got, expected in zip(_both(in_fp8, inputs[0]), _both(in_bf16, inputs[0]), strict=True):
        check_result(got, expected, f"the backward pass of {work}", _MOST_GRADIENT_ERROR)

    times: dict[str, float] = {}
    for name, run in (("forward", _forward), ("both", _both)):
        own = inputs if where.type == "cuda" else inputs[:2]
        pair: dict[str, Attend] = {name: in_fp8, f"bf16 {name}": in_bf16}
        contenders = {key: (functools.partial(run, attend), own) for key, attend in pair.items()}
        times |= time_gemms(contenders, rounds=25 if where.type == "cuda" else 3)
    return {
        "name": str(work),
        "flops": work.flops,
        "us": {n: round(t, 2) for n, t in times.items()},
    }


def _forward(attend: Attend, inputs: Tensor) -> Tensor:
    return attend(*inputs[:3])


def _both(attend: Attend, inputs: Tensor) -> tuple[Tensor, ...]:
    operands = [each.detach().requires_grad_() for each in inputs[:3]]
    return torch.autograd.grad(attend(*operands), operands, inputs[3])
