"""Layers that train in FP8, and frozen ones."""

from twin8.nn.frozen.layer import FrozenLinear
from twin8.nn.gated import GatedMLP
from twin8.nn.linear import Linear, NormLinear
from twin8.nn.moe.grouped import GroupedLinear

__all__ = ["FrozenLinear", "GatedMLP", "GroupedLinear", "Linear", "NormLinear"]
