"""Compares the times of several contenders, which take turns."""

import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

import torch

Key = TypeVar("Key")

_SHORTEST_TURN = 5e-3  # seconds; it hides the start, when the GPU has nothing to do yet


def medians_in_turns(timers: Mapping[Key, Callable[[], float]], rounds: int) -> dict[Key, float]:
    samples: dict[Key, list[float]] = {key: [] for key in timers}
    order = random.Random(0)
    for _ in range(rounds):
        # A card's speed depends on what ran just before, so nobody keeps a place or a neighbour.
        for key in order.sample(list(timers), len(timers)):
            samples[key].append(timers[key]())
    return {key: statistics.median(times) for key, times in samples.items()}


def wall_times(
    contenders: Mapping[Key, Callable[[], object]],
    gpus: Collection[torch.device],
    rounds: int,
    shortest_turn: float = _SHORTEST_TURN,
) -> dict[Key, float]:
    """The median microseconds a call, as eager code pays them. Each must have run before."""
    timers = {}
    for key, contender in contenders.items():
        calls = math.ceil(1e6 * shortest_turn / wall_time(contender, gpus, 1))
        timers[key] = functools.partial(wall_time, contender, gpus, calls)
    return medians_in_turns(timers, rounds)


def wall_time(contender: Callable[[], object], gpus: Collection[torch.device], calls: int) -> float:
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    start = time.perf_counter()
    for _ in range(calls):
        contender()
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    return 1e6 * (time.perf_counter() - start) / calls
