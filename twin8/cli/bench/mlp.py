"""The benchmark of training: Llama-8B's MLP block, forward and backward, in eager mode."""

import copy
import importlib
from collections.abc import Iterator
from typing import Any

import torch

import twin8
from twin8.cli.bench.rows import Row
from twin8.cli.bench.training import Passes, checked, describe, peak_bytes, times_of
from twin8.cli.console import progress
from twin8.common.errors import first_line
from twin8.nn.casts import RECIPES

Tensor = torch.Tensor
Module = torch.nn.Module

_LLAMA_8B, _ON_THE_CPU = (4096, 14336), (64, 224)


class _Mlp(Module):
    def __init__(self, hidden: int, intermediate: int) -> None:
        super().__init__()
        self.gate_proj = torch.nn.Linear(hidden, intermediate, bias=False)
        self.up_proj = torch.nn.Linear(hidden, intermediate, bias=False)
        self.down_proj = torch.nn.Linear(intermediate, hidden, bias=False)

    def forward(self, x: Tensor) -> Any:
        return self.down_proj(torch.nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class _Block(Module):
    def __init__(self, hidden: int, intermediate: int) -> None:
        super().__init__()
        self.norm, self.mlp = torch.nn.RMSNorm(hidden, eps=1e-5), _Mlp(hidden, intermediate)

    def forward(self, x: Tensor) -> Any:
        return x + self.mlp(self.norm(x))


def measure(where: torch.device, full: bool) -> tuple[dict[str, Any], str]:
    """The results as data, and as text."""
    on_gpu = where.type == "cuda"
    sizes = _LLAMA_8B if on_gpu else _ON_THE_CPU
    with where:
        block = _Block(*sizes).bfloat16()
    counts = [8192, 1024, *[8191, 4096, 2048, 512] * full] if on_gpu else [32]
    notes: list[str] = []
    rows = [
        _time(block, tokens, where, notes if on_gpu and tokens == counts[0] else None)
        for tokens in progress(counts, "timing")
    ]
    legend = (
        "RMSNorm, a gated MLP of {}x{} and the residual, by wall time. Gradients were checked "
        "first. The peak is beyond weights and inputs.".format(*sizes)
    )
    return {"results": rows}, "\n".join([describe(rows, "tokens"), legend, *notes])


def _time(block: _Block, tokens: int, where: torch.device, peer_notes: list[str] | None) -> Row:
    """Peers take long to compile, so they join only where there is a list for notes on them."""
    x, grad = torch.randn(2, tokens, *block.norm.normalized_shape, device=where).bfloat16()
    x = x.clone().requires_grad_()
    steps = {"bf16": Passes(block, x, grad)}
    expected = steps["bf16"]()
    for name, converted in _converted(block):
        steps[name] = checked(name, Passes(converted, x, grad), expected)
    for recipe in ("tensorwise", "rowwise") if peer_notes is not None else ():
        name = f"torchao {recipe}, compiled"
        try:
            steps[name] = checked(name, Passes(_torchao(block, recipe), x, grad), expected)
        except Exception as error:  # other people's libraries fail in many ways
            peer_notes.append(f"{name} was left out: {first_line(error)}")  # type: ignore[union-attr]

    times = times_of(steps, where, rounds=15)
    peaks = {name: peak_bytes(step) for name, step in steps.items() if x.is_cuda}
    return {"tokens": tokens, "us": times, "peak_bytes": peaks}


def _converted(block: _Block) -> Iterator[tuple[str, Module]]:
    for fuse in (False, True):
        for recipe in RECIPES:
            converted = copy.deepcopy(block)
            twin8.convert(converted, recipe, fuse=fuse)
            yield f"{recipe}{', fused' * fuse}", converted


def _torchao(block: _Block, recipe: str) -> Any:
    float8 = importlib.import_module("torchao.float8")
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    converted = float8.convert_to_float8_training(copy.deepcopy(block), config=config)
    return torch.compile(converted, dynamic=False)
