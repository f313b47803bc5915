"""The stages of a fused module, each with its operands, its forward pass and its backward pass.

A stage is plain data, which names modules by their slots in the trace. A `backward` does nothing,
and gives None, once no operand up to its own needs a gradient.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from twin8.distributed.collectives import Ranks, SummedGradient
from twin8.distributed.dtensor import dtensors, to_local
from twin8.distributed.styles import sums_its_gradient
from twin8.nn.casts import DBIAS, PLAIN, Prologue, Quantized, unscaled
from twin8.nn.functions import as_result
from twin8.nn.fusion.context import Backward, Forward, Gathered
from twin8.nn.fusion.guards import attribute_of
from twin8.nn.operands import check_vector, check_weight
from twin8.nn.parallel import ParallelCasts, Sharding
from twin8.ops import checks
from twin8.ops.adapter import adapter_gradients, add_adapter
from twin8.ops.norm import norm_gradients
from twin8.ops.residual import add_residual

Tensor = torch.Tensor


class Norm(NamedTuple):
    """An RMSNorm."""

    module: int
    name: str  # of its weight
    eps: float
    zero_centred: bool
    # Under tensor parallelism it may see only this rank's tokens or heads. Its weight is then a
    # DTensor whose gradient is partial, or a plain tensor whose gradient these ranks must sum.
    is_partial: bool = False
    summed_over: Ranks | None = None

    def weight(self, modules: Any) -> Any:
        return attribute_of(modules[self.module], self.name)

    def gather(self, into: Gathered) -> None:
        weight = self.weight(into.modules)
        if self.is_partial:
            weight = weight.to_local(grad_placements=[dtensors().Partial()])
        elif self.summed_over and not sums_its_gradient(weight):
            weight = SummedGradient.apply(weight, self.summed_over)  # type: ignore[no-untyped-call]
        into.tensors.append(weight)

    def prologue(self, f: Forward, x: Tensor, branch: Tensor | None = None) -> Prologue:
        """The caller saves the norm's input and weight, and restores them for `backward`."""
        (weight,) = f.take(1)
        check_vector("a norm's weight", weight, x.shape[-1], x)
        return Prologue("rms", None, None, None, weight, None, self.eps, self.zero_centred, branch)

    def backward(self, b: Backward, grad: Any, saved: list[Any], through: Any = None) -> Any:
        """`through` is the gradient that reaches its input by a residual connection."""
        if not b.wants_earlier():
            return None
        at = b.take(1)
        settings = "rms", self.eps, self.zero_centred, b.wants(at)
        grad_x, grad_weight, _ = norm_gradients(grad, *saved, through, *settings)
        b.give(at, grad_weight)
        return grad_x


class Adapter(NamedTuple):
    """LoRA on one of a projection's layers."""

    part: int
    down: int
    up: int
    scale: float  # with dropout's
    dropout: float


class Projection(NamedTuple):
    """One GEMM for the linear layers that read one input. Its output joins theirs."""

    layers: tuple[int, ...]
    adapters: tuple[Adapter, ...] = ()
    sharding: Sharding | None = None

    def gather(self, into: Gathered) -> None:
        """Its operands are the weights, one bias, and each adapter's down, up and dropout mask."""
        layers, x = [into.modules[slot] for slot in self.layers], into.x
        weights = [layer.weight for layer in layers]
        if self.sharding:
            weights = [*map(self.sharding.local_weight, weights)]
        calls = [layers[i]._call(x, weight, into.dtype) for i, weight in enumerate(weights)]
        into.calls.append(calls)
        into.widths.append(tuple([weight.shape[0] for weight in weights]))
        into.tensors += [*weights, joined_bias(layers, into.widths[-1], into)]
        self._gather_adapters(into)

    def _gather_adapters(self, into: Gathered) -> None:
        x = into.x
        for adapter in self.adapters:
            down, kept = into.modules[adapter.down].weight, None
            if adapter.dropout:
                kept = x.new_empty((*x.shape[:-1], down.shape[1]), dtype=torch.bool)
                kept.bernoulli_(1 - adapter.dropout)
            into.tensors += [down, into.modules[adapter.up].weight, kept]

    def forward(self, f: Forward, x: Tensor, prologue: Prologue = PLAIN) -> tuple[Tensor, Any]:
        """Of the prologue's value. It also gives the prologue's sum."""
        of_x, of_weights = f.wants_earlier(), f.wants_next(len(self.layers))
        weights, (bias,) = f.take(len(self.layers)), f.take(1)
        x, prologue, total = self._for_adapters(f, x, prologue)
        casts = ParallelCasts.of(f.casts, self.sharding)
        cast = casts.input(x, f.take_state(), of_weights, prologue)
        for weight in weights:
            check_weight(cast.q.data, weight)
        widths = [weight.shape[0] for weight in weights]
        check_vector("the bias", bias, sum(widths), x)
        w, w_t = casts.weight(weights, of_x and f.keeps_weights)
        y = casts.fprop(cast.q, w, bias)
        of_adapters = self._add_adapters(f, y, x, widths)
        if w_t.data is not None or not of_x:
            weights = [w_t.data] + [None] * (len(weights) - 1)
        f.save(*cast.flipped, w_t.scale if of_x else None, *weights, *of_adapters)
        return y, cast.sum if total is None else total

    def added_to(self, stream: Tensor, f: Forward, x: Tensor, prologue: Prologue) -> Any:
        """The residual stream plus the output."""
        branch, _ = self.forward(f, x, prologue)
        checks.check_beside("a residual branch", branch, stream.shape, stream)
        return add_residual(stream, branch)

    def _for_adapters(self, f: Forward, x: Tensor, prologue: Prologue) -> tuple[Any, Prologue, Any]:
        """They read the prologue's value before it is rounded to FP8. It also gives the sum."""
        if not self.adapters or prologue.kind == "plain":
            return x, prologue, None
        x, total = unscaled(x, prologue, f.dtype)
        return x, PLAIN, total

    def _add_adapters(self, f: Forward, y: Tensor, x: Tensor, widths: Sequence[int]) -> list[Any]:
        """It gives what their backward pass needs."""
        saved = [x] if self.adapters else []
        for adapter in self.adapters:
            operands = f.take(3)
            _check_adapter(x, widths[adapter.part], *operands[:2])
            own = y.narrow(-1, sum(widths[: adapter.part]), widths[adapter.part])
            saved += [add_adapter(own, x, *operands, adapter.scale), *operands]
        return saved

    def backward(self, b: Backward, grad: Any, prologue: Prologue = PLAIN) -> Any:
        """The prologue's value is the output's gradient. It gives the input's."""
        if not b.wants_earlier():
            return None
        parts, count = len(self.layers), len(self.adapters)
        of_adapters = b.restore(1 + 4 * count if count else 0)
        x_codes, x_scale, w_scale, *weights = b.restore(3 + parts)
        first, (widths, state) = b.take(parts + 1 + 3 * count), b.take_projection()
        of_x, of_weights, of_bias = b.wants_earlier(), b.wants(first, parts), b.wants(first + parts)
        if count and prologue.kind != "plain":
            grad, prologue = unscaled(grad, prologue, b.dtype)[0], PLAIN

        grad_x = None
        if of_x or of_weights or of_bias:
            casts = ParallelCasts.of(b.casts, self.sharding)
            cast = casts.grad(grad, state, of_weights, DBIAS if of_bias else prologue)
            b.give(first + parts, cast.column_sums)
            grad_x = casts.dgrad(cast.q, weights, w_scale) if of_x else None
            if of_weights:
                b.give_wgrad(first, widths, cast.flipped, Quantized(x_codes, x_scale))
        for i, adapter in enumerate(self.adapters):
            inner, *operands = of_adapters[1 + 4 * i : 5 + 4 * i]
            own = grad.narrow(-1, sum(widths[: adapter.part]), widths[adapter.part])
            grads = adapter_gradients(own, grad_x, inner, of_adapters[0], *operands, adapter.scale)
            b.give(first + parts + 1 + 3 * i, *grads)
        return grad_x


def joined_bias(layers: Sequence[Any], widths: Sequence[int], into: Gathered) -> Tensor | None:
    biases = [to_local(attribute_of(layer, "bias")) for layer in layers]
    present = [bias for bias in biases if bias is not None]
    if len(biases) == 1 or not present:
        return as_result(biases[0], into.dtype)
    if into.x.is_cpu:  # its autocast cannot join the 16-bit dtype that is not its own
        biases = [as_result(bias, into.dtype) for bias in biases]
        present = [bias for bias in biases if bias is not None]
    pairs = zip(biases, widths, strict=True)
    joined = torch.cat([present[0].new_zeros(n) if bias is None else bias for bias, n in pairs])
    return as_result(joined, into.dtype)


def _check_adapter(x: Tensor, width: int, down: Tensor, up: Tensor) -> None:
    check_weight(x, down)
    checks.check_beside("an adapter's second weight", up, (width, down.shape[0]), x)


class Mlp(NamedTuple):
    """`down(act(gate) * up)`. Gate and up have no bias."""

    gate_and_up: Projection
    act: str | None
    down: Projection

    def gather(self, into: Gathered) -> None:
        self.gate_and_up.gather(into)
        self.down.gather(into)
        if len(set(widths := into.widths[-2])) > 1:
            raise ValueError(f"gate and up must have the same width, got {list(widths)}")

    def forward(
        self, f: Forward, x: Tensor, prologue: Prologue = PLAIN, adds_sum: bool = False
    ) -> tuple[Tensor, Any]:
        """It also gives the prologue's sum, which `adds_sum` adds to the output."""
        both, total = self.gate_and_up.forward(f, x, prologue)
        f.save(both)
        if adds_sum:
            return self.down.added_to(total, f, both, Prologue("glu", self.act)), total
        return self.down.forward(f, both, Prologue("glu", self.act))[0], total

    def backward(self, b: Backward, grad: Any) -> Any:
        grad = self.down.backward(b, grad)
        return self.gate_and_up.backward(b, grad, Prologue("dglu", self.act, *b.restore(1)))
