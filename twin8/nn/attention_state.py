"""Delayed scaling in attention. Each amax is the largest over a group's ranks."""

from collections.abc import Mapping, Sequence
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


def of_values(state: Any) -> tuple[Tensor | None, Tensor | None]:
    """v's scale and history. The other states only record an amax."""
    return (state["v"].scale, state["v"].history) if state and "v" in state else (None, None)


def record(
    state: Any, operands: Sequence[Tensor], out: Tensor, group: "dist.ProcessGroup | None"
) -> Tensor:
    """The returned output records its gradient's amax."""
    _record(state, dict(zip(_OPERANDS, operands, strict=True)), group)
    if _GRAD in state and out.requires_grad:
        return _RecordsGradient.apply(out, state, group)  # type: ignore[no-any-return,no-untyped-call]
    return out


class _RecordsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, state: Any, group: Any) -> Tensor:
        ctx.state, ctx.group = state, group
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        _record(ctx.state, {_GRAD: grad}, ctx.group)
        return grad, None, None


def _record(state: Any, tensors: Mapping[str, Tensor], group: "dist.ProcessGroup | None") -> None:
    if not (names := [name for name in tensors if name in state]):
        return
    amaxes = torch.stack([_amax(tensors[name].detach()) for name in names])
    if group is not None:
        reduce_amaxes(amaxes, group)
    for name, amax in zip(names, amaxes, strict=True):
        state[name].amax.copy_(torch.maximum(state[name].amax, amax))


def _amax(x: Tensor) -> Tensor:
    return (torch.linalg.vector_norm(x, torch.inf) if x.numel() else x.new_zeros(())).float()
