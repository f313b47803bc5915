"""Gives a model's own gated MLPs the fused path."""

import functools
from typing import Any, cast

import torch

from twin8.common.torch_compat import children_of
from twin8.nn.formula import Formula
from twin8.nn.formula_trace import formula_of
from twin8.nn.gated import PROJECTIONS, GatedMLP

Module = torch.nn.Module


def has_projections(module: Module) -> bool:
    return all(name in children_of(module) for name in PROJECTIONS)


class _FusedMLP(GatedMLP):
    """Goes before the model's own class, whose forward runs whenever the fused one may not."""

    _own_class: type[Module]
    _twin8_formula: Formula | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`type(mlp)(config)` gives a new module of the model's own class."""
        self.__class__ = self._own_class  # type: ignore[assignment]
        type(self).__init__(self, *args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and self._can_fuse():
            return self._fused(args[0])
        return self._own_class.forward(self, *args, **kwargs)

    def _can_fuse(self) -> bool:
        formula = self._twin8_formula
        return formula is not None and formula.holds_for(self) and super()._can_fuse()

    def _follow(self, formula: Formula | None) -> None:
        vars(self)["_twin8_formula"] = formula
        if formula is not None:
            self._twin8_act = formula.act

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A formula refers to one process's classes and functions, so a copy is traced again."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._follow(formula_of(self, self._own_class))

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = self.__getstate__() | {"_twin8_formula": None}  # type: ignore[no-untyped-call]
        return new_fused_mlp, (self._own_class,), state


@functools.cache
def _fused_class(own: type) -> type[_FusedMLP]:
    """It keeps the name, by which sharding and offloading policies pick modules."""
    return type(own.__name__, (_FusedMLP, own), {"_own_class": own, "__module__": __name__})


def new_fused_mlp(own: type) -> Module:
    """Saved models name this function, so it must stay here."""
    return object.__new__(_fused_class(own))


def fuse(mlp: Module, formula: Formula) -> None:
    mlp.__class__ = _fused_class(cast(type, type(mlp)))
    cast(_FusedMLP, mlp)._follow(formula)
