"""Times several contenders in one run: in turns, and on inputs that are not in the cache."""

import functools
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import torch

from twin8.common.clock import medians_in_turns, wall_time
from twin8.common.tensor import ceil_div

Key = TypeVar("Key", bound=Hashable)
Contender = Callable[[torch.Tensor], object]

_CPU_CACHE_BYTES = 32 * 2**20
_MOST_COPIES = 256
_BYTES_A_TURN = 2**31  # about a millisecond, which hides the graph's own launch


def cold_copies(x: torch.Tensor) -> list[torch.Tensor]:
    """Copies of a dense tensor, at its alignment, that together fill the last cache four times."""
    gpu = torch.cuda.get_device_properties(x.device) if x.is_cuda else None
    cache_bytes = gpu.L2_cache_size if gpu else _CPU_CACHE_BYTES
    if gpu and torch.version.hip:
        cache_bytes = max(cache_bytes, 256 * 2**20)  # MI300's last level is not its L2
    count = min(max(2, ceil_div(4 * cache_bytes, x.nbytes)), _MOST_COPIES)
    offset = x.data_ptr() % 16 // x.itemsize
    return [x.new_empty(offset + x.numel())[offset:].view(x.shape).copy_(x) for _ in range(count)]


def time_in_turns(
    contenders: Mapping[Key, tuple[Contender, list[torch.Tensor]]],
    rounds: int,
    bytes_a_turn: int = _BYTES_A_TURN,
) -> dict[Key, float]:
    """The median microseconds a call of each contender, over its inputs.

    On a GPU a turn goes through at least all the inputs, and at least that many bytes of them.
    """
    on_gpu = next(iter(contenders.values()))[1][0].is_cuda
    make_timer = _GraphTimers(bytes_a_turn).capture if on_gpu else _cpu_timer
    timers = {key: make_timer(*contender) for key, contender in contenders.items()}
    return medians_in_turns(timers, rounds)


def _run_over(contender: Contender, inputs: list[torch.Tensor], calls: int) -> None:
    # Results stay alive for a lap, or the allocator would hand back memory that is still cached.
    results: deque[object] = deque(maxlen=len(inputs))
    for call in range(calls):
        results.append(contender(inputs[call % len(inputs)]))


def _cpu_timer(contender: Contender, inputs: list[torch.Tensor]) -> Callable[[], float]:
    contender(inputs[0])
    return lambda: wall_time(lambda: _run_over(contender, inputs, len(inputs)), (), 1) / len(inputs)


class _GraphTimers:
    """Graph replays leave the host out of the time. They never overlap, so they share memory."""

    def __init__(self, least_bytes: int) -> None:
        self._least_bytes = least_bytes
        # Earlier graphs' pools stay reserved, and a capture that runs short cannot release them.
        torch.cuda.empty_cache()
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(self, contender: Contender, inputs: list[torch.Tensor]) -> Callable[[], float]:
        calls = min(max(len(inputs), self._least_bytes // inputs[0].nbytes), _MOST_COPIES)
        contender(inputs[0])
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            if torch.version.hip:  # a capture cannot make hipBLASLt's handle for this stream
                contender(inputs[0])
                torch.cuda.synchronize()
            graph.capture_begin(self._pool)
            try:
                _run_over(contender, inputs, calls)
            finally:
                graph.capture_end()
        return functools.partial(_time_replay, graph, calls)


def _time_replay(graph: Any, calls: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # takes over the last contender's dirty cache lines, and keeps the queue full
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / calls
