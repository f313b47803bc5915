"""One call of an MLP or a decoder layer, kept so that a trial can repeat it on a copy."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from twin8.common.torch_compat import (
    buffers_of,
    children_of,
    parameters_of,
    replace_tables,
    tree_map_only,
)
from twin8.nn.replacement import Unit

Tensor = torch.Tensor
Module = torch.nn.Module
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# Hooks, and patches such as Accelerate's, would lead a copy back to the model.
_NOT_COPIED = {*vars(Module()), "forward", "_old_forward"} - {"training"}
_POSITIONS = ("idx", "index", "_id")  # the names of a layer's place in its model end so


@dataclasses.dataclass(frozen=True)
class Call:
    """Only `form` is compared and cached: all about the rest that can change a time."""

    form: str
    unit: Unit = dataclasses.field(repr=False, compare=False)
    arguments: Arguments = dataclasses.field(repr=False, compare=False)
    x: Tensor = dataclasses.field(repr=False, compare=False)  # which is among the arguments

    @classmethod
    def of(cls, unit: Unit, arguments: Arguments, x: Tensor) -> "Call":
        modules = [
            (name, type(each), parameters_of(each), buffers_of(each), _settings(each))
            for name, each in unit.module.named_modules()
        ]
        return cls(repr(_form([modules, arguments])), unit, arguments, x)


class SteadyCache:
    """Stands for a KV cache. Only its first update reaches that, so every later call is alike."""

    def __init__(self, cache: Any) -> None:
        self._cache, self.past = cache, list[Tensor]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.past:
            keys, values = self.past
            return torch.cat([keys, key_states], -2), torch.cat([values, value_states], -2)
        whole = self._cache.update(key_states, value_states, *args, **kwargs)
        length = whole[0].shape[-2] - key_states.shape[-2]
        self.past = [each.detach()[..., :length, :] for each in whole]
        return whole


def copy_of(module: Module, copied: Callable[[Tensor], Tensor]) -> Module:
    """With other tensors and no hooks. `deepcopy` could follow a reference to the whole model."""
    twin = object.__new__(type(module))
    Module.__init__(twin)
    own = _attributes(module), dict(parameters_of(module)), dict(buffers_of(module))
    attributes, parameters, buffers = tree_map_only(Tensor, copied, own)
    vars(twin).update(attributes)
    children = {
        name: None if child is None else copy_of(child, copied)
        for name, child in children_of(module).items()
    }
    replace_tables(twin, children=children, parameters=parameters, buffers=buffers)
    return twin


def _attributes(module: Module) -> dict[str, Any]:
    state = Module.__getstate__(module)
    return {name: each for name, each in state.items() if name not in _NOT_COPIED}


def _settings(module: Module) -> dict[str, Any]:
    return {k: v for k, v in _attributes(module).items() if not k.endswith(_POSITIONS)}


def _form(value: Any, looks_inside: bool = True) -> object:
    """The same in every process. It looks into an object such as a config, but no further."""
    match value:
        case None | int() | float() | torch.dtype():
            return value
        case str():  # PEFT's layers keep their own names, such as "layers.3.mlp.up_proj"
            return re.sub(r"\.\d+\.", ".", value)
        case Tensor():
            return tuple(value.shape), value.dtype, value.requires_grad
        case SteadyCache():
            return "cache", _form(value.past)
        case tuple() | list():
            return [_form(each, looks_inside) for each in value]
        case dict():
            return [_form(item, looks_inside) for item in value.items()]
        case functools.partial():
            return _form((value.func, value.keywords), looks_inside)
    if hasattr(value, "__qualname__"):  # a class or a function
        return getattr(value, "__module__", None), value.__qualname__
    return _form((type(value), getattr(value, "__dict__", None) if looks_inside else None), False)
