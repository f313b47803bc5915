"""Gives a model's own MLPs and decoder layers their fused paths, by a change of class."""

import functools
import warnings
from typing import Any, ClassVar, cast

import torch
from torch.compiler import is_compiling

from twin8.common.torch_compat import children_of, has_global_hooks
from twin8.distributed.styles import postpone_gathers
from twin8.nn.frozen.layer import FrozenLinear
from twin8.nn.fusion import blocks, patterns
from twin8.nn.fusion.decoder import infers, run_layer
from twin8.nn.fusion.formula import (
    ONE_TENSOR,
    Find,
    Formula,
    Signature,
    formula_of,
    signature_of,
    usual_signature,
)
from twin8.nn.gated import PROJECTIONS, GatedMLP, can_join

Module = torch.nn.Module
Objects = dict[int, Any]

_MOST_FORMULAS = 8  # for training and evaluation, with and without a cache or an adapter


def has_projections(module: Module) -> bool:
    return all(name in children_of(module) for name in PROJECTIONS)


def has_attention(module: Module) -> bool:
    """Names only choose what is traced. A norm or a projection may have such a name too."""
    return any(
        ("attn" in name or "attention" in name) and not hasattr(child, "weight")
        for name, child in module.named_children()
        if children_of(child)
    )


class Fused(Module):
    """Goes before the model's own class, whose forward runs whenever the fused one may not."""

    _find: ClassVar[Find]
    _traced: ClassVar[str] = "forward"  # the method that `_find` looks at
    _own_class: type[Module]
    _twin8_formulas: tuple[tuple[Signature, Formula], ...]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`type(module)(config)` gives a new module of the model's own class."""
        self.__class__ = self._own_class  # type: ignore[assignment]
        type(self).__init__(self, *args, **kwargs)

    def _formula(self, signature: Signature) -> tuple[Formula, Objects] | None:
        """None if the call may not be fused. After any change, it traces the module again."""
        if has_global_hooks():
            return None
        for traced, formula in self._twin8_formulas:
            if traced == signature and (objects := formula.guard.objects_of(self)) is not None:
                return None if formula.obstacle else (formula, objects)
        if is_compiling():
            return None
        formula, objects = formula_of(
            self, self._own_class, type(self)._find, signature, self._traced
        )
        if formula.obstacle and any(each.sharding for each in formula.projections()):
            warnings.warn(
                f"a tensor-parallel {type(self).__name__} is not fused, since {formula.obstacle}. "
                "Every rank needs the same hooks, or their collectives will not match",
                stacklevel=1,
            )
        newest = (signature, formula), *self._twin8_formulas[: _MOST_FORMULAS - 1]
        vars(self)["_twin8_formulas"] = newest
        return None if formula.obstacle else (formula, objects)

    def _start(self) -> None:
        vars(self)["_twin8_formulas"] = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A formula refers to one process's classes and functions, so a copy is traced again."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._start()

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = self.__getstate__() | {"_twin8_formulas": ()}  # type: ignore[no-untyped-call]
        new = new_fused_mlp if isinstance(self, FusedMLP) else new_fused_layer
        return new, (self._own_class,), state


class FusedMLP(Fused, GatedMLP):
    _find = patterns.mlp_in

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and (usable := self._formula(ONE_TENSOR)):
            formula, objects = usable
            block, layers = cast(Any, formula.found), formula.layers(objects)
            has_adapters = bool(block.mlp.gate_and_up.adapters or block.mlp.down.adapters)
            if type(layers[2]) is FrozenLinear:
                may_fuse = layers[2]._can_gate() and not (has_adapters or block.mlp.down.sharding)
            else:  # torch.compile fuses the ops of adapters by itself
                is_left = is_compiling() and (has_adapters or block.mlp.down.sharding)
                may_fuse = can_join(layers) and not is_left
            if may_fuse and (y := self._fused(args[0], block, objects)) is not None:
                return y
        return self._own_class.forward(self, *args, **kwargs)

    def _start(self) -> None:
        super()._start()
        self._formula(ONE_TENSOR)  # now, since it cannot be traced under torch.compile
        postpone_gathers(self)

    def _sharded_block(self) -> blocks.LoneMlp | None:
        usable = self._formula(ONE_TENSOR)
        return cast(Any, usable[0].found) if usable else None

    def extra_repr(self) -> str:
        return self._own_class.extra_repr(self)


class FusedLayer(Fused):
    """torch.compile gets the model's own forward, and fuses the norms and RoPE by itself."""

    _find = patterns.decoder_layer_in

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and (usable := self._formula(signature_of(args, kwargs))):
            (formula, objects), arguments = usable, [*args, *kwargs.values()]
            found, layers = cast(Any, formula.found), formula.layers(objects)
            may_fuse = can_join(layers) or infers(layers, arguments[found.x])
            if may_fuse and (result := run_layer(found, objects, arguments)) is not None:
                return result
        return self._own_class.forward(self, *args, **kwargs)


def examine(module: Module, base: type[Fused]) -> tuple[Formula, Objects]:
    """Traces a module as it is usually called, and leaves it as it is."""
    kind = getattr(module, "_own_class", type(module))
    signature = ONE_TENSOR if base is FusedMLP else usual_signature(kind)
    return formula_of(module, kind, base._find, signature)


@functools.cache
def fused_class(base: type[Fused], own: type) -> type[Fused]:
    """It keeps the name, by which sharding and offloading policies pick modules."""
    return type(own.__name__, (base, own), {"_own_class": own, "__module__": base.__module__})


# Saved models name these two functions, so they must stay here.
def new_fused_mlp(own: type) -> Module:
    return object.__new__(fused_class(FusedMLP, own))


def new_fused_layer(own: type) -> Module:
    return object.__new__(fused_class(FusedLayer, own))


def fuse(module: Module, base: type[Fused]) -> None:
    if not isinstance(module, Fused):
        module.__class__ = fused_class(cast(type, base), cast(type, type(module)))
    cast(Fused, module)._start()
