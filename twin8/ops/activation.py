"""The activations, as kernels name them and as the reference defines them in fp32."""

import math

import torch
import torch.nn.functional as F

Tensor = torch.Tensor

ACTIVATIONS = {None: "Identity", "gelu": "Gelu", "silu": "Silu", "relu": "Relu"}
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715


def activate(act: str | None, x: Tensor) -> Tensor:
    """By PyTorch's own kernel, where none of twin8's applies it."""
    if act == "gelu":
        return F.gelu(x, approximate="tanh")
    return x if act is None else F.silu(x) if act == "silu" else F.relu(x)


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
