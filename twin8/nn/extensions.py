"""Where `twin8.hf` plugs into the layers, which import nothing of it or of transformers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

# Other libraries' linear layers whose weight is [in, out], by module and class name, so that the
# library need not be imported. The value gives the class that `convert` turns such a layer into.
transposed_linears: dict[tuple[str, str], Callable[[], type[torch.nn.Module]]] = {}

# Called whenever a frozen layer takes a weight: when it is made, unpickled, moved or loaded.
frozen_layer_hooks: list[Callable[[], None]] = []

# Each tells whether a forward hook changes nothing, and reads only the second item of the output.
reads_second_output: list[Callable[[object], bool]] = []

# Each may wrap a function that a fused layer has looked up and is about to call, such as attention.
call_wrappers: list[Callable[[Any], Any]] = []

# For a trace. Each takes a function, its positional arguments, and whether the first is the
# traced module. For a wrapper that it knows, it gives the function and arguments to trace instead.
unwrappers: list[Callable[[object, Sequence[Any], bool], tuple[Any, Any] | None]] = []

# Each tells whether a class's `forward` hands over to one of the experts implementations of
# transformers. The module then computes what its attributes, such as `has_gate`, say.
dispatches_experts: list[Callable[[object], bool]] = []

# Called with the model at the end of `convert`, if `fuse` is on and a layer was converted.
fused_model_hooks: list[Callable[[torch.nn.Module], None]] = []

# By the values of `kv_cache`. Each checks a model, and gives what makes it use such a cache.
kv_caches: dict[str, Callable[[torch.nn.Module], Callable[[], None]]] = {}

# Each checks a model, and gives what makes it share a sequence among a process group's ranks.
context_parallel_hooks: list[Callable[[torch.nn.Module, Any], Callable[[], None]]] = []


def is_transposed_linear(kind: type) -> bool:
    return (kind.__module__, kind.__name__) in transposed_linears


def fp8_class_of(kind: type) -> type[torch.nn.Module]:
    """For a class that `is_transposed_linear`."""
    return transposed_linears[kind.__module__, kind.__name__]()
