"""Turns a model's modules into FP8 ones. Only their class changes, so all else about them stays."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from twin8.common.torch_compat import has_global_hooks
from twin8.distributed import fsdp, styles
from twin8.distributed.experts import exchanges_of
from twin8.nn import extensions, fusing
from twin8.nn.frozen import joining
from twin8.nn.frozen.layer import FrozenLinear
from twin8.nn.fusion.blocks import LoneMlp
from twin8.nn.gated import GatedMLP, can_join
from twin8.nn.layer import Fp8Layer, Recipe
from twin8.nn.linear import Linear
from twin8.nn.moe.experts import Experts
from twin8.nn.moe.finding import holds_experts
from twin8.nn.selection import has_foreign_forward

Module = torch.nn.Module


class Unit(NamedTuple):
    """What is replaced or left as one: a linear layer, or an MLP or decoder layer that fuses."""

    name: str
    module: Module
    layers: Mapping[str, Module]
    act: str | None = None  # of an MLP, whose layers are gate, up and down
    parts: Sequence["Unit"] = ()  # of a decoder layer: the units that hold its layers


def units_of(model: Module, names: Sequence[str], fuse: bool) -> tuple[list[Unit], dict[str, str]]:
    """Groups the named layers into units, with a note on each layer of a gated MLP."""
    modules = dict(model.named_modules())
    alone, units, notes = {modules[name]: name for name in names}, [], dict[str, str]()
    for name, module in modules.items():
        if not (fuse and fusing.has_projections(module)):
            continue
        formula, objects = fusing.examine(module, fusing.FusedMLP)
        layers, obstacle = formula.layers(objects), None if formula.found else formula.obstacle
        if has_foreign_forward(module) or isinstance(module, GatedMLP):
            obstacle = "its MLP has a forward of its own"
        elif len(set(layers)) < len(layers) or not all(each in alone for each in layers):
            obstacle = "its MLP has a layer that is skipped or used twice"
        fused = "fused once its MLP's children have no hooks" if formula.obstacle else "fused"
        inner = (alone[each] for each in module.modules() if each in alone)
        notes |= dict.fromkeys(inner, f"not fused: {obstacle}" if obstacle else fused)
        if isinstance(formula.found, LoneMlp) and not obstacle:
            own = {alone.pop(each): each for each in layers}
            units.append(Unit(name, module, own, formula.found.mlp.act))
    return [*units, *(Unit(name, layer, {name: layer}) for layer, name in alone.items())], notes


def with_decoder_layers(model: Module, units: Sequence[Unit]) -> list[Unit]:
    """Joins the units of each decoder layer that would run fused once they were all replaced."""
    whole, left = [], {unit.name: unit for unit in units}
    for name, module in model.named_modules():
        if not fusing.has_attention(module) or has_foreign_forward(module) or has_global_hooks():
            continue
        formula, objects = fusing.examine(module, fusing.FusedLayer)
        layers = formula.layers(objects)
        own = set(layers).intersection(module.modules())
        parts = [unit for unit in left.values() if own.issuperset(unit.layers.values())]
        names = {layer: each for part in parts for each, layer in part.layers.items()}
        is_dense = not any(map(holds_experts, module.children()))  # a trial would copy them
        if not formula.obstacle and is_dense and len(names) == len(layers):
            parts = [left.pop(part.name) for part in parts]
            whole.append(Unit(name, module, {names[each]: each for each in layers}, None, parts))
    return [*whole, *left.values()]


@torch.inference_mode(False)  # or the new tensors could not be trained with
def replace(units: Iterable[Unit], recipe: Recipe, fp8_all_gather: bool = False) -> None:
    for unit in units:
        if unit.parts:
            replace(unit.parts, recipe, fp8_all_gather)
            fuse_layers(unit.module)
            continue
        for layer in unit.layers.values():
            _replace_layer(layer, recipe, fp8_all_gather)
        if unit.act:
            fusing.fuse(unit.module, fusing.FusedMLP)
            rebind_forward(unit.module)


def replace_experts(experts: Module, recipe: str) -> None:
    """They keep no state, so where a recipe delays its scales, theirs are measured."""
    vars(experts)["_recipe"] = "tensorwise" if recipe == "delayed" else recipe
    fusing.fuse(experts, Experts)
    rebind_forward(experts)


def fuse_layers(model: Module) -> dict[str, str | None]:
    """For each decoder layer with a converted or frozen part: None, or why it is not fused."""
    fates, names = dict[str, str | None](), {each: name for name, each in model.named_modules()}
    for module, name in names.items():
        parts = (isinstance(each, Fp8Layer | FrozenLinear) for each in module.modules())
        if not (fusing.has_attention(module) and any(parts)):
            continue
        formula, objects = fusing.examine(module, fusing.FusedLayer)
        layers, fates[name] = formula.layers(objects), formula.obstacle
        if has_foreign_forward(module):
            fates[name] = "its forward has been replaced"
        elif odd := [(names.get(each), why) for each in layers if (why := _oddity(each, layers))]:
            fates[name] = "{} {}".format(*odd[0])
        elif formula.found:  # it runs fused as soon as any hook or patch is gone
            fusing.fuse(module, fusing.FusedLayer)
            rebind_forward(module)
            for projection in formula.projections() if type(layers[0]) is FrozenLinear else ():
                joining.gemms_of([objects[slot] for slot in projection.layers])  # moves them now
    return fates


def _oddity(layer: Any, layers: list[Any]) -> str | None:
    """Why it keeps its decoder layer from being fused."""
    if FrozenLinear not in map(type, layers):
        return None if can_join([layers[0], layer]) else "is not converted, or has another recipe"
    if type(layer) is not FrozenLinear:
        return "is not frozen"
    return None if layer._can_fuse() else "treats its input in a way that is not fused"


def _replace_layer(layer: Any, recipe: Recipe, fp8_all_gather: bool) -> None:
    is_transposed = extensions.is_transposed_linear(type(layer))
    layer.__class__ = extensions.fp8_class_of(type(layer)) if is_transposed else Linear
    layer._set_up(*recipe)
    styles.postpone_gathers(layer)
    rebind_forward(layer)
    if fp8_all_gather:
        layer.weight = torch.nn.Parameter(fsdp.wrapped(layer.weight), layer.weight.requires_grad)


def rebind_forward(module: Module) -> None:
    """After a change of class. Accelerate keeps the old bound method, even once unhooked."""
    if cell := styles.wrapped_forward(module):
        cell.cell_contents = type(module).forward.__get__(module)
    elif exchanges := exchanges_of(module):
        for each in exchanges:
            each.experts_forward = type(module).forward.__get__(module)
    elif "_old_forward" in vars(module):
        vars(module)["_old_forward"] = type(module).forward.__get__(module)
    else:
        vars(module).pop("forward", None)
