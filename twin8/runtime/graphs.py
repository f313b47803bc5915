"""CUDA and HIP graphs that can be captured while other threads go on using the GPU.

`torch.cuda.CUDAGraph` will not do: during its capture, a random draw in any other thread raises.
Nor will PyTorch's streams, which are shared, so that another thread's work could be captured.
"""

import contextlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch

from twin8.backends.devices import device_for
from twin8.backends.interface import GraphRuntime
from twin8.common.errors import KernelError
from twin8.common.torch_compat import begin_pool, end_pool, release_pool

_idle_streams: dict[torch.device, list[Any]] = defaultdict(list)
_capturing = threading.Lock()  # the allocator fills a pool for one thread at a time


class Pool:
    """The memory of graphs' temporaries. Graphs that run at once have different streams, and the
    allocator gives a block to only one stream."""

    def __init__(self, where: torch.device) -> None:
        self.where, self._key = where, (where.index, torch.cuda.graph_pool_handle())
        begin_pool(*self._key)
        end_pool(*self._key)
        weakref.finalize(self, release_pool, *self._key).atexit = False

    @contextlib.contextmanager
    def filling(self) -> Iterator[None]:
        with _capturing:
            begin_pool(*self._key)
            try:
                yield
            finally:
                end_pool(*self._key)
                release_pool(*self._key)


@contextlib.contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """A graph would go on reading a cached cast, which is freed when any thread leaves autocast."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


class Graph:
    """Holds one captured function at a time, and a stream of its own until it is closed."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._where = pool, pool.where
        self._runtime = cast(GraphRuntime, cast(Any, device_for(pool.where)).runtime)
        self._executable: Any = None
        self._result: Any = None
        try:
            self._stream = _idle_streams[pool.where].pop()
        except IndexError:
            self._stream = torch.cuda.ExternalStream(self._runtime.new_stream(), pool.where)

    @property
    def is_captured(self) -> bool:
        return self._executable is not None

    def warm_up(self, function: Callable[[], Any]) -> Any:
        """Runs it, so that it compiles its kernels and libraries meet the capturing stream."""
        own = torch.cuda.current_stream(self._where)
        self._stream.wait_stream(own)
        try:
            with torch.cuda.stream(self._stream):
                return function()
        finally:
            own.wait_stream(self._stream)

    def capture(self, function: Callable[[], Any]) -> None:
        """It runs none of the function's kernels."""
        handle = self._stream.cuda_stream
        with self._pool.filling(), torch.cuda.stream(self._stream), _without_autocast_cache():
            self._runtime.begin_capture(handle)
            try:
                result = function()
            except BaseException:
                with contextlib.suppress(KernelError):  # the function's own error says more
                    self._runtime.destroy_graph(self._runtime.end_capture(handle))
                raise
            self._executable, self._result = self._runtime.end_capture(handle), result

    def start_replay(self) -> None:
        """After the current stream's work so far. Its later work does not wait until `result`."""
        self._stream.wait_stream(torch.cuda.current_stream(self._where))
        self._runtime.launch_graph(self._executable, self._stream.cuda_stream)

    def result(self) -> Any:
        """The function's, which the next replay overwrites."""
        torch.cuda.current_stream(self._where).wait_stream(self._stream)
        return self._result

    def clear(self) -> None:
        if self.is_captured:
            self.result()
            torch.cuda.current_stream(self._where).synchronize()
            self._runtime.destroy_graph(self._executable)
        self._executable = self._result = None

    def close(self) -> None:
        self.clear()
        _idle_streams[self._where].append(self._stream)
