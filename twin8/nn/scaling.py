"""Delayed scaling: a scale that comes from earlier steps, so that a cast reads its input once."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from twin8.common.formats import ENCODINGS, PORTABLE_FORMATS
from twin8.common.tensor import checked_device, describe
from twin8.common.torch_compat import buffers_of, parameters_of
from twin8.distributed.dtensor import is_distributed
from twin8.distributed.ranks import check_group, reduce_amaxes
from twin8.distributed.styles import tensor_parallel_mesh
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
        check_settings(history, margin)
        self.fmt, self.margin = fmt, margin
        device = None if device is None else checked_device(device)
        self.register_buffer("scale", torch.ones((), dtype=torch.float32, device=device))
        self.register_buffer("history", self.scale.new_zeros(history))
        # Not a buffer, or DDP would overwrite it with rank 0's between microbatches.
        self._amax = self.scale.new_zeros(())

    @property
    def amax(self) -> Tensor:
        """The largest magnitude since the last update."""
        return self._tensors()[2]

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

    def _tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """The scale, the history and amax, in a fifth of the time that attributes would take."""
        buffers = buffers_of(self)
        scale = buffers["scale"]
        if self._amax.device != scale.device:  # a tool has moved the buffers alone
            self._amax = scale.new_zeros(()) if self._amax.is_meta else self._amax.to(scale.device)
        return scale, buffers["history"], self._amax

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def in_fp32(tensor: Tensor) -> Tensor:
            applied = fn(tensor)
            return applied if applied.dtype == torch.float32 else tensor.to(applied.device)

        amax = self.amax
        super()._apply(in_fp32, recurse)  # type: ignore[no-untyped-call]
        self._amax = self.scale.new_zeros(()) if amax.is_meta else in_fp32(amax)
        if amax.is_meta:  # `to_empty` leaves any bits, and a model's own init will not mend them
            self.reset_parameters()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}amax"] = self.amax

    def _load_from_state_dict(self, *arguments: Any) -> None:
        # A buffer for the moment, so that torch checks and loads it as it does the others.
        buffers_of(self)["amax"] = self.amax
        try:
            super()._load_from_state_dict(*arguments)
        finally:
            self._amax = buffers_of(self).pop("amax").float()
        self.scale, self.history = self.scale.float(), self.history.float().contiguous()


def update_scales(
    model: torch.nn.Module | Iterable[torch.nn.Module] | Mapping[str, torch.nn.Module],
    group: "dist.ProcessGroup | None" = None,
) -> None:
    """Updates every `DelayedScaling` in a module, or in several. Call it once an optimizer step.

    States on one device share a launch. With `group`, all share one all-reduce, so every rank must
    pass the same states in the same order. The states of a tensor-parallel layer also agree among
    its own ranks.
    """
    if group is not None:
        check_group(group)
    modules = _modules_in(model.values() if isinstance(model, Mapping) else model)
    if not (states := [each for each in modules if isinstance(each, DelayedScaling)]):
        return
    scales, histories, amaxes = zip(*map(checked_tensors, states), strict=True)
    sharing = _sharing_shards(modules, states) | ({} if group is None else {group: slice(None)})
    agreed = _largest_amaxes(amaxes, sharing) if sharing else None
    by_device: dict[torch.device, list[int]] = {}
    for i, scale in enumerate(scales):
        by_device.setdefault(scale.device, []).append(i)
    for device, places in by_device.items():
        own = agreed if agreed is None or len(by_device) == 1 else agreed[places].to(device)
        scaling.update_scales(
            [scales[i] for i in places],
            [amaxes[i] for i in places],
            [histories[i] for i in places],
            [
                ENCODINGS[PORTABLE_FORMATS[states[i].fmt]].max / 2 ** states[i].margin
                for i in places
            ],
            own,
        )


def _modules_in(model: object) -> list[torch.nn.Module]:
    is_one = isinstance(model, torch.nn.Module) or not isinstance(model, Iterable)
    modules: dict[torch.nn.Module, None] = {}
    for root in [model] if is_one else model:  # type: ignore[attr-defined]
        if not isinstance(root, torch.nn.Module):
            raise TypeError(f"model must be a module or a sequence of them, got {describe(root)}")
        modules |= dict.fromkeys(root.modules())
    return list(modules)


def _sharing_shards(modules: list[torch.nn.Module], states: list[DelayedScaling]) -> dict[Any, Any]:
    """For each tensor-parallel group, the places of its layers' states."""
    found: dict[Any, list[int]] = {}
    places = {state: i for i, state in enumerate(states)}
    for layer in modules:
        is_sharded = is_distributed(parameters_of(layer).get("weight"))
        if is_sharded and (mesh := tensor_parallel_mesh(layer)) is not None:
            own = [places[each] for each in layer.children() if each in places]
            for group in mesh.get_all_groups() if own else ():
                found.setdefault(group, []).extend(own)
    return found


def checked_tensors(state: DelayedScaling) -> tuple[Tensor, Tensor, Tensor]:
    """Anyone may assign to a buffer, and the kernel trusts what it is given."""
    scale, history, amax = state._tensors()
    fits = scale.numel() == 1 and history.ndim == 1 and history.numel() and history.is_contiguous()
    fp32 = scale.dtype == history.dtype == torch.float32
    if not (fits and fp32 and scale.device == history.device):
        raise ValueError(
            "a DelayedScaling needs a float32 scale of one element and a dense 1-d float32 history "
            f"on the same device, but has {describe(scale)} and {describe(history)}"
        )
    return scale, history, amax


def _largest_amaxes(amaxes: Sequence[Tensor], sharing: Mapping[Any, Any]) -> Tensor:
    largest = torch.stack([amax.reshape(()).to(amaxes[0].device) for amax in amaxes])
    for group, places in sharing.items():
        reduce_amaxes(own := largest[places], group)
        largest[places] = own
    return largest


def check_settings(history: object, margin: object) -> None:
    _check_whole_number("history", history, range(1, _LONGEST_HISTORY + 1))
    _check_whole_number("margin", margin, _MARGINS)


def _check_whole_number(name: str, value: object, allowed: range) -> None:
    if type(value) is not int:
        raise TypeError(f"{name} must be an integer, got {describe(value)}")
    if value not in allowed:
        raise ValueError(f"{name} must be from {allowed[0]} to {allowed[-1]}, got {value}")
