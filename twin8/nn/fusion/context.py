"""What the stages of one autograd node share: their operands, and what they save for backward.

Stages gather their operands and take them again in the same order. The backward pass goes through
the stages in reverse, so it takes everything from the end.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from twin8.nn.casts import Casts, Quantized, State
from twin8.nn.frozen.gemm import Method
from twin8.nn.functions import Call

Tensor = torch.Tensor


class Gathered:
    """The operands of one call. `modules` holds the model's modules, by their slots."""

    def __init__(self, modules: Any, dtype: torch.dtype, *inputs: Tensor) -> None:
        self.modules, self.dtype, self.x = modules, dtype, inputs[0]
        self.tensors: list[Any] = [*inputs]
        self.calls: list[list[Call]] = []  # of each projection's layers
        self.widths: list[tuple[int, ...]] = []  # of their outputs
        self.methods: list[tuple[Method, ...]] = []  # of each frozen projection's GEMMs


class Settings(NamedTuple):
    """With a block, these decide its plans."""

    dtype: torch.dtype  # of every GEMM's output
    casts: Any  # None if the layers are frozen
    keeps_weights: bool
    wanted: tuple[bool, ...]  # for each operand, whether it needs a gradient
    widths: tuple[tuple[int, ...], ...]
    methods: tuple[tuple[Method, ...], ...] = ()


class Forward:
    """`states` is the tensors of each projection's `State`, in one list."""

    def __init__(self, settings: Settings, tensors: Sequence[Any], states: Sequence[Any]) -> None:
        self.dtype, self.keeps_weights = settings.dtype, settings.keeps_weights
        self.casts: Casts = settings.casts
        self._wanted, self.widths = settings.wanted, settings.widths
        self._projections = zip(settings.methods, settings.widths, strict=True)
        self._tensors, self._states, self._taken = tensors, list(states), 0
        self.saved: list[Any] = []

    def take(self, count: int) -> list[Any]:
        self._taken += count
        return list(self._tensors[self._taken - count : self._taken])

    def take_state(self) -> State:
        return State(self._states.pop(0), self._states.pop(0), self._states.pop(0))

    def take_frozen(self) -> tuple[tuple[Method, ...], tuple[int, ...]]:
        """The methods and the widths of a frozen projection."""
        return next(self._projections)

    def wants_next(self, count: int) -> bool:
        return True in self._wanted[self._taken : self._taken + count]

    def wants_earlier(self) -> bool:
        """Whether a gradient must flow back from here."""
        return True in self._wanted[: self._taken]

    def save(self, *tensors: Any) -> None:
        is_needed = self.wants_earlier()
        self.saved += [each if is_needed else None for each in tensors]


class Backward:
    def __init__(self, settings: Settings, saved: Sequence[Any], states: Sequence[Any]) -> None:
        self.casts: Casts = settings.casts
        self.dtype, self._wanted, widths = settings.dtype, settings.wanted, settings.widths
        self._saved, self._states, self._widths = list(saved), list(states), list(widths)
        self._left = len(self._wanted)
        self._grads: list[Any] = [None] * self._left
        self._wgrads: list[tuple[int, tuple[int, ...], Quantized, Quantized]] = []

    def restore(self, count: int) -> list[Any]:
        return [self._saved.pop() for _ in range(count)][::-1]

    def take_projection(self) -> tuple[tuple[int, ...], State]:
        """Its widths, and the state of its gradient."""
        amax, history, scale = self._states.pop(), self._states.pop(), self._states.pop()
        return self._widths.pop(), State(scale, history, amax)

    def take(self, count: int) -> int:
        """Gives the index of the first of these operands."""
        self._left -= count
        return self._left

    def wants(self, first: int, count: int = 1) -> bool:
        return True in self._wanted[first : first + count]

    def wants_earlier(self) -> bool:
        return True in self._wanted[: self._left]

    def give(self, first: int, *grads: Any) -> None:
        for i, grad in enumerate(grads):
            self._grads[first + i] = grad if self._wanted[first + i] else None

    def give_wgrad(self, first: int, widths: tuple[int, ...], *operands: Quantized) -> None:
        """Of joined weights. The wgrads run last, which needs the least memory."""
        self._wgrads.append((first, widths, operands[0], operands[1]))

    def finish(self) -> tuple[Any, ...]:
        while self._wgrads:
            self._wgrad(*self._wgrads.pop())
        return tuple(self._grads)

    def _wgrad(self, first: int, widths: tuple[int, ...], grad: Quantized, x: Quantized) -> None:
        """One GEMM, from the first weight that needs a gradient to the last."""
        parts = [i for i in range(len(widths)) if self._wanted[first + i]]
        start, height = sum(widths[: parts[0]]), sum(widths[parts[0] : parts[-1] + 1])
        scale = grad.scale.narrow(0, start, height) if grad.scale.ndim else grad.scale
        joined = self.casts.wgrad(Quantized(grad.data.narrow(0, start, height), scale), x)
        for i in parts:
            self.give(first + i, joined.narrow(0, sum(widths[parts[0] : i]), widths[i]))
