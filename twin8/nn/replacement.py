"""Turns a model's modules into FP8 ones. Only their class changes, so all else about them stays."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from twin8.distributed import fsdp
from twin8.nn import extensions, fusing
from twin8.nn.formula import Formula
from twin8.nn.formula_trace import formula_of
from twin8.nn.gated import PROJECTIONS, GatedMLP, is_intercepted
from twin8.nn.linear import Linear
from twin8.nn.selection import has_foreign_forward

Module = torch.nn.Module


class Unit(NamedTuple):
    """What is replaced or left as one: a layer, or a gated MLP that can be fused."""

    name: str
    module: Module
    layers: Mapping[str, Module]
    formula: Formula | None = None  # of an MLP

    @property
    def act(self) -> str | None:
        return None if self.formula is None else self.formula.act


def units_of(model: Module, names: Sequence[str], fuse: bool) -> tuple[list[Unit], dict[str, str]]:
    """Groups the named layers into units, with a note on each layer of a gated MLP."""
    modules = dict(model.named_modules())
    alone, units, notes = {name: modules[name] for name in names}, [], dict[str, str]()
    for name, module in modules.items():
        if not (fuse and fusing.has_projections(module)):
            continue
        inner = [f"{name}.{each}".lstrip(".") for each in PROJECTIONS]
        formula = None
        if not (obstacle := _obstacle(module, all(each in alone for each in inner))):
            formula = formula_of(module)
            obstacle = None if formula else "its MLP is not just down(act(gate) * up), act known"
        hooked = any(is_intercepted(each) for each in module.modules() if each is not module)
        fused = "fused once its MLP's children have no hooks" if hooked else "fused"
        notes |= dict.fromkeys(inner, f"not fused: {obstacle}" if obstacle else fused)
        if formula:
            units.append(Unit(name, module, {each: alone.pop(each) for each in inner}, formula))
    return [*units, *(Unit(name, layer, {name: layer}) for name, layer in alone.items())], notes


def _obstacle(mlp: Any, all_converted: bool) -> str | None:
    if not all_converted or any(type(getattr(mlp, n)) is not torch.nn.Linear for n in PROJECTIONS):
        return "its MLP has a layer that is skipped or wrapped"
    if mlp.gate_proj.bias is not None or mlp.up_proj.bias is not None:
        return "gate_proj or up_proj has a bias"
    if has_foreign_forward(mlp) or isinstance(mlp, GatedMLP):
        return "its MLP has a forward of its own"
    return None


@torch.inference_mode(False)  # or the new tensors could not be trained with
def replace(units: Iterable[Unit], recipe: str, fp8_all_gather: bool = False) -> None:
    for unit in units:
        for layer in unit.layers.values():
            _replace_layer(layer, recipe, fp8_all_gather)
        if unit.formula:
            fusing.fuse(unit.module, unit.formula)
            rebind_forward(unit.module)


def _replace_layer(layer: Any, recipe: str, fp8_all_gather: bool) -> None:
    is_transposed = extensions.is_transposed_linear(type(layer))
    layer.__class__ = extensions.fp8_class_of(type(layer)) if is_transposed else Linear
    layer._set_up(recipe)
    rebind_forward(layer)
    if fp8_all_gather:
        layer.weight = torch.nn.Parameter(fsdp.wrapped(layer.weight), layer.weight.requires_grad)


def rebind_forward(module: Module) -> None:
    """After a change of class. Accelerate keeps the old bound method, even once unhooked."""
    if "_old_forward" in vars(module):
        vars(module)["_old_forward"] = type(module).forward.__get__(module)
    else:
        vars(module).pop("forward", None)
