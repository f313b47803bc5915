"""The definition of what each fused cast rounds, in fp32."""

import math

import torch

from twin8.ops.cast_problem import Fusion, Operands

Tensor = torch.Tensor

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715


def fused_value(fusion: Fusion, operands: Operands) -> Tensor:
    x, act = operands.x.float(), fusion.act
    if operands.weight is not None:
        x = x - x.mean(-1, keepdim=True) if fusion.kind == "layer" else x
        x = x * (x.square().mean(-1, keepdim=True) + fusion.eps).rsqrt() * operands.weight.float()
        return x if operands.bias is None else x + operands.bias.float()
    if fusion.kind == "glu":
        gate, up = _gate_and_up(x, operands.up)
        return activation(act, gate) * up
    if operands.act_input is None:
        return x
    if fusion.kind == "dbias":
        return x * derivative(act, operands.act_input.float())
    gate, up = _gate_and_up(operands.act_input.float(), operands.up)
    return torch.cat([derivative(act, gate) * x * up, x * activation(act, gate)], -1)


def _gate_and_up(first: Tensor, up: Tensor | None) -> tuple[Tensor, ...]:
    return first.tensor_split(2, -1) if up is None else (first, up.float())


def activation(act: str | None, x: Tensor) -> Tensor:
    if act is None:
        return x
    return x.masked_fill(x <= 0, 0) if act == "relu" else x * _gate(act, x)[0].sigmoid()


def derivative(act: str | None, x: Tensor) -> Tensor:
    if act is None:
        return torch.ones_like(x)
    if act == "relu":
        return x.masked_fill(x <= 0, 0).masked_fill(x > 0, 1)
    z, x_dz = _gate(act, x)
    slope = z.sigmoid() * (-z).sigmoid()
    return z.sigmoid() + (slope * x_dz).masked_fill(slope == 0, 0)


def _gate(act: str, x: Tensor) -> tuple[Tensor, Tensor]:
    """z and x * dz/dx, where the activation is x * sigmoid(z). 1 + tanh would cancel below -3."""
    if act == "silu":
        return x, x
    return x * (_GELU_LINEAR + _GELU_CUBIC * x * x), x * (_GELU_LINEAR + 3 * _GELU_CUBIC * x * x)
