"""Times a stand-in for one use of a layer. Each cost is a run of its own, built to contain it."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from twin8.common.clock import wall_times
from twin8.nn.autotune.uses import Use
from twin8.nn.casts import Casts, Quantized, State
from twin8.nn.frozen.making import SCHEMES, freeze_layer
from twin8.nn.gated import PROJECTIONS, GatedMLP
from twin8.nn.linear import Linear
from twin8.nn.replacement import Unit
from twin8.nn.scaling import update_scales
from twin8.nn.selection import shape_of
from twin8.runtime.cache import run

Tensor = torch.Tensor
Module = torch.nn.Module

# Small layers come several in a row, as in a model. They then share the fixed cost of a backward
# pass, and do not find their weights in the cache.
_BYTES_IN_A_ROW, _MOST_IN_A_ROW = 2**28, 8


class Costs(NamedTuple):
    """In microseconds. In inference, a step is a forward pass. "fp8" may be a frozen layer."""

    own_step: float
    fp8_step: float
    own_forward: float
    fp8_forward: float
    cast_once: float  # a forward pass in FP8 without the weight cast; 0 in training

    @classmethod
    def total(cls, costs: Iterable["Costs"]) -> "Costs":
        return cls(*map(sum, zip(*costs, strict=True)))


class LayerShape(NamedTuple):
    inputs: int
    outputs: int
    has_bias: bool
    dtype: torch.dtype
    learns: bool

    @classmethod
    def of(cls, layer: Any) -> "LayerShape":
        weight, (outputs, inputs) = layer.weight, shape_of(layer)
        return cls(inputs, outputs, layer.bias is not None, weight.dtype, weight.requires_grad)


class Trial(NamedTuple):
    """Layers with equal trials share their times."""

    layers: tuple[LayerShape, ...]  # one, or gate, up and down
    act: str | None
    use: Use
    recipe: str
    training: bool

    @classmethod
    def of(cls, unit: Unit, use: Use, recipe: str, training: bool) -> "Trial":
        return cls(tuple(map(LayerShape.of, unit.layers.values())), unit.act, use, recipe, training)

    def measure(self) -> Costs:
        on_gpu = self.use.device.type == "cuda"
        sizes = (
            each.inputs * each.outputs + self.use.tokens * each.outputs for each in self.layers
        )
        fitting = _BYTES_IN_A_ROW // max(sum(sizes) * self.use.dtype.itemsize, 1)
        row = [_StandIn(self) for _ in range(min(max(fitting, 1), _MOST_IN_A_ROW) if on_gpu else 1)]

        forwards = list(row[0].modules)
        runs: dict[str, Callable[[], object]]
        runs = {f"{kind}_forward": functools.partial(self._forward, row, kind) for kind in forwards}
        if self.training:
            runs |= {f"{kind}_step": functools.partial(self._step, row, kind) for kind in forwards}
        for each in runs.values():
            each()
        update_scales([each.modules["fp8"] for each in row])
        times = wall_times(runs, [self.use.device] * on_gpu, rounds=7 if on_gpu else 3)
        own, fp8 = times["own_forward"], times["fp8_forward"]
        steps = times.get("own_step", own), times.get("fp8_step", fp8)
        return Costs(*(t / len(row) for t in (*steps, own, fp8, times.get("cast_once_forward", 0))))

    def _forward(self, row: list["_StandIn"], kind: str) -> list[Tensor]:
        device, dtype = self.use.device.type, self.use.autocast
        # Without its cache, since each step of a real model casts its weights anew.
        autocast = torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False)
        with torch.set_grad_enabled(self.training), autocast:
            return [each.modules[kind](each.before(each.x)) for each in row]

    def _step(self, row: list["_StandIn"], kind: str) -> None:
        outputs = self._forward(row, kind)
        if leaves := [leaf for each in row for leaf in each.leaves]:
            with torch.autocast(self.use.device.type, enabled=False):
                torch.autograd.grad(outputs, leaves, [each.grad for each in row])


class _StandIn:
    """Random tensors, and the layer in each of its forms over the same parameters."""

    def __init__(self, trial: Trial) -> None:
        use, first, last = trial.use, trial.layers[0], trial.layers[-1]
        self.x = torch.randn(use.tokens, first.inputs, device=use.device, dtype=use.dtype)
        self.x.requires_grad_(use.input_gradient)
        self.grad = self.x.new_empty(use.tokens, last.outputs, dtype=use.autocast).normal_()
        self.before = _preceding_op(use, first.inputs)

        recipe = "rowwise" if trial.recipe in SCHEMES else trial.recipe
        fp8 = [_fp8_layer(shape, use.device, recipe) for shape in trial.layers]
        forms: dict[str, list[Any]] = {"own": list(map(_own_layer, fp8)), "fp8": fp8}
        if trial.recipe in SCHEMES:
            for layer in fp8:
                freeze_layer(layer, trial.recipe)
        elif not trial.training:
            forms["cast_once"] = [_CastOnce(layer, use.autocast or use.dtype) for layer in fp8]
        self.modules = {kind: _joined(layers, trial.act) for kind, layers in forms.items()}
        tensors = (self.x, *self.modules["fp8"].parameters())
        self.leaves = [tensor for tensor in tensors if tensor.requires_grad]


def _preceding_op(use: Use, width: int) -> Callable[[Tensor], Tensor]:
    """The op before the layer, which warms the cache and hides some of the launch overhead."""
    norms = {"layernorm": torch.nn.LayerNorm, "rmsnorm": torch.nn.RMSNorm}
    if use.follows in norms:
        return norms[use.follows](width, device=use.device, dtype=use.dtype).requires_grad_(False)  # type: ignore[no-any-return]
    return getattr(torch.nn.functional, use.follows) if use.follows else lambda x: x


def _fp8_layer(shape: LayerShape, device: torch.device, recipe: str) -> Linear:
    layer = Linear(shape.inputs, shape.outputs, shape.has_bias, device, shape.dtype, recipe=recipe)
    return layer.requires_grad_(shape.learns)


def _own_layer(fp8: Linear) -> Module:
    layer = torch.nn.Linear(1, 1, device="meta")
    layer.weight, layer.bias = fp8.weight, fp8.bias
    return layer


class _CastOnce(Module):
    def __init__(self, fp8: Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self._call = fp8._call(fp8.weight, fp8.weight, dtype)
        self._weight, _ = self._call.casts.weight([fp8.weight])
        self._bias = None if fp8.bias is None else fp8.bias.detach().to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        casts, _, state, _ = self._call
        return run(_fprop, (casts,), x, *self._weight, self._bias, *state)


def _fprop(
    casts: Casts, x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None, *state: Any
) -> Tensor:
    q = casts.input(x, State(*state), False).q
    return casts.fprop(q, Quantized(codes, scale), bias)


def _joined(layers: list[Module], act: str | None) -> Module:
    """An MLP fuses exactly when its layers are twin8's."""
    if act is None:
        return layers[0]
    mlp = GatedMLP(1, 1, act=act, device="meta")
    for name, layer in zip(PROJECTIONS, layers, strict=True):
        setattr(mlp, name, layer)
    return mlp
