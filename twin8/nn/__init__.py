"""Layers that train in FP8, and frozen ones."""

from twin8.nn.frozen.layer import FrozenLinear
from twin8.nn.gated import GatedMLP
from twin8.nn.linear import Linear, NormLinear

__all__ = ["FrozenLinear", "GatedMLP", "Linear", "NormLinear"]
