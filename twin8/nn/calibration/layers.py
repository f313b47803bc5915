"""Collects the Hessians of a block's linear layers, and quantizes the layers by them."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from twin8.common.torch_compat import version_of
from twin8.nn.calibration.batches import Batch
from twin8.nn.calibration.gptq import gptq
from twin8.nn.calibration.hessian import add_tokens, completed, rows_of
from twin8.nn.frozen.making import Grid
from twin8.nn.selection import weights_of
from twin8.ops.int_gemm.weight import IntWeight

Tensor = torch.Tensor
Module = torch.nn.Module
Readers = tuple[Module, ...]  # the layers that were given one tensor, one after another


class _Input(NamedTuple):
    tensor: Tensor
    version: int | None
    rows: Tensor  # a copy, without the padding
    readers: list[Module]


class LinearInputs:
    """Layers that share an input, as q, k and v do, share a Hessian and a column loop."""

    def __init__(self, names: Mapping[Module, str]) -> None:
        self._names = names
        self._hessians: dict[Readers, Tensor] = {}
        self._tokens = Counter[Readers]()
        self._last: _Input | None = None

    def watch(self, layer: Module, batch: Batch, arguments: Sequence[Any]) -> None:
        x, last = arguments[0], self._last
        if last and last.tensor is x and last.version == version_of(x):
            return last.readers.append(layer)
        self._add_last()
        rows = rows_of(x, batch.tokens_in(x, self._names[layer]))
        # Accelerate moves an input only once the layer is called.
        rows = rows.to(weights_of(layer)[0].device, torch.float32, copy=True)
        self._last = _Input(x, version_of(x), rows, [layer])

    def quantized(self, grid_of: Mapping[Module, Grid]) -> Iterator[tuple[Module, IntWeight, int]]:
        """Each layer that saw a token, its weight, and how many tokens that was."""
        self._add_last()
        alike = defaultdict(list)
        for layer in self._names:
            if sources := tuple(each for each in self._hessians if layer in each):
                alike[sources].append(layer)
        for sources, layers in alike.items():
            reals, grid = [weights_of(each)[0] for each in layers], grid_of[layers[0]]
            device, tokens = reals[0].device, sum(self._tokens[each] for each in sources)
            lower = torch.stack([self._hessians[each].to(device) for each in sources]).sum(0)
            hessian = completed(lower, self._names[layers[0]])
            real = torch.cat([each.to(device) for each in reals])
            rounded = gptq(real[None], hessian[None], hessian.new_full((1,), tokens), grid)
            ends = itertools.accumulate(map(len, reals), initial=0)
            for layer, (start, end) in zip(layers, itertools.pairwise(ends), strict=True):
                yield layer, rounded.weight(grid, 0, slice(start, end)), tokens

    def _add_last(self) -> None:
        last, self._last = self._last, None
        if last and len(last.rows):
            readers, width = tuple(last.readers), last.rows.shape[1]
            if readers not in self._hessians:
                self._hessians[readers] = last.rows.new_zeros(width, width)
            add_tokens(self._hessians[readers], last.rows)
            self._tokens[readers] += len(last.rows)
