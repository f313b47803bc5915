"""Finds the layers that FP8 makes faster, by timing them as the model uses them."""

from collections.abc import Callable, Sequence

import torch

from twin8.common.clock import medians_in_turns, wall_time
from twin8.distributed.ranks import from_every_rank
from twin8.distributed.styles import style_of
from twin8.nn.autotune import store
from twin8.nn.autotune.dry_run import DryRun
from twin8.nn.autotune.trial import Costs, Trial
from twin8.nn.autotune.uses import uses_of
from twin8.nn.frozen.making import SCHEMES
from twin8.nn.replacement import Unit
from twin8.nn.report import Times, precision_of
from twin8.nn.scaling import update_scales

_LEAST_GAIN = 1.03  # less is within the noise
_FORWARDS_A_STEP = 3  # a backward pass counts as two
_MODEL_ROUNDS = 5

Replace = Callable[[Sequence[Unit]], object]


def compare(
    model: torch.nn.Module,
    example: object,
    units: Sequence[Unit],
    recipe: str,
    replace: Replace,
    sets: Sequence[Sequence[str]] = (),
) -> tuple[dict[str, str], dict[str, Times]]:
    """The reason to leave each layer that loses, and the times of all that ran.

    The recipe may be a scheme of `freeze`. The units of each of the `sets` win or lose as one, by
    the sum of their times.
    """
    if any(style_of(layer) for unit in units for layer in unit.layers.values()):
        raise NotImplementedError("autotune does not support tensor parallelism; leave it out")
    run = DryRun(model, example)
    # A hook on one rank alone keeps a decoder layer in parts there, so all must judge it in parts.
    named = {name for names in from_every_rank([unit.name for unit in units]) for name in names}
    units = [
        each
        for unit in units
        for each in (unit.parts if any(part.name in named for part in unit.parts) else [unit])
    ]
    own = _costs_here(run, units, recipe)
    costs = _slowest(from_every_rank(own))
    wins = {name: _wins(each) for name, each in costs.items()}
    for members in sets:
        if timed := [costs[name] for name in members if name in costs]:
            wins |= dict.fromkeys(members, _wins(Costs.total(timed)))

    timed_here = [unit for unit in units if unit.name in own and wins[unit.name]]
    pays = not timed_here or _pays(run, timed_here, [own[u.name] for u in timed_here], replace)
    pays = all(from_every_rank(pays))

    losers, times = dict[str, str](), dict[str, Times]()
    for unit in units:
        if cost := costs.get(unit.name):
            once = None if model.training or recipe in SCHEMES else cost.cast_once
            times |= dict.fromkeys(unit.layers, Times(cost.own_step, cost.fp8_step, once))
        if unit.name not in wins:
            losers |= dict.fromkeys(unit.layers, "the example inputs never call it")
        elif not wins[unit.name]:
            joined = ", with the layers that serving engines join to it" * bool(
                cost and _wins(cost)
            )
            losers |= dict.fromkeys(unit.layers, f"not faster in {precision_of(recipe)}{joined}")
        elif not pays:
            losers |= dict.fromkeys(unit.layers, "faster alone, but the whole model is not")
    return losers, times


def _costs_here(run: DryRun, units: Sequence[Unit], recipe: str) -> dict[str, Costs]:
    uses, costs, training = uses_of(run, units), {}, run.model.training
    with run.sandbox():
        for unit in units:
            if trials := [Trial.of(unit, use, recipe, training) for use in uses[unit.name]]:
                costs[unit.name] = Costs.total(map(store.costs_of, trials))
    return costs


def _wins(costs: Costs) -> bool:
    return costs.own_step >= _LEAST_GAIN * costs.fp8_step


def _slowest(by_rank: list[dict[str, Costs]]) -> dict[str, Costs]:
    """Ranks wait for one another, so each cost is the largest of any."""
    names = dict.fromkeys(name for costs in by_rank for name in costs)
    alike = {name: [costs[name] for costs in by_rank if name in costs] for name in names}
    return {name: Costs(*map(max, zip(*each, strict=True))) for name, each in alike.items()}


def _pays(run: DryRun, winners: Sequence[Unit], costs: Sequence[Costs], replace: Replace) -> bool:
    """In a host-bound model, FP8's extra launches cost time and its faster kernels save none.

    That shows as a whole forward pass that gains less than its layers did. The model's own backward
    pass could run an optimizer's hooks, so it is taken to fall short in the same way.
    """

    def forward_time(units: Sequence[Unit]) -> float:
        with run.sandbox():
            replace(units)
            run.forward()
            update_scales([unit.module for unit in units])
            return wall_time(run.forward, run.gpus, calls=2)

    timers = {"before": lambda: forward_time(()), "after": lambda: forward_time(winners)}
    times = medians_in_turns(timers, _MODEL_ROUNDS)
    total = Costs.total(costs)
    shortfall = (total.own_forward - total.fp8_forward) - (times["before"] - times["after"])
    passes = _FORWARDS_A_STEP if run.model.training else 1
    return total.own_step - total.fp8_step > passes * max(shortfall, 0)
