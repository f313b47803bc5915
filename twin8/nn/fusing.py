"""Gives a model's own gated MLPs the fused path."""

import functools
import operator
from typing import Any, cast

import torch
import torch.fx
import torch.nn.functional as F

from twin8.nn.gated import PROJECTIONS, GatedMLP, is_intercepted

Module = torch.nn.Module

_ACTIVATIONS = {F.silu: "silu", F.relu: "relu", torch.relu: "relu", F.gelu: "gelu"}
_PRODUCTS = (operator.mul, torch.mul)


def has_projections(module: Module) -> bool:
    return all(name in module._modules for name in PROJECTIONS)


def activation_of(mlp: Module) -> str | None:
    """Its name, if the module computes `down(act(gate(x)) * up(x))` and nothing else.

    Names cannot tell: several models add a clamp, a multiplier or dropout to the same three layers.
    """
    modes = {module: module.training for module in mlp.modules()}
    found = set()
    try:
        for training in (True, False):
            for module in modes:
                module.training = training
            found.add(_matched(_Tracer().trace(mlp)))
    except Exception:  # a forward that cannot be traced does more than this
        return None
    finally:
        for module, training in modes.items():
            module.training = training
    return found.pop() if len(found) == 1 else None


class _Tracer(torch.fx.Tracer):
    def call_module(self, m: Module, forward: Any, args: Any, kwargs: Any) -> Any:
        """Goes inside all but the projections, and runs nobody's hooks."""
        if (name := self.path_of_module(m)) in PROJECTIONS:
            return self.create_proxy("call_module", name, args, kwargs)
        return m.forward(*args, **kwargs)

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, torch.Tensor):  # the tracer would store it on the module
            raise TypeError("a constant")
        return super().create_arg(a)


def _matched(graph: torch.fx.Graph) -> str | None:
    """Raises if it has too few or too many of anything."""
    x, _, _, _, _, _, output = graph.nodes
    (down,) = output.args
    (product,) = down.args
    activated, up = sorted(product.args, key=lambda node: node.op == "call_module")
    (gate,) = activated.args
    called = tuple(node.target for node in (gate, up, down) if node.op == "call_module")
    wired = called == PROJECTIONS and gate.args == up.args == (x,) and product.target in _PRODUCTS
    if not wired or any(node.kwargs for node in (gate, up, product, down)):
        return None
    act = _ACTIVATIONS.get(activated.target)
    return None if act == "gelu" and activated.kwargs.get("approximate") != "tanh" else act


class _FusedMLP(GatedMLP):
    """Goes before the model's own class, whose forward runs whenever the fused one may not."""

    _own_class: type[Module]
    _other_children: dict[str, type[Module]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._own_class.__init__(self, *args, **kwargs)
        self._other_children = _other_children(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and self._can_fuse():
            return self._fused(args[0])
        return self._own_class.forward(self, *args, **kwargs)

    def _can_fuse(self) -> bool:
        for name, kind in self._other_children.items():
            child: Any = getattr(self, name)
            if type(child) is not kind or is_intercepted(child):
                return False
        return super()._can_fuse()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return new_fused_mlp, (self._own_class,), self.__getstate__()  # type: ignore[no-untyped-call]


def _other_children(mlp: Module) -> dict[str, type[Module]]:
    return {name: type(child) for name, child in mlp.named_children() if name not in PROJECTIONS}


@functools.cache
def _fused_class(own: type) -> type[_FusedMLP]:
    """It keeps the name, by which sharding and offloading policies pick modules."""
    return type(own.__name__, (_FusedMLP, own), {"_own_class": own, "__module__": __name__})


def new_fused_mlp(own: type) -> Module:
    """Saved models name this function, so it must stay here."""
    return object.__new__(_fused_class(own))


def fuse(mlp: Module, act: str) -> None:
    vars(mlp).update(_activation=act, _other_children=_other_children(mlp))
    mlp.__class__ = _fused_class(cast(type, type(mlp)))
