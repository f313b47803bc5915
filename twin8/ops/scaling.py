"""The op behind `DelayedScaling.update`: one step of delayed scaling for many states."""

import functools
from typing import Any

import torch

from twin8.common.formats import LARGEST_SCALE, LEAST_AMAX
from twin8.common.target import Target
from twin8.runtime.conformance import Case, noise
from twin8.runtime.op import Op
from twin8.runtime.plan import Steps, launch

_THREADS, _STATE_BYTES = 256, 32
# States travel in the launch's arguments, which a graph captures and no table could outlive.
_CAPACITIES = (127, 1023)


def _plan(target: Target, _: None, *arguments: Any) -> Steps:
    *of_states, agreed = arguments
    states = list(zip(*of_states, strict=True))
    fitting = [n for n in _CAPACITIES if 8 + n * _STATE_BYTES <= target.argument_bytes]
    capacity = next((n for n in fitting if n >= len(states)), fitting[-1])
    for first in range(0, len(states), capacity):
        these = states[first : first + capacity]
        unused = [None] * (capacity - len(these))
        tensors = [{"scale": s, "amax": a, "history": h} for s, a, h, _ in these]
        settings = [{"length": int(h.numel()), "divisor": divisor} for _, _, h, divisor in these]
        own = agreed and agreed.narrow(0, first, len(these))
        fields = {"agreed": own, "tensors": tensors + unused, "settings": settings + unused}
        path, defines = "scaling/update_scales.cu", {"MOST_STATES": capacity}
        yield launch(target, path, len(these), _THREADS, defines, {"states": fields})


def _reference(*arguments: Any) -> None:
    *of_states, agreed = arguments
    for i, (scale, own_amax, history, divisor) in enumerate(zip(*of_states, strict=True)):
        amax = (own_amax if agreed is None else agreed[i]).reshape(())
        counts = (amax > 0) & amax.isfinite()
        pushed = torch.cat([amax[None], history[:-1]])
        peak = pushed.abs().amax().clamp(min=LEAST_AMAX)
        updated = (peak / peak.new_full((), divisor)).clamp(max=LARGEST_SCALE)
        history.copy_(pushed.where(counts, history))
        scale.copy_(updated.where(counts, scale))
        own_amax.zero_()


def _states(count: int) -> tuple[Any, ...]:
    scales, amaxes = noise(2, count).abs()
    amaxes[:3] = amaxes.new_tensor([0, torch.inf, torch.nan])
    histories = [noise((1, 700, 16)[i % 3], seed=i).abs() for i in range(count)]
    return [*scales], [*amaxes], histories, [448.0 / 2 ** (i % 4) for i in range(count)], None


update_scales = Op(
    "update_scales(Tensor(a!)[] scales, Tensor(b!)[] amaxes, Tensor(c!)[] histories, "
    "float[] divisors, Tensor? agreed) -> ()",
    results=lambda *_: None,
    plan=_plan,
    reference=_reference,
    cases=lambda target: [Case(functools.partial(_states, count)) for count in (6, 130)],
)
