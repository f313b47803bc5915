"""Spares a run of ops the checks and lookups of each, which take longer than its launches."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch

from twin8.backends.devices import device_of
from twin8.ops.conformance.check import is_capturing
from twin8.ops.lookalikes import are_plain, guards_for
from twin8.ops.memo import Memo
from twin8.ops.playback import Playback
from twin8.ops.registry import is_observed
from twin8.ops.tape import Tape, recording
from twin8.ops.views import WIDEST_LOAD

Tensor = torch.Tensor
Results = tuple[Tensor, ...]  # any may be None

_MOST_LAYOUTS = 64  # for one key: a model's layers of one input shape

_address, _misalignment, _NONES = Tensor.data_ptr, WIDEST_LOAD.__rmod__, itertools.repeat(None)


class _Layouts:
    """Those of a call that has been seen."""

    def __init__(self, given: list[Tensor]) -> None:
        self.match = guards_for(given).check
        self.misalignments = [t.data_ptr() % WIDEST_LOAD for t in given]
        self.is_recorded = False
        self.playback: Playback | None = None


_seen: Memo[tuple[_Layouts, ...]] = Memo()


def replayed(function: Callable[..., Results], options: tuple[Any, ...], *tensors: Any) -> Results:
    """`function(*options, *tensors)`, played back from its third call with these layouts.

    Its course must depend only on its options and its tensors' layouts, and it may write only
    through twin8's ops. The first tensor is never None. Layers wait for this, so a call that has
    been seen runs no Python for each tensor.
    """
    if torch.compiler.is_dynamo_compiling() or is_observed():
        return function(*options, *tensors)
    given = [*itertools.compress(tensors, map(operator.is_not, tensors, _NONES))]
    device = device_of(given[0]) if are_plain(given) else None
    if device is None:
        return function(*options, *tensors)
    key = (function, options, device, given[0].shape, *map(type, tensors))
    for known in _seen.get(key, ()):
        if known.match(*given):
            addresses = [*map(_address, given)]
            if known.misalignments != [*map(_misalignment, addresses)]:
                continue
            if known.playback:
                return known.playback(given, addresses)
            if known.is_recorded or not _may_record(given):
                return function(*options, *tensors)
            return _record(known, function, options, tensors)

    results = function(*options, *tensors)  # not recorded, since a first call checks its kernels
    if _may_record(given):
        _seen.remember(key, (*_seen.get(key, ()), _Layouts(given))[-_MOST_LAYOUTS:])
    return results


def _may_record(given: list[Tensor]) -> bool:
    """Not in a capture, where ops make passing choices, nor where a tape would confuse tensors."""
    if any(t.is_meta or t.is_neg() or t._is_zerotensor() for t in given):
        return False
    return len({*map(_address, given)} - {0}) == len(given) and not is_capturing(given[0].device)


def _record(
    known: _Layouts,
    function: Callable[..., Results],
    options: tuple[Any, ...],
    tensors: tuple[Any, ...],
) -> Results:
    recording.tape = tape = Tape(tensors)
    try:
        results = function(*options, *tensors)
    finally:
        recording.tape = None
    places, known.is_recorded = tape.places(results), True
    if not (tape.spoiled or any(place.view for place in places)):
        known.playback = Playback(tape.steps, tensors, places)
    return results
