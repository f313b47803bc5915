"""Finds the routers and the stacked experts of a mixture of experts (MoE)."""

import re
from typing import Any

import torch

from twin8.common.torch_compat import children_of
from twin8.nn import extensions

Module = torch.nn.Module

_EXPERTS = re.compile(r"(^|_)experts$")
_HOLDER_CLASS = re.compile(r"Expert(?!.*(Norm|Model))|Mo[Ee](Block|Layer)?$")
_ROUTER = re.compile(r"router|gating|^(gate|wg)$|(expert|moe|shared)\w*_gate$")
_ROUTER_CLASS = re.compile(r"(Router|Gating)$")


def stacked_experts(model: Module) -> list[str]:
    """The names of the modules that hold the weights of several experts in one parameter."""
    return [name for name, module in model.named_modules() if _is_stacked(name, module)]


def follows_interface(module: Module) -> bool:
    """Whether it follows transformers' experts interface. It may be converted or frozen since."""
    forward = getattr(type(module), "_own_class", type(module)).forward
    return "has_gate" in vars(module) and any(t(forward) for t in extensions.dispatches_experts)


def holds_experts(module: Module) -> bool:
    return any(map(follows_interface, module.children()))


def projections_of(experts: Any) -> tuple[str, str]:
    """The names of its weights, if it follows the interface. A bias adds "_bias" to one."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def routers(model: Module) -> list[str]:
    """The names of the modules whose weights score the experts, be they linear layers or not.

    A router that is built of layers is named by those, as `mlp.gate.wg` is.
    """
    names = {module: name for name, module in model.named_modules()}
    stacked = {module for module, name in names.items() if _is_stacked(name, module)}
    found: set[Module] = set()
    for block in names:
        children = dict(block.named_children())
        experts = {c for name, c in children.items() if c in stacked or _EXPERTS.search(name)}
        for name, child in children.items():
            if (experts or block in stacked) and child not in experts:
                is_router = _ROUTER.search(name) or _ROUTER_CLASS.search(type(child).__name__)
                # One that holds the experts is a block itself, and has its own turn.
                if is_router and not any(map(_EXPERTS.search, children_of(child))):
                    found.update(child.modules())
            elif "router" in name and isinstance(child, torch.nn.Linear):
                found.add(child)  # elsewhere, a larger module of that name may be a whole model
    return [name for module, name in names.items() if module in found and _has_matrix(module)]


def _is_stacked(name: str, module: Module) -> bool:
    if follows_interface(module):
        return True
    if hasattr(module, "kernel_size"):
        return False  # a convolution's weight has three dimensions too
    is_inside = any(map(_EXPERTS.search, name.split(".")[-2:]))
    is_holder = is_inside or _HOLDER_CLASS.search(type(module).__name__)
    for own_name, parameter in module.named_parameters(recurse=False):
        if parameter.ndim == 3 and min(parameter.shape[1:]) > 1:
            if is_holder or "expert" in own_name:
                return True
        elif parameter.ndim == 2 and is_inside and own_name != "weight":
            return True  # DBRX joins its experts' rows
    return False


def _has_matrix(module: Module) -> bool:
    if isinstance(module, torch.nn.Linear):
        return True
    own = module.named_parameters(recurse=False)
    return any(each.ndim > 1 and "bias" not in name for name, each in own)
