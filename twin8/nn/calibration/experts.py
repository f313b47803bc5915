"""Quantizes stacked experts, each by the Hessians of the tokens that were routed to it.

All their Hessians at once could take a hundred gigabytes. So the tokens are kept on the CPU, and a
few experts at a time get Hessians and share a column loop.
"""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F

from twin8.distributed.experts import is_split
from twin8.nn.calibration.batches import Batch
from twin8.nn.calibration.gptq import gptq
from twin8.nn.calibration.hessian import add_tokens, completed, rows_of
from twin8.nn.frozen.making import Grid
from twin8.nn.frozen.stack import stack_of
from twin8.nn.moe.finding import projections_of
from twin8.nn.selection import weights_of
from twin8.ops.int_gemm.weight import IntWeight

Tensor = torch.Tensor

_ELEMENTS_AT_ONCE = 2**28  # of Hessians and weights, unless one expert has more
_TOKENS_AT_ONCE = 8192


class ExpertInputs:
    def __init__(self, experts: Any, name: str) -> None:
        if is_split(experts):
            raise ValueError(f"calibration needs whole experts, but {name} is split among ranks")
        self._experts, self._name = experts, name
        self._inputs: list[tuple[Tensor, Tensor]] = []

    def watch(self, batch: Batch, arguments: Sequence[Any]) -> None:
        tokens = batch.tokens_in(arguments[0], self._name)
        x, choices = (rows_of(each, tokens).to("cpu", copy=True) for each in arguments[:2])
        self._inputs.append((x, choices))

    def quantized(self, grid: Grid) -> tuple[list[IntWeight], list[int]]:
        """Its two stacks, and how many tokens each expert saw. It gives nothing if none saw any."""
        if not self._inputs:
            return [], []
        x, choices = map(torch.cat, zip(*self._inputs, strict=True))
        self._inputs.clear()
        reals = weights_of(self._experts)
        chosen, places = choices.flatten().long().sort(stable=True)
        counts = chosen.bincount(minlength=len(reals[0])).tolist()
        routed = (places // choices.shape[1]).split(counts)[: len(reals[0])]
        stacks = (self._matrices(real, real is reals[1], x, routed, grid) for real in reals)
        weights = [cast(IntWeight, stack_of(each, len(routed))) for each in stacks]
        return weights, counts[: len(routed)]

    def _matrices(
        self, real: Tensor, is_down: bool, x: Tensor, routed: Sequence[Tensor], grid: Grid
    ) -> Iterator[IntWeight]:
        count, rows, width = real.shape
        at_once = max(_ELEMENTS_AT_ONCE // (width * (rows + width)), 1)
        for first in range(0, count, at_once):
            own = routed[first : first + at_once]
            hessians = real.new_zeros((len(own), width, width), dtype=torch.float32)
            for expert, (hessian, tokens) in enumerate(zip(hessians, own, strict=True), first):
                for some in tokens.split(_TOKENS_AT_ONCE) if len(tokens) else ():
                    inputs = x[some].to(real.device, real.dtype)
                    add_tokens(hessian, self._activated(expert, inputs) if is_down else inputs)
            seen = hessians.new_tensor([*map(len, own)])
            rounded = gptq(real[first:][: len(own)], completed(hessians, self._name), seen, grid)
            yield from (rounded.weight(grid, each) for each in range(len(own)))

    def _activated(self, expert: int, x: Tensor) -> Tensor:
        """What its down projection reads."""
        module = self._experts
        y = F.linear(x, weights_of(module)[0][expert])
        if module.has_bias:
            y += getattr(module, f"{projections_of(module)[0]}_bias")[expert]
        return cast(Tensor, module._apply_gate(y) if module.has_gate else module.act_fn(y))
