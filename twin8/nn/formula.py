"""What a fused MLP computes, and the check, on each call, that nothing has changed that."""

import functools
from typing import Any, NamedTuple

import torch

from twin8.common.torch_compat import children_of
from twin8.nn.gated import is_intercepted

Module = torch.nn.Module

ABSENT = object()
_COMPARED = (int, float, str, dict)  # by value; all else, by identity


class Reads:
    """What a trace read from one object."""

    def __init__(self, kind: type, children: int | None = None) -> None:
        self.kind, self.children = kind, children  # only a module has a count of children
        self.values: dict[str, object] = {}
        self.objects: dict[str, Reads] = {}
        self.methods: list[str] = []

    def hold_for(self, owner: Any) -> bool:
        for name, traced in self.values.items():
            now = getattr(owner, name, ABSENT)
            if not (now is traced or (isinstance(now, _COMPARED) and now == traced)):
                return False
        if self.kind is functools.partial and len(owner.args) > 0:
            return False
        for name in self.methods:
            if name in owner.__dict__:
                return False
        for name, reads in self.objects.items():
            inner: Any = getattr(owner, name, None)
            kind = type(inner)
            if kind is not reads.kind or not reads.hold_for(inner):
                return False
            if reads.children is not None and (
                len(children_of(inner)) != reads.children or is_intercepted(inner)
            ):
                return False
        return True


class Formula(NamedTuple):
    """What an MLP computes, for as long as all that its `forward` read stays as it was."""

    act: str
    own: Reads
    shared: tuple[tuple[object, Reads], ...]  # of classes, Python modules, globals and closures

    def holds_for(self, mlp: Module) -> bool:
        for owner, reads in self.shared:
            if not reads.hold_for(owner):
                return False
        return self.own.hold_for(mlp)
