"""Times a stand-in for one use of a layer. Each cost is a run of its own, built to contain it."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from twin8.common.clock import wall_times
from twin8.common.torch_compat import tree_map_only
from twin8.nn.autotune.calls import Arguments, copy_of
from twin8.nn.autotune.uses import Use
from twin8.nn.casts import Casts, Quantized, State
from twin8.nn.frozen.making import SCHEMES, freeze_layer
from twin8.nn.gated import PROJECTIONS
from twin8.nn.layer import Recipe
from twin8.nn.replacement import Unit, fuse_layers, replace, units_of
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

    layers: tuple[LayerShape, ...]  # one, an MLP's three, or a decoder layer's seven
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
        # A decoder layer is a row in itself, and its attention may take far more than these sizes.
        most = _MOST_IN_A_ROW if on_gpu and len(self.layers) <= len(PROJECTIONS) else 1
        row = [_StandIn(self) for _ in range(min(max(fitting, 1), most))]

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
            return [each.forward(kind) for each in row]

    def _step(self, row: list["_StandIn"], kind: str) -> None:
        outputs = self._forward(row, kind)
        if outputs[0].requires_grad:
            grads = [each.grad_of(y) for each, y in zip(row, outputs, strict=True)]
            # Reentrant checkpointing does not allow `autograd.grad`.
            with torch.autocast(self.use.device.type, enabled=False):
                torch.autograd.backward(outputs, grads)
            for each in row:
                for leaf in each.leaves.values():
                    leaf.grad = None


class _StandIn:
    """The unit in each of its forms. They share one copy of its tensors and arguments."""

    def __init__(self, trial: Trial) -> None:
        use, first = trial.use, trial.layers[0]
        self.leaves: dict[int, Tensor] = {}  # by the identity of the original
        self._device, self._before = use.device, _preceding_op(use, first.inputs)
        self._grad: Tensor | None = None
        if use.call:
            original, x = use.call.unit.module, use.call.x
            layers, arguments = [*use.call.unit.layers.values()], use.call.arguments
        else:
            original = _plain_layer(first, use.device)
            x = torch.randn(use.tokens, first.inputs, device=use.device, dtype=use.dtype)
            layers, arguments = [original], ((x,), {})
        self._arguments: Arguments = tree_map_only(Tensor, self._copied, arguments)
        self._x = self._copied(x).requires_grad_(use.input_gradient)

        names = [name for name, each in original.named_modules() if each in layers]
        own, fp8 = copy_of(original, self._copied), copy_of(original, self._copied)
        recipe = Recipe("rowwise" if trial.recipe in SCHEMES else trial.recipe)
        replace(units_of(fp8, names, fuse=True)[0], recipe)
        fuse_layers(fp8)
        self.modules = {"own": own, "fp8": fp8}
        if trial.recipe in SCHEMES:
            freeze_layer(fp8, trial.recipe)
        elif not trial.training:
            once = self.modules["cast_once"] = copy_of(original, self._copied)
            for name in names:
                forward = _cast_once(fp8.get_submodule(name), use.autocast or use.dtype)
                vars(once.get_submodule(name))["forward"] = forward

    def forward(self, kind: str) -> Any:
        (args, kwargs), old, new = self._arguments, self._x, self._before(self._x)
        by_name = {name: new if each is old else each for name, each in kwargs.items()}
        return self.modules[kind](*[new if each is old else each for each in args], **by_name)

    def grad_of(self, output: Tensor) -> Tensor:
        if self._grad is None:
            self._grad = torch.randn_like(output)
        return self._grad

    def _copied(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.leaves:
            copy = tensor.detach().to(self._device, copy=True).requires_grad_(tensor.requires_grad)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            self.leaves[id(tensor)] = (
                torch.nn.Parameter(copy, tensor.requires_grad) if is_parameter else copy
            )
        return self.leaves[id(tensor)]


def _preceding_op(use: Use, width: int) -> Callable[[Tensor], Tensor]:
    """The op before the layer, which warms the cache and hides some of the launch overhead."""
    norms = {"layernorm": torch.nn.LayerNorm, "rmsnorm": torch.nn.RMSNorm}
    if use.follows in norms:
        return norms[use.follows](width, device=use.device, dtype=use.dtype).requires_grad_(False)  # type: ignore[no-any-return]
    return getattr(torch.nn.functional, use.follows) if use.follows else lambda x: x


def _plain_layer(shape: LayerShape, device: torch.device) -> Module:
    layer = torch.nn.Linear(shape.inputs, shape.outputs, shape.has_bias, device, shape.dtype)
    return layer.requires_grad_(shape.learns)


def _cast_once(fp8: Any, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    casts, _, state, _ = fp8._call(fp8.weight, fp8.weight, dtype)
    weight, _ = casts.weight([fp8.weight])
    bias = None if fp8.bias is None else fp8.bias.detach().to(dtype)
    return lambda x: run(_fprop, (casts,), x, *weight, bias, *state)


def _fprop(
    casts: Casts, x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None, *state: Any
) -> Tensor:
    q = casts.input(x, State(*state), False).q
    return casts.fprop(q, Quantized(codes, scale), bias)
