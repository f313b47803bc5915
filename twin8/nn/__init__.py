"""Layers that train in FP8."""

from twin8.nn.gated import GatedMLP
from twin8.nn.linear import Linear, NormLinear

__all__ = ["GatedMLP", "Linear", "NormLinear"]
