"""Delayed scaling: a scale that comes from earlier steps, so that a cast reads its input once."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from twin8.common.formats import ENCODINGS, PORTABLE_FORMATS
from twin8.common.tensor import checked_device, describe
from twin8.ops import checks, scaling

Tensor = torch.Tensor

_LONGEST_HISTORY = 2**20
_MARGINS = range(-8, 33)  # within these, every scale and its reciprocal are normal numbers


class DelayedScaling(torch.nn.Module):
    """The scale and running amax of one tensor, to pass to a cast as `scale=` and `amax=`.

    Its `state_dict` is three fp32 tensors in OCP units, which mean the same on either vendor and
    keep their dtype when the model changes its own.

    Args:
        fmt: "e4m3" or "e5m2", as in the casts that use it.
        history: how many steps' maxima the scale covers.
        margin: powers of two of room to leave above the largest of them.
    """

    _version = 1
    scale: Tensor
    history: Tensor  # the newest first

    def __init__(
        self,
        fmt: str = "e4m3",
        history: int = 1024,
        margin: int = 0,
        *,
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(fmt, str) or fmt not in PORTABLE_FORMATS:
            raise ValueError(f'fmt must be "e4m3" or "e5m2", got {fmt!r}')
        _check_whole_number("history", history, range(1, _LONGEST_HISTORY + 1))
        _check_whole_number("margin", margin, _MARGINS)
        self.fmt, self.margin = fmt, margin
        device = None if device is None else checked_device(device)
        self.register_buffer("scale", torch.ones((), dtype=torch.float32, device=device))
        self.register_buffer("history", self.scale.new_zeros(history))
        # Not a buffer, or DDP would overwrite it with rank 0's between microbatches.
        self._amax = self.scale.new_zeros(())

    @property
    def amax(self) -> Tensor:
        """The largest magnitude since the last update."""
        if self._amax.device != self.scale.device:  # a tool has moved the buffers alone
            meta = self._amax.is_meta
            self._amax = self.scale.new_zeros(()) if meta else self._amax.to(self.scale.device)
        return self._amax

    @amax.setter
    def amax(self, value: Tensor) -> None:
        checks.check_scalar("amax", value, getattr(value, "device", self.scale.device))
        self._amax = value

    def update(self, group: "dist.ProcessGroup | None" = None) -> None:
        """Pushes amax into the history, resets it and sets the scale.

        A zero or non-finite amax leaves history and scale alone. With `group`, amax is first the
        largest on any of its ranks. For many states, `twin8.update_scales` is quicker.
        """
        update_scales([self], group)

    def reset_parameters(self) -> None:
        self.scale.fill_(1)
        self.history.zero_()
        self.amax.zero_()

    def extra_repr(self) -> str:
        return f"fmt={self.fmt!r}, history={len(self.history)}, margin={self.margin}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def in_fp32(tensor: Tensor) -> Tensor:
            applied = fn(tensor)
            return applied if applied.dtype == torch.float32 else tensor.to(applied.device)

        amax = self.amax
        super()._apply(in_fp32, recurse)  # type: ignore[no-untyped-call]
        self._amax = self.scale.new_zeros(()) if amax.is_meta else in_fp32(amax)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}amax"] = self.amax

    def _load_from_state_dict(self, *arguments: Any) -> None:
        # A buffer for the moment, so that torch checks and loads it as it does the others.
        self._buffers["amax"] = self.amax
        try:
            super()._load_from_state_dict(*arguments)
        finally:
            self._amax = self._buffers.pop("amax").float()  # type: ignore[union-attr]
        self.scale, self.history = self.scale.float(), self.history.float().contiguous()


def update_scales(
    model: torch.nn.Module | Iterable[torch.nn.Module] | Mapping[str, torch.nn.Module],
    group: "dist.ProcessGroup | None" = None,
) -> None:
    """Updates every `DelayedScaling` in a module, or in several. Call it once an optimizer step.

    States on one device share a launch. With `group`, all share one all-reduce, so every rank must
    pass the same states in the same order.
    """
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            f"group must be a process group that this rank is in, got {describe(group)}"
        )
    states = _states_in(model.values() if isinstance(model, Mapping) else model)
    if not states:
        return
    agreed = None if group is None else _largest_amaxes(states, group)
    by_device: dict[torch.device, list[int]] = {}
    for i, state in enumerate(states):
        by_device.setdefault(state.scale.device, []).append(i)
    for device, places in by_device.items():
        here = [states[i] for i in places]
        own = agreed if agreed is None or len(by_device) == 1 else agreed[places].to(device)
        scaling.update_scales(
            [state.scale for state in here],
            [state.amax for state in here],
            [state.history for state in here],
            [ENCODINGS[PORTABLE_FORMATS[state.fmt]].max / 2**state.margin for state in here],
            own,
        )


def _states_in(model: object) -> list[DelayedScaling]:
    is_one = isinstance(model, torch.nn.Module) or not isinstance(model, Iterable)
    states: dict[int, DelayedScaling] = {}
    for root in [model] if is_one else model:  # type: ignore[attr-defined]
        if not isinstance(root, torch.nn.Module):
            raise TypeError(f"model must be a module or a sequence of them, got {describe(root)}")
        states |= {id(each): each for each in root.modules() if isinstance(each, DelayedScaling)}
    for state in states.values():
        _check_state(state)
    return list(states.values())


def _check_state(state: DelayedScaling) -> None:
    """Anyone may assign to a buffer, and the kernel trusts what it is given."""
    scale, history = state.scale, state.history
    fits = scale.numel() == 1 and history.ndim == 1 and history.numel() and history.is_contiguous()
    fp32 = scale.dtype == history.dtype == torch.float32
    if not (fits and fp32 and scale.device == history.device):
        raise ValueError(
            "a DelayedScaling needs a float32 scale of one element and a dense 1-d float32 history "
            f"on the same device, but has {describe(scale)} and {describe(history)}"
        )


def _largest_amaxes(states: list[DelayedScaling], group: "dist.ProcessGroup") -> Tensor:
    device = states[0].scale.device
    amaxes = torch.stack([state.amax.reshape(()).to(device) for state in states])
    # A collective's maximum may drop NaN, but never Inf, and the two mean the same here.
    amaxes.nan_to_num_(nan=torch.inf, posinf=torch.inf)
    dist.all_reduce(amaxes, dist.ReduceOp.MAX, group)
    return amaxes


def _check_whole_number(name: str, value: object, allowed: range) -> None:
    if type(value) is not int:
        raise TypeError(f"{name} must be an integer, got {describe(value)}")
    if value not in allowed:
        raise ValueError(f"{name} must be from {allowed[0]} to {allowed[-1]}, got {value}")
