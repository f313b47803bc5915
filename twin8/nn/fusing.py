"""Gives a model's own gated MLPs the fused path."""

import functools
import inspect
import operator
from collections.abc import MutableMapping, MutableSequence, MutableSet
from typing import Any, NamedTuple, cast

import torch
import torch.fx
import torch.nn.functional as F

from twin8.nn.gated import PROJECTIONS, GatedMLP, is_intercepted

Module = torch.nn.Module

_ACTIVATIONS = {F.silu: "silu", F.relu: "relu", torch.relu: "relu", F.gelu: "gelu"}
_PRODUCTS = (operator.mul, torch.mul)
_EVERY_MODULES_NAMES = frozenset(dir(Module()))


def has_projections(module: Module) -> bool:
    return all(name in module._modules for name in PROJECTIONS)


class Formula(NamedTuple):
    """What an MLP computes, for as long as its attributes stay as they were."""

    act: str
    settings: dict[str, object]  # the plain attributes that its forward reads
    other_children: dict[str, type[Module]]


def formula_of(mlp: Module) -> Formula | None:
    """None unless the module computes `down(act(gate(x)) * up(x))` and does nothing else.

    Names cannot tell: several models add a clamp, a multiplier or dropout to the same three layers.
    """
    try:
        (act, settings), (in_eval, more) = (_traced(mlp, training) for training in (True, False))
    except Exception:  # a forward that cannot be traced does more than this
        return None
    children = {name: type(each) for name, each in mlp.named_children() if name not in PROJECTIONS}
    return Formula(act, settings | more, children) if act and act == in_eval else None


def _traced(mlp: Module, training: bool) -> tuple[str | None, dict[str, object]]:
    """Leaves the modules as they were. A forward that sets an attribute does not match."""
    own_class, settings = type(mlp), dict[str, object]()
    before = {module: dict(vars(module)) for module in mlp.modules()}

    def noting(self: Module, name: str) -> object:
        value = own_class.__getattribute__(self, name)
        if name not in _EVERY_MODULES_NAMES and not inspect.ismethod(value):
            if isinstance(value, MutableSequence | MutableMapping | MutableSet):
                raise TypeError("it may keep what it computes")
            settings[name] = value
        return value

    try:
        for module in before:
            module.training = training
        mlp.__class__ = type(own_class.__name__, (own_class,), {"__getattribute__": noting})
        with torch.inference_mode(False), torch.enable_grad():
            act = _matched(_Tracer().trace(mlp))
        writes = any(
            name != "training" and attributes.get(name, module) is not value
            for module, attributes in before.items()
            for name, value in vars(module).items()
        )
        return None if writes else act, settings
    finally:
        mlp.__class__ = own_class
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)


def _modes() -> tuple[bool, int]:
    """Whether gradients are on, and how many autocast blocks are open."""
    torch.autocast_increment_nesting()
    return torch.is_grad_enabled(), torch.autocast_decrement_nesting()


class _Tracer(torch.fx.Tracer):
    def __init__(self) -> None:
        super().__init__()
        self._outer_modes = _modes()

    def create_node(self, *args: Any, **kwargs: Any) -> torch.fx.Node:
        if _modes() != self._outer_modes:
            raise TypeError("a mode that the graph would not show")
        return super().create_node(*args, **kwargs)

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
    _twin8_formula: tuple[Any, ...]  # a Formula, as saved models can name it

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`type(mlp)(config)` gives a new module of the model's own class."""
        self.__class__ = self._own_class  # type: ignore[assignment]
        type(self).__init__(self, *args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and self._can_fuse():
            return self._fused(args[0])
        return self._own_class.forward(self, *args, **kwargs)

    def _can_fuse(self) -> bool:
        _, settings, other_children = self._twin8_formula
        for name, traced in settings.items():
            now = getattr(self, name)
            if not (now is traced or (isinstance(now, (int, float, str)) and now == traced)):
                return False
        for name, kind in other_children.items():
            child: Any = getattr(self, name)
            if type(child) is not kind or is_intercepted(child):
                return False
        return super()._can_fuse()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return new_fused_mlp, (self._own_class,), self.__getstate__()  # type: ignore[no-untyped-call]


@functools.cache
def _fused_class(own: type) -> type[_FusedMLP]:
    """It keeps the name, by which sharding and offloading policies pick modules."""
    return type(own.__name__, (_FusedMLP, own), {"_own_class": own, "__module__": __name__})


def new_fused_mlp(own: type) -> Module:
    """Saved models name this function, so it must stay here."""
    return object.__new__(_fused_class(own))


def fuse(mlp: Module, formula: Formula) -> None:
    vars(mlp).update(_twin8_act=formula.act, _twin8_formula=tuple(formula))
    mlp.__class__ = _fused_class(cast(type, type(mlp)))
