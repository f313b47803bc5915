"""Where `twin8.hf` plugs into the layers, which import nothing of it or of transformers."""

from collections.abc import Callable

import torch

# Other libraries' linear layers whose weight is [in, out], by module and class name, so that the
# library need not be imported. The value gives the class that `convert` turns such a layer into.
transposed_linears: dict[tuple[str, str], Callable[[], type[torch.nn.Module]]] = {}

# Called whenever a frozen layer takes a weight: when it is made, unpickled, moved or loaded.
frozen_layer_hooks: list[Callable[[], None]] = []


def is_transposed_linear(kind: type) -> bool:
    return (kind.__module__, kind.__name__) in transposed_linears


def fp8_class_of(kind: type) -> type[torch.nn.Module]:
    """For a class that `is_transposed_linear`."""
    return transposed_linears[kind.__module__, kind.__name__]()
