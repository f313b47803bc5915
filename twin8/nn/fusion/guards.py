"""What a trace read, and the check, on each call, that none of it has changed."""

import functools
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from twin8.common.torch_compat import children_of, forward_hooks_of, hook_count

Module = torch.nn.Module

ABSENT = object()
CONTAINERS = (list, tuple, set, frozenset, dict)
_COMPARED = (int, float, str, *CONTAINERS)  # by value; all else, by identity


def interception_of(module: Module) -> tuple[int, ...]:
    """Empty unless it has a hook or a patched `forward`. It changes whenever those do."""
    count = hook_count(module) + ("forward" in module.__dict__ and not _is_restored(module))
    return (count, *forward_hooks_of(module)) if count else ()


def _is_restored(module: Module) -> bool:
    """To undo a patch, accelerate and many users assign the old bound method."""
    forward = module.__dict__["forward"]
    is_bound = type(forward) is MethodType and forward.__self__ is module
    return is_bound and forward.__func__ is type(module).forward


class Reads:
    """What a trace read from one object. `slot` is its number among the trace's objects."""

    def __init__(self, kind: type, slot: int) -> None:
        self.kind, self.slot = kind, slot
        self.values: dict[str, object] = {}
        self.shapes: dict[str, torch.Size] = {}  # of tensors, which are looked up on each call
        self.objects: dict[str, Reads] = {}
        self.methods: list[str] = []
        self.children: tuple[str, ...] | None = None  # of a container of modules
        self.interception: tuple[int, ...] | None = None  # of a module that was called

    def hold_for(self, owner: Any, found: dict[int, Any]) -> bool:
        """It also puts each object that it visits into `found`, by its slot."""
        found[self.slot] = owner
        for name, traced in self.values.items():
            now = attribute_of(owner, name) if self.kind is dict else getattr(owner, name, ABSENT)
            if not (now is traced or (isinstance(now, _COMPARED) and now == traced)):
                return False
        for name, shape in self.shapes.items():
            if getattr(attribute_of(owner, name), "shape", None) != shape:
                return False
        for name in self.methods:
            if name in owner.__dict__:
                return False
        if self.kind is functools.partial and len(owner.args) > 0:
            return False
        if self.children is not None and tuple(children_in(owner)) != self.children:
            return False
        if self.interception is not None and interception_of(owner) != self.interception:
            return False
        for name, reads in self.objects.items():
            inner = attribute_of(owner, name)
            if type(inner) is not reads.kind or not reads.hold_for(inner, found):
                return False
        return True


def children_in(container: Any) -> dict[str, Any]:
    return container if type(container) is dict else children_of(container)


def attribute_of(owner: Any, name: str) -> Any:
    """Or a dict's item. `getattr` would take ten times as long to find a module's child."""
    if type(owner) is dict:
        return owner.get(name, ABSENT)
    if isinstance(owner, Module) and name in children_of(owner) and name not in owner.__dict__:
        return children_of(owner)[name]
    return getattr(owner, name, ABSENT)


class Guard:
    """All that a trace read. It names no module of the model, so it also serves a replica."""

    def __init__(self, kind: type) -> None:
        self.own = Reads(kind, 0)
        self.shared: list[tuple[object, Reads]] = []  # classes, Python modules, globals, closures
        self.code: list[tuple[FunctionType, CodeType]] = []  # a notebook's autoreload replaces it

    def objects_of(self, module: Module) -> dict[int, Any] | None:
        """By their slots. It is None if something has changed."""
        found: dict[int, Any] = {}
        if not self.own.hold_for(module, found):
            return None
        for owner, reads in self.shared:
            if not reads.hold_for(owner, found):
                return None
        for function, code in self.code:
            if function.__code__ is not code:
                return None
        return found
