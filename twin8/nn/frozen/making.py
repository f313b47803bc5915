"""Turns a model's modules into frozen ones. They stay the objects that they were."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from twin8.common.torch_compat import children_of, parameters_of, replace_tables
from twin8.distributed.dtensor import is_distributed
from twin8.distributed.experts import is_split, share_of
from twin8.nn import fusing
from twin8.nn.frozen import fine_tuning
from twin8.nn.frozen.layer import FrozenLinear
from twin8.nn.frozen.stack import FrozenStack, stack_of
from twin8.nn.frozen.stored import Quantized
from twin8.nn.gated import GatedMLP
from twin8.nn.layer import LayerScaling
from twin8.nn.moe.finding import follows_interface, projections_of
from twin8.nn.replacement import fuse_layers, rebind_forward, replace_experts
from twin8.nn.selection import has_foreign_forward, weights_of
from twin8.ops.cast.api import quantize
from twin8.ops.int_gemm.quantize import quantize_weight
from twin8.ops.int_gemm.weight import GROUP_SIZES, IntWeight

Tensor = torch.Tensor
Module = torch.nn.Module

SCHEMES = ("fp8", "int8", "int4")


class Grid(NamedTuple):
    """The integers that a weight is rounded to."""

    bits: int
    group_size: int | None
    zero_point: bool


def int4_group(width: int) -> int | None:
    return max((size for size in GROUP_SIZES if width % size == 0), default=None)


def grid_of(scheme: str, group_size: int | None, width: int, is_expert: bool) -> Grid:
    """Of an integer scheme. transformers reads no experts with zero points."""
    if scheme == "int8":
        return Grid(8, group_size, False)
    return Grid(4, group_size or int4_group(width), not is_expert)


def width_of(layer: Module) -> int:
    """What its groups must divide. vLLM needs one group size for both stacks of experts."""
    return math.gcd(*(real.shape[-1] for real in weights_of(layer)))


def quantized(
    real: Tensor,
    scheme: str,
    group_size: int | None = None,
    *,
    width: int | None = None,
    is_expert: bool = False,
) -> Quantized:
    """Rounds a matrix to nearest. For an expert's, `width` is `width_of` its module."""
    if scheme == "fp8":
        return quantize(real, scaling="row")
    bits, size, zero_point = grid_of(scheme, group_size, width or real.shape[-1], is_expert)
    return quantize_weight(real, bits, group_size=size, zero_point=zero_point)


@torch.inference_mode(False)
def freeze_layer(layer: Any, scheme: str, group_size: int | None = None) -> None:
    """It may also be a module of experts."""
    reals = weights_of(layer)
    if not follows_interface(layer):
        if not is_distributed(reals[0]):
            return install_weights(layer, [quantized(reals[0], scheme, group_size)])
        # Each rank rounds the whole weight, and so has the scales that one rank would have.
        install_weights(layer, [quantized(reals[0].full_tensor(), scheme, group_size)])  # type: ignore[attr-defined]
        return layer._follow_style()  # type: ignore[no-any-return]
    rounded = functools.partial(
        quantized, scheme=scheme, group_size=group_size, width=width_of(layer), is_expert=True
    )
    # An expert at a time, which bounds the temporaries.
    return install_weights(layer, [stack_of(map(rounded, real), len(real)) for real in reals])


@torch.inference_mode(False)
def install_weights(layer: Module, weights: Sequence[Quantized]) -> None:
    """They take the places of `weights_of(layer)`."""
    inputs = None if isinstance(weights[0], IntWeight) else "row"
    if follows_interface(layer):
        dtype = weights_of(layer)[0].dtype
        install_experts(layer, [FrozenStack(each, inputs, dtype) for each in weights])
    else:
        install(layer, weights[0], inputs)


def install_experts(experts: Module, stacks: Sequence[FrozenStack]) -> None:
    """They take the names of its two weights, as its children."""
    down = parameters_of(experts)["down_proj"]
    if is_distributed(down) and not is_split(experts):
        raise ValueError(
            "experts that FSDP2 has sharded cannot be frozen; leave them out with skip"
        )
    for name, stack in zip(projections_of(experts), stacks, strict=True):
        delattr(experts, name)
        experts.add_module(name, stack.train(experts.training))
    replace_experts(experts, "rowwise")
    if is_distributed(down):
        experts._split_frozen(share_of(down))  # type: ignore[operator]


def install(
    layer: Any,
    weight: Quantized,
    inputs: str | None = None,
    bound: float | None = None,
    input_scale: Tensor | None = None,
) -> None:
    """Makes it a FrozenLinear. Its old tables stay intact, for autotuning to restore."""
    vars(layer).pop("_recipe", None)
    vars(layer).update(_dtype=layer.weight.dtype, _inputs=inputs, _bound=bound)
    replace_tables(
        layer,
        parameters={name: each for name, each in parameters_of(layer).items() if name != "weight"},
        children={
            n: each for n, each in children_of(layer).items() if type(each) is not LayerScaling
        },
    )
    layer.__class__ = FrozenLinear
    layer._hold(weight, input_scale)
    rebind_forward(layer)


def finish(model: Module) -> tuple[list[str], dict[str, str | None]]:
    """Call it after freezing the layers. It gives the fused MLPs, and what `fuse_layers` does."""
    fine_tuning.watch(model)
    fused = []
    for name, module in model.named_modules():
        down = children_of(module).get("down_proj")
        if not (fusing.has_projections(module) and type(down) is FrozenLinear and down._can_gate()):
            continue
        is_free = not (isinstance(module, GatedMLP) or has_foreign_forward(module))
        if is_free and fusing.examine(module, fusing.FusedMLP)[0].found:
            fusing.fuse(module, fusing.FusedMLP)
            rebind_forward(module)
        if isinstance(module, GatedMLP):
            fused.append(name)
    return fused, fuse_layers(model)
