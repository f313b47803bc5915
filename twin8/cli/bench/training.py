"""What the benchmarks of training share: their checks, their times and their table."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch

import twin8
from twin8.cli.bench.rows import Row
from twin8.cli.console import format_table
from twin8.common.clock import wall_times
from twin8.common.errors import KernelError

Tensor = torch.Tensor
Module = TypeVar("Module", bound=torch.nn.Module)

_LARGEST_ERROR = 0.2  # relative to bf16; three e5m2 roundings in a row give about 0.1
_LARGEST_LOSS_ERROR = 0.02
_TURN_SECONDS = 0.1  # long enough for the card to reach its power limit
_MEMORY = {"held_bytes": "held MiB", "peak_bytes": "peak MiB"}


class Passes:
    """Forward and backward. It starts and ends without gradients, as after `zero_grad`."""

    def __init__(self, block: Any, x: Tensor, grad: Tensor, **others: Any) -> None:
        self._block, self._x, self._grad, self._others = block, x, grad, others
        self._leaves = [x, *block.parameters()]
        self._states = scaling_states(block)

    def __call__(self) -> tuple[Tensor, ...]:
        y = self._block(self._x, **self._others)
        gradients = torch.autograd.grad(y, self._leaves, self._grad)
        if self._states:
            twin8.update_scales(self._states)
        return gradients


def scaling_states(model: torch.nn.Module) -> list[twin8.DelayedScaling]:
    return [each for each in model.modules() if isinstance(each, twin8.DelayedScaling)]


def sharing_parameters(model: Module) -> Module:
    """A copy of the modules around the same `Parameter` objects."""
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


def converted(model: Module, recipe: str) -> Module:
    twin8.convert(twin := sharing_parameters(model), recipe)
    return twin


def checked(
    name: str, passes: Passes, expected: Sequence[Tensor], most: float = _LARGEST_ERROR
) -> Passes:
    passes()  # a delayed scale is in use from the second step
    check_gradients(name, passes(), expected, most)
    return passes


def check_gradients(
    name: str, got: Iterable[Tensor], expected: Iterable[Tensor], most: float
) -> None:
    for one, want in zip(got, expected, strict=True):
        error = ((one.float() - want).norm() / want.float().norm()).item()
        if not error <= most:
            raise KernelError(f"{name} is wrong: a gradient differs from bf16's by {error:.2f}")


def check_loss(name: str, loss: Tensor, expected: Tensor) -> None:
    if not abs(loss.item() / expected.item() - 1) <= _LARGEST_LOSS_ERROR:
        raise KernelError(f"{name} is wrong: its loss is {loss:.4f}, and bf16's {expected:.4f}")


def times_of(
    steps: Mapping[str, Callable[[], object]],
    where: torch.device,
    rounds: int,
    turn_seconds: float = _TURN_SECONDS,
) -> dict[str, float]:
    """Microseconds. Each step must have run before."""
    on_gpu = where.type == "cuda"
    times = wall_times(steps, [where], rounds, turn_seconds) if on_gpu else wall_times(steps, [], 3)
    return {name: round(time, 1) for name, time in times.items()}


def peak_bytes(step: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = _requested("current")
    step()
    return _requested("peak") - before


def held_bytes(forward: Callable[[], object]) -> int:
    """What a forward pass leaves allocated while its output is alive."""
    before = _requested("current")
    _output = forward()
    return _requested("current") - before


def _requested(when: str) -> int:
    """As asked of the allocator, whose rounding depends on which blocks happen to be free."""
    return int(torch.cuda.memory_stats()[f"requested_bytes.all.{when}"])


def describe(rows: Sequence[Row], key: str = "name") -> str:
    """A line for each contender of each row, under the row's `key`."""
    memory = [kind for kind in _MEMORY if any(row.get(kind) for row in rows)]
    cells = [
        (
            *(row[key], name, f"{time / 1e3:.2f}", f"{row['us']['bf16'] / time:.3f}"),
            *(f"{row[kind][name] / 2**20:.1f}" if row.get(kind) else "-" for kind in memory),
        )
        for row in rows
        for name, time in row["us"].items()
    ]
    header = (key, "contender", "ms", "vs bf16", *(_MEMORY[kind] for kind in memory))
    return format_table(header, cells, left=2)
