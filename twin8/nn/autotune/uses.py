"""How a model calls each of its layers: on how many tokens, in which dtype, and after what."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from twin8.nn.autotune.calls import Call, SteadyCache
from twin8.nn.autotune.dry_run import DryRun, is_cache
from twin8.nn.operands import autocast_dtype
from twin8.nn.replacement import Unit
from twin8.nn.selection import shape_of

Tensor = torch.Tensor

# By a word in the name of a function or a class, in lower case and without underscores.
_PRECEDING_OPS = ("layernorm", "rmsnorm", "gelu", "silu", "relu")


class Use(NamedTuple):
    tokens: int
    device: torch.device
    dtype: torch.dtype  # of the input
    autocast: torch.dtype | None
    follows: str | None  # one of _PRECEDING_OPS
    input_gradient: bool
    call: Call | None  # of a unit that is more than a linear layer


def uses_of(run: DryRun, units: Sequence[Unit]) -> dict[str, list[Use]]:
    """By unit, one for each call."""
    uses: dict[str, list[Use]] = {unit.name: [] for unit in units}
    distinct: dict[Use, Use] = {}  # so that the arguments of only one of equal calls stay alive
    origins = _Origins()

    def record(unit: Unit, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if unit.parts:
            args, kwargs = tuple(map(_steady, args)), {k: _steady(v) for k, v in kwargs.items()}
        result = forward(*args, **kwargs)
        x, training = _input_of(unit, [*args, *kwargs.values()]), run.model.training
        # Reentrant checkpointing runs its first pass without gradients.
        gradient = training and (x.requires_grad or not torch.is_grad_enabled())
        tokens = x.numel() // max(x.shape[-1], 1)
        call = Call.of(unit, (args, kwargs), x) if len(unit.layers) > 1 else None
        use = Use(tokens, x.device, x.dtype, autocast_dtype(x), origins.of(x), gradient, call)
        uses[unit.name].append(distinct.setdefault(use, use))
        return result

    with run.sandbox(), contextlib.ExitStack() as hooks:
        for module in run.model.modules():
            if op := _op_named(type(module).__name__):
                hooks.enter_context(
                    module.register_forward_hook(functools.partial(origins.note, op))
                )
        for unit in units:  # the sandbox undoes this
            recording = functools.partial(record, unit, forward := unit.module.forward)
            vars(unit.module)["forward"] = functools.update_wrapper(recording, forward)
        with origins:
            run.forward()
    return uses


def _steady(argument: object) -> object:
    return SteadyCache(argument) if is_cache(argument) else argument


def _input_of(unit: Unit, arguments: list[Any]) -> Tensor:
    """A decoder layer's need not come first."""
    _, width = shape_of(next(iter(unit.layers.values())))
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    return next(
        (x for x in tensors if x.is_floating_point() and x.shape[-1:] == (width,)), tensors[0]
    )


@functools.cache
def _op_named(name: str) -> str | None:
    return next((op for op in _PRECEDING_OPS if op in name.lower().replace("_", "")), None)


class _Origins(TorchFunctionMode):
    """Which tensors came straight from a norm or an activation, be it a module or a function."""

    def __init__(self) -> None:
        super().__init__()
        self._ops: dict[int, tuple[weakref.ref[Tensor], str]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if op := _op_named(getattr(func, "__name__", "")):
            self.note(op, result)
        return result

    def note(self, op: str, *call: object) -> None:
        """The call ends with its result."""
        if isinstance(result := call[-1], Tensor):
            self._ops[id(result)] = weakref.ref(result), op

    def of(self, x: Tensor) -> str | None:
        known = self._ops.get(id(x))
        return known[1] if known and known[0]() is x else None
