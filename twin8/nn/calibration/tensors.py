"""Finds and moves the tensors in a module's arguments or results."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from twin8.common.torch_compat import tree_map_only

Tensor = torch.Tensor


def tensors_in(value: object, depth: int = 6) -> Iterator[Tensor]:
    """It also looks into the attributes of objects such as a KV cache, but not into modules."""
    if isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, torch.nn.Module | type):
        if not isinstance(value, Mapping | tuple | list):
            value = getattr(value, "__dict__", ())
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(each, depth - 1)


def moved(value: Any, device: torch.device) -> Any:
    """A container with nothing to move stays itself, since a layer may write to it."""
    if all(each.device == device for each in tensors_in(value)):
        return value
    if type(value) is dict:
        return {key: moved(each, device) for key, each in value.items()}
    if type(value) in (tuple, list):
        return type(value)(moved(each, device) for each in value)
    return tree_map_only(Tensor, lambda each: each.to(device), value)
