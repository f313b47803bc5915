"""Where a save gets its values from. The model decides only their names and their schemes."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from twin8.common.torch_compat import children_of
from twin8.distributed import fsdp
from twin8.hf.checkpoint.experts.writing import FrozenExperts
from twin8.hf.checkpoint.names import Published
from twin8.nn.frozen.stack import FrozenStack
from twin8.nn.frozen.stored import Quantized

Tensor = torch.Tensor


class Weights:
    """Those that a model holds. Each is asked for once, just before it is written."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """It ends before the new checkpoint replaces the old, which an error then prevents."""
        return contextlib.nullcontext()

    def plain(self, key: str, slot: Tensor) -> Tensor:
        owner, _, name = key.rpartition(".")
        module = self.model.get_submodule(owner)
        if isinstance(stack := children_of(module).get(name), FrozenStack):
            return oriented(module, stack.quantized_weight.dequantize(stack._dtype))
        return fsdp.unwrapped(slot)

    def rearranged(
        self, slots: Mapping[str, Tensor], published: Published
    ) -> Iterator[tuple[str, Tensor]]:
        """The published tensors of one of `published.groups`."""
        group = {key: self.plain(key, slot).cpu() for key, slot in slots.items()}
        yield from published.rearrange(group).items()

    def of_layer(self, name: str) -> Quantized:
        return self.model.get_submodule(name).quantized_weight  # type: ignore[no-any-return]

    def of_experts(self, experts: FrozenExperts) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """The published name and the tensors of each matrix."""
        return experts.tensors()

    def carried(self, name: str, slot: Tensor) -> Tensor:
        return slot


def oriented(experts: Any, stack: Tensor) -> Tensor:
    """From `[experts, out, in]` to the module's own orientation, or back."""
    return stack.mT if experts.is_transposed else stack
