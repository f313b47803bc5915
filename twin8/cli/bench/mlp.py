"""The benchmark of training: Llama-8B's MLP block, forward and backward, in eager mode."""

import copy
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

import twin8
from twin8.cli.bench.rows import Row
from twin8.cli.console import format_table, progress
from twin8.common.clock import wall_times
from twin8.common.errors import KernelError, first_line
from twin8.nn.casts import RECIPES

Tensor = torch.Tensor
Module = torch.nn.Module

_LLAMA_8B, _ON_THE_CPU = (4096, 14336), (64, 224)
_LARGEST_ERROR = 0.2  # relative to bf16; three e5m2 roundings in a row give about 0.1
_TURN_SECONDS = 0.1  # long enough for the card to reach its power limit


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


class _Step:
    """It starts and ends without gradients, as a step does after `zero_grad`."""

    def __init__(self, block: Any, x: Tensor, grad: Tensor) -> None:
        self._block, self._x, self._grad = block, x, grad
        self._leaves = [x, *block.parameters()]
        self._states = [m for m in block.modules() if isinstance(m, twin8.DelayedScaling)]

    def __call__(self) -> tuple[Tensor, ...]:
        gradients = torch.autograd.grad(self._block(self._x), self._leaves, self._grad)
        if self._states:
            twin8.update_scales(self._states)
        return gradients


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
    cells = [
        (
            *(row["tokens"], name, f"{time / 1e3:.2f}", f"{row['us']['bf16'] / time:.3f}"),
            f"{row['peak_bytes'][name] / 2**20:.1f}" if on_gpu else "-",
        )
        for row in rows
        for name, time in row["us"].items()
    ]
    table = format_table(("tokens", "contender", "ms", "vs bf16", "peak MiB"), cells, left=2)
    legend = (
        "RMSNorm, a gated MLP of {}x{} and the residual, by wall time. Gradients were checked "
        "first. The peak is beyond weights and inputs.".format(*sizes)
    )
    return {"results": rows}, "\n".join([table, legend, *notes])


def _time(block: _Block, tokens: int, where: torch.device, peer_notes: list[str] | None) -> Row:
    """Peers take long to compile, so they join only where there is a list for notes on them."""
    x, grad = torch.randn(2, tokens, *block.norm.normalized_shape, device=where).bfloat16()
    x = x.clone().requires_grad_()
    steps = {"bf16": _Step(block, x, grad)}
    expected = steps["bf16"]()
    for name, converted in _converted(block):
        steps[name] = _checked(name, _Step(converted, x, grad), expected)
    for recipe in ("tensorwise", "rowwise") if peer_notes is not None else ():
        name = f"torchao {recipe}, compiled"
        try:
            steps[name] = _checked(name, _Step(_torchao(block, recipe), x, grad), expected)
        except Exception as error:  # other people's libraries fail in many ways
            peer_notes.append(f"{name} was left out: {first_line(error)}")  # type: ignore[union-attr]

    gpus = [where] if where.type == "cuda" else []
    times = wall_times(steps, gpus, 15, _TURN_SECONDS) if gpus else wall_times(steps, gpus, 3)
    peaks = {name: peak_bytes(step) for name, step in steps.items() if gpus}
    return {"tokens": tokens, "us": {n: round(t, 1) for n, t in times.items()}, "peak_bytes": peaks}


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


def _checked(name: str, step: _Step, expected: tuple[Tensor, ...]) -> _Step:
    step()  # a delayed scale is in use from the second step
    for got, want in zip(step(), expected, strict=True):
        error = ((got.float() - want).norm() / want.float().norm()).item()
        if not error <= _LARGEST_ERROR:
            raise KernelError(f"{name} is wrong: a gradient differs from bf16's by {error:.2f}")
    return step


def peak_bytes(step: Callable[[], object]) -> int:
    """As asked of the allocator, whose rounding depends on which blocks happen to be free."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    step()
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
