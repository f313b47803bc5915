"""Delayed scaling in attention. An amax is recorded after reducing over ring steps and ranks."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from twin8.common.tensor import describe
from twin8.distributed.ranks import reduce_amaxes
from twin8.nn.scaling import DelayedScaling, checked_tensors
from twin8.ops import checks

Tensor = torch.Tensor

_OPERANDS, _GRAD = ("q", "k", "v"), "grad"


def check(state: object, device: torch.device) -> None:
    if not isinstance(state, (Mapping, torch.nn.ModuleDict)):
        raise TypeError(
            f"state must be a dict of DelayedScaling objects by name, got {describe(state)}"
        )
    for name, each in state.items():
        if name not in (*_OPERANDS, _GRAD):
            raise ValueError(f'the names in state are "q", "k", "v" and "grad"; got {name!r}')
        if not isinstance(each, DelayedScaling):
            raise TypeError(f"state[{name!r}] must be a DelayedScaling, got {describe(each)}")
        if name != _GRAD and each.fmt != "e4m3":
            raise ValueError(f'state[{name!r}] must have fmt="e4m3", got {each.fmt!r}')
        checks.check_device(f"state[{name!r}]", checked_tensors(each)[0], device)


def scales_in(state: Any) -> tuple[Tensor | None, ...]:
    """The scale and the history of q, k and v in turn."""
    scales: list[Tensor | None] = []
    for name in _OPERANDS:
        scales += (state[name].scale, state[name].history) if name in state else (None, None)
    return tuple(scales)


def record(state: Any, slots: Tensor, out: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    """`slots` has amaxes by ring step. The returned output records its gradient's amax."""
    amaxes = _over_steps_and_ranks(slots, group)
    for i, name in enumerate(_OPERANDS):
        if name in state:
            _raise(state[name], amaxes[i])
    if _GRAD in state and out.requires_grad:
        return _RecordsGradient.apply(out, state[_GRAD], group)  # type: ignore[no-any-return,no-untyped-call]
    return out


class _RecordsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, state: DelayedScaling, group: Any) -> Tensor:
        ctx.state, ctx.group = state, group
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        """The gradient does not travel, so one slot serves all of this rank's steps."""
        ends = torch.stack(grad.detach().aminmax()) if grad.numel() else grad.new_zeros(2)
        _raise(ctx.state, _over_steps_and_ranks(ends.float().abs()[:, None], ctx.group)[0])
        return grad, None, None


def _over_steps_and_ranks(slots: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    amaxes = slots.amax(0)
    if group is not None:
        reduce_amaxes(amaxes, group)
    return amaxes


def _raise(state: DelayedScaling, amax: Tensor) -> None:
    state.amax.copy_(torch.maximum(state.amax, amax))
