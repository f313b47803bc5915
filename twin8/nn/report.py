"""What became of each of a model's linear layers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from twin8.nn.casts import RECIPES


class Times(NamedTuple):
    """Microseconds for a layer, or for the fused MLP that it is part of."""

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
        converted: the names of the layers that were converted or frozen.
        skipped: the reason for each of the others.
        fused: the names of the MLPs that were given the fused path.
        times: what `autotune` measured, by layer.
    """

    def __init__(
        self,
        recipe: str,
        fates: Mapping[str, str | None],
        fused: Sequence[str],
        notes: Mapping[str, str],
        times: Mapping[str, Times],
    ) -> None:
        self.converted = [name for name, reason in fates.items() if reason is None]
        self.skipped = {name: reason for name, reason in fates.items() if reason is not None}
        self.fused, self.times = list(fused), dict(times)
        self._recipe, self._names, self._notes = recipe, list(fates), dict(notes)

    def __repr__(self) -> str:
        counts = f"{len(self.converted)} of {len(self._names)} linear layers"
        fused = f"; fused MLPs: {len(self.fused)}" * bool(self.fused)
        width = max(len(shown(name)) for name in self._names)
        lines = (f"  {shown(name):{width}}  {self._fate(name)}" for name in self._names)
        result = f"{self._recipe} FP8" if self._recipe in RECIPES else self._recipe
        verb = "converted" if self._recipe in RECIPES else "froze"
        return "\n".join([f"twin8 {verb} {counts} to {result}{fused}", *lines])

    def _fate(self, name: str) -> str:
        done = "converted" if self._recipe in RECIPES else "frozen"
        fate = f"skipped: {self.skipped[name]}" if name in self.skipped else done
        if name in self._notes and name not in self.skipped:
            fate += f", {self._notes[name]}"
        times = self.times.get(name)
        return f"{fate} ({times._told(precision_of(self._recipe))})" if times else fate


def precision_of(recipe: str) -> str:
    """Of a recipe of `convert`, or a scheme of `freeze`."""
    return recipe if recipe.startswith("int") else "FP8"


def shown(name: str) -> str:
    return name or "(the model)"
