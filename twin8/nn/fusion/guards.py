"""What a trace read, and the check, on each call, that none of it has changed."""

import functools
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from twin8.common.torch_compat import children_of, forward_hooks_of, hook_count, parameters_of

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


def names_in(container: Any) -> tuple[str, ...]:
    return tuple(container if type(container) is dict else children_of(container))


def _count_arguments(partial: "functools.partial[Any]") -> int:
    return len(partial.args)


def attribute_of(owner: Any, name: str, default: object = ABSENT) -> Any:
    """Or a dict's item. `getattr` would take ten times as long to find a child or a parameter."""
    if type(owner) is dict:
        return owner.get(name, default)
    if isinstance(owner, Module) and name not in owner.__dict__:
        if name in (children := children_of(owner)):
            return children[name]
        if name in (parameters := parameters_of(owner)):
            return parameters[name]
    return getattr(owner, name, default)


def _shape_of(owner: Any, name: str, default: object) -> Any:
    return getattr(attribute_of(owner, name), "shape", default)


def _override_of(owner: Any, name: str, default: object) -> Any:
    return owner.__dict__.get(name, default)


class Guard:
    """All that a trace read. It names no module of the model, so it also serves a replica.

    It is checked on every call of every layer, so it keeps the reads in flat lists.

    Args:
        shared: classes, Python modules, globals and closures.
        code: of each function that ran. A notebook's autoreload replaces it.
    """

    def __init__(
        self,
        own: Reads,
        shared: list[tuple[object, Reads]],
        code: list[tuple[FunctionType, CodeType]],
    ) -> None:
        self._shared, self._code = {reads.slot: owner for owner, reads in shared}, code
        self._links: list[tuple[int, str, int, type]] = []  # from a slot to another, of that type
        self._values: list[tuple[int, Callable[[Any, str, Any], Any], str, object]] = []
        self._facts: list[tuple[int, Callable[[Any], Any], object]] = []
        for reads in own, *(reads for _, reads in shared):
            self._add(reads)

    def _add(self, reads: Reads) -> None:
        slot, has_tables = reads.slot, issubclass(reads.kind, dict | Module)
        read = attribute_of if has_tables else getattr
        self._values += [(slot, read, *each) for each in reads.values.items()]
        self._values += [(slot, _shape_of, *each) for each in reads.shapes.items()]
        self._values += [(slot, _override_of, name, ABSENT) for name in reads.methods]
        if reads.kind is functools.partial:
            self._facts.append((slot, _count_arguments, 0))
        if reads.children is not None:
            self._facts.append((slot, names_in, reads.children))
        if reads.interception is not None:
            self._facts.append((slot, interception_of, reads.interception))
        for name, inner in reads.objects.items():
            self._links.append((slot, name, inner.slot, inner.kind))
            self._add(inner)

    def objects_of(self, module: Module) -> dict[int, Any] | None:
        """By their slots. It is None if something has changed."""
        found = {0: module, **self._shared}
        for slot, name, inner, kind in self._links:
            found[inner] = attribute_of(found[slot], name)
            if type(found[inner]) is not kind:
                return None
        for slot, read, name, traced in self._values:
            now = read(found[slot], name, ABSENT)
            if not (now is traced or (isinstance(now, _COMPARED) and now == traced)):
                return None
        for slot, describe, traced in self._facts:
            if describe(found[slot]) != traced:
                return None
        for function, code in self._code:
            if function.__code__ is not code:
                return None
        return found
