"""Gives the few blocks that are running their quantized weights, and a place on the GPU."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from twin8.common.torch_compat import buffers_of, parameters_of, replace_tables
from twin8.nn.selection import is_flipped, weight_names
from twin8.ops.int_gemm.weight import IntWeight

Module = torch.nn.Module


def spare_gpu() -> torch.device | None:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


class Residence:
    """A block gets copies of its tables of tensors, so the model's own tensors never change."""

    def __init__(self, model: Module, done: Mapping[Module, Sequence[IntWeight]]) -> None:
        self._done, self.gpu = done, spare_gpu()
        self._originals: dict[Module, dict[str, Any]] = {}
        self._held: set[Module] = set()
        # Accelerate moves a hooked module's inputs, and perhaps its weights, by itself.
        self._fixed = {
            module
            for module in model.modules()
            if hasattr(module, "_hf_hook")
            or not all(t.is_cpu for t in (*module.parameters(False), *module.buffers(False)))
        }

    def gpu_for(self, block: Module) -> torch.device | None:
        """The GPU that it runs on in place of the CPU, if any."""
        return self.gpu if _has_tensors(block) and self._fixed.isdisjoint(block.modules()) else None

    def hold(self, block: Module, wanted: Collection[Module | None] = ()) -> None:
        """Readies it. Of the blocks that are not `wanted`, it holds one at a time."""
        if block in self._held or not _has_tensors(block):
            return
        if block not in wanted:
            self.release(self._held.difference(wanted))
        self._held.add(block)
        gpu = self.gpu_for(block)
        for module in block.modules():
            if module not in self._originals:
                self._take(module, gpu)
        if gpu:
            block.to(gpu)  # frozen layers lay themselves out anew

    def release(self, blocks: Iterable[Module] | None = None) -> None:
        """By default, all. Blocks may have modules in common."""
        self._held = set() if blocks is None else self._held.difference(blocks)
        for module in self._originals.keys() - {m for each in self._held for m in each.modules()}:
            vars(module).clear()
            vars(module).update(self._originals.pop(module))

    def _take(self, module: Module, gpu: torch.device | None) -> None:
        self._originals[module] = dict(vars(module))
        parameters = dict(parameters_of(module))
        if module in self._done:
            for name, weight in zip(weight_names(module), self._done[module], strict=True):
                real = weight.to(gpu or parameters[name].device).dequantize(parameters[name].dtype)
                real = real.mT.contiguous() if is_flipped(module) else real
                parameters[name] = torch.nn.Parameter(real, False)
        for name, each in parameters.items() if gpu else ():
            if each is not None:
                parameters[name] = torch.nn.Parameter(each.detach().to(gpu), False)
        replace_tables(module, parameters=parameters, buffers=dict(buffers_of(module)))


def _has_tensors(block: Module) -> bool:
    return next(block.parameters(), next(block.buffers(), None)) is not None
