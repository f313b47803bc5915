"""What became of each of a model's linear layers and modules of stacked experts."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from twin8.nn.casts import RECIPES
from twin8.nn.frozen.weight import FrozenWeight
from twin8.nn.moe.finding import stacked_experts
from twin8.nn.selection import weight_names


class Times(NamedTuple):
    """Microseconds for a layer, or for the fused MLP or decoder layer that it is part of."""

    own: float  # in the model's dtype
    fp8: float  # or in the integers that it was frozen to
    cast_once: float | None = None  # in inference: FP8, if its weight did not need casting

    def __str__(self) -> str:
        return self._told("FP8")

    def _told(self, precision: str) -> str:
        once = (
            "" if self.cast_once is None else f", {self.cast_once:.0f} us without the weight cast"
        )
        return f"{self.own:.0f} us before, {self.fp8:.0f} us in {precision}{once}"


class Report:
    """Print it for a line on each layer.

    Attributes:
        converted: the names of the layers and the modules of experts that were converted or frozen.
        skipped: the reason for each of the others.
        fused: the names of the MLPs and decoder layers that were fused.
        times: what `autotune` measured, by layer.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        recipe: str,
        fates: Mapping[str, str | None],
        fused: Sequence[str],
        notes: Mapping[str, str],
        times: Mapping[str, Times],
        decoder_layers: Mapping[str, str | None] = {},
    ) -> None:
        modules, experts = dict(model.named_modules()), stacked_experts(model)
        self._layers = len(fates.keys() - experts)
        self._experts = sum(fates[name] is None for name in experts)  # that were replaced
        fates = {name: fates[name] for name in modules if name in fates}
        self.converted = [name for name, reason in fates.items() if reason is None]
        self.skipped = {name: reason for name, reason in fates.items() if reason is not None}
        self._decoder_layers, self.times = dict(decoder_layers), dict(times)
        fused = [*fused, *(name for name, reason in decoder_layers.items() if reason is None)]
        self.fused = [name for name in modules if name in fused]
        self._names = [name for name in modules if name in fates or name in decoder_layers]
        self._recipe, self._notes = recipe, dict(notes)

        frozen = (each for each in modules.values() if isinstance(each, FrozenWeight))
        total = _count(model.parameters()) + _count(frozen)
        replaced = (modules[name] for name in self.converted)
        done = _count(getattr(each, name) for each in replaced for name in weight_names(each))
        plain = (modules[name] for name in experts if not hasattr(modules[name], "_recipe"))
        left = _count(p for each in plain for p in each.parameters(recurse=False))
        self._share, self._experts_share = done / max(total, 1), left / max(total, 1)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older pickles list only linear layers, and have no shares of the parameters."""
        defaults = {"_layers": len(state["_names"]), "_share": None, "_experts_share": 0.0}
        vars(self).update(defaults | {"_decoder_layers": {}, "_experts": 0} | state)

    def __repr__(self) -> str:
        width = max(len(shown(name)) for name in self._names)
        lines = (f"  {shown(name):{width}}  {self._fate(name)}" for name in self._names)
        return "\n".join([self._summary(), *lines])

    def _summary(self) -> str:
        result = f"{self._recipe} FP8" if self._recipe in RECIPES else self._recipe
        verb = "converted" if self._recipe in RECIPES else "froze"
        counts = f"{len(self.converted) - self._experts} of {self._layers} linear layers"
        counts += f" and the experts of {self._experts} MoE blocks" * bool(self._experts)
        share = "" if self._share is None else f", {self._share:.1%} of the parameters"
        parts = [f"twin8 {verb} {counts} to {result}{share}"]
        if self._experts_share:
            parts.append(f"left {self._experts_share:.1%} in stacked experts")
        whole = sum(reason is None for reason in self._decoder_layers.values())
        if len(self.fused) > whole:
            parts.append(f"fused MLPs: {len(self.fused) - whole}")
        if self._decoder_layers:
            parts.append(f"fused decoder layers: {whole} of {len(self._decoder_layers)}")
        return "; ".join(parts)

    def _fate(self, name: str) -> str:
        if name in self._decoder_layers:
            reason = self._decoder_layers[name]
            return "fused as one layer" if reason is None else f"not fused as one layer: {reason}"
        done = "converted" if self._recipe in RECIPES else "frozen"
        fate = f"skipped: {self.skipped[name]}" if name in self.skipped else done
        if name in self._notes and name not in self.skipped:
            fate += f", {self._notes[name]}"
        times = self.times.get(name)
        return f"{fate} ({times._told(precision_of(self._recipe))})" if times else fate


def _count(tensors: Iterable[Any]) -> int:
    """A frozen weight may stand for a tensor."""
    weights: list[Any] = [
        each.quantized_weight if isinstance(each, FrozenWeight) else each for each in tensors
    ]
    return sum(each.shape.numel() for each in weights if not torch.nn.parameter.is_lazy(each))


def precision_of(recipe: str) -> str:
    """Of a recipe of `convert`, or a scheme of `freeze`."""
    return recipe if recipe.startswith("int") else "FP8"


def shown(name: str) -> str:
    return name or "(the model)"
