"""Turns a model's modules into frozen ones. They stay the objects that they were."""

from typing import Any

import torch

from twin8.common.torch_compat import children_of, parameters_of, replace_tables
from twin8.distributed import fsdp
from twin8.nn import fusing
from twin8.nn.frozen import fine_tuning
from twin8.nn.frozen.layer import FrozenLinear
from twin8.nn.frozen.stored import Quantized
from twin8.nn.gated import GatedMLP
from twin8.nn.layer import LayerScaling
from twin8.nn.replacement import fuse_layers, rebind_forward
from twin8.nn.selection import has_foreign_forward, shape_of, weight_is_flipped
from twin8.ops.cast.api import quantize
from twin8.ops.int_gemm.quantize import quantize_weight
from twin8.ops.int_gemm.weight import GROUP_SIZES

Tensor = torch.Tensor
Module = torch.nn.Module

SCHEMES = ("fp8", "int8", "int4")


def int4_group(layer: Module) -> int | None:
    return max((size for size in GROUP_SIZES if shape_of(layer)[1] % size == 0), default=None)


@torch.inference_mode(False)
def freeze_layer(layer: Any, scheme: str) -> None:
    real = fsdp.unwrapped(layer.weight).detach()
    real = real.t() if weight_is_flipped(layer) else real
    if scheme == "fp8":
        install(layer, quantize(real, scaling="row"), "row")
    elif scheme == "int8":
        install(layer, quantize_weight(real, 8))
    else:
        install(layer, quantize_weight(real, 4, group_size=int4_group(layer), zero_point=True))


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
