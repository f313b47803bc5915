"""The time that the host spends on a call, beside a PyTorch call of the same kind."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F

import twin8
from twin8.cli.console import format_table
from twin8.common.clock import medians_in_turns, wall_time

Call = Callable[[], object]
Pair = tuple[str, Call, str, Call]  # ours and its peer, each after its name

_CALLS_A_TURN = 40  # few enough that the launch queue never fills
_TURNS = 25
# Each count is used once, so these must outnumber the calls. They span two powers of two.
_NEW_COUNTS = range(1100, 3100)


def measure(where: torch.device) -> tuple[dict[str, Any], str]:
    """The results as data, and as text."""
    rows: list[dict[str, Any]] = []
    for pairs in (_casts, _frozen_layers, _attention, _training_steps):
        for name, call, peer_name, peer in pairs(where):
            times = host_times({"twin8": call, "peer": peer}, where)
            rows.append({"name": name, "peer": peer_name, "us": times})
    cells = [
        (row["name"], row["peer"], f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}")
        for row in rows
        for ours, theirs in [row["us"].values()]
    ]
    table = format_table(("call", "peer", "us", "peer us", "ratio"), cells, left=2)
    return {"results": rows}, f"{table}\nThe ratio is of times: lower is faster."


def host_times(calls: Mapping[str, Call], where: torch.device) -> dict[str, float]:
    """The median microseconds until a call returns. On a GPU, its kernels are then only queued."""
    repeats, turns = (_CALLS_A_TURN, _TURNS) if where.type == "cuda" else (1, 1)

    def turn(call: Call) -> float:
        torch.get_device_module(where).synchronize()
        return wall_time(call, (), repeats)  # given no GPUs, it does not wait for the kernels

    for call in calls.values():
        call()
    times = medians_in_turns({n: functools.partial(turn, c) for n, c in calls.items()}, turns)
    return {name: round(each, 2) for name, each in times.items()}


def _random(where: torch.device, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=where)


def _casts(where: torch.device) -> Iterator[Pair]:
    x, scale = _random(where, 768, 1024), torch.ones((), device=where)
    negate = "torch.neg", lambda: torch.neg(x)
    yield "quantize, given scale", lambda: twin8.quantize(x, scale=scale), *negate
    yield "quantize, row scales", lambda: twin8.quantize(x, scaling="row"), *negate
    yield "quantize, measured scale", lambda: twin8.quantize(x), *negate


def _frozen_layers(where: torch.device) -> Iterator[Pair]:
    plain = torch.nn.Linear(1024, 1024, bias=False, device=where, dtype=torch.bfloat16)
    for scheme in ("fp8", "int4"):
        frozen = torch.nn.Sequential(copy.deepcopy(plain))
        twin8.freeze(frozen, scheme)
        for tokens in (1, 64):
            x = _random(where, tokens, 1024)
            ours, peer = functools.partial(frozen[0], x), functools.partial(plain, x)
            with torch.no_grad():
                yield f"frozen {scheme} layer, batch {tokens}", ours, "bf16 nn.Linear", peer


def _attention(where: torch.device) -> Iterator[Pair]:
    q, k, v = (_random(where, 1, 8, 256, 128) for _ in range(3))
    ours = functools.partial(twin8.attention, q, k, v, is_causal=True)
    peer = functools.partial(F.scaled_dot_product_attention, q, k, v, is_causal=True)
    yield "attention", ours, "bf16 SDPA", peer


def _training_steps(where: torch.device) -> Iterator[Pair]:
    """Both passes, on a token count that is new to the process and on one that is not."""
    width = 1024 if where.type == "cuda" else 64
    data = _random(where, _NEW_COUNTS.stop, width)
    counts = (_NEW_COUNTS[i * 769 % len(_NEW_COUNTS)] for i in itertools.count())
    model = torch.nn.Sequential(torch.nn.Linear(width, width, device=where, dtype=torch.bfloat16))
    twin8.convert(model)

    def step(tokens: int) -> None:
        x = data[:tokens].requires_grad_()
        torch.autograd.grad(model(x), [x, *model.parameters()], data[:tokens])

    name = "converted layer, new token count"
    yield name, lambda: step(next(counts)), "a repeated count", lambda: step(2048)
