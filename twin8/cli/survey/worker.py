"""Makes calls in a child process, so that a crash or a hang costs only one of them."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 1.0  # for a child to say where it hangs, or to die
_MOST_OUTPUT_BYTES = 2**16


class Outcome(NamedTuple):
    ending: Literal["returned", "died", "timed out", "interrupted"]
    result: Any
    output: str
    seconds: float


class Worker:
    """One process serves until a call goes wrong, since starting PyTorch takes many seconds."""

    def __init__(self, is_interrupted: Callable[[], bool]) -> None:
        self.is_interrupted = is_interrupted
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def call(self, function: Callable[[], object], seconds: float) -> Outcome:
        """`function` and its result are pickled."""
        start = time.monotonic()
        process = self._process or self._start()
        offset = os.fstat(self._output.fileno()).st_size
        with contextlib.suppress(EOFError, ConnectionError):  # it has died
            self._child.send(seconds)
            self._child.send(function)
            while time.monotonic() < start + seconds + _GRACE_SECONDS and not self.is_interrupted():
                if self._child.poll(_POLL_SECONDS):
                    result = self._child.recv()
                    return Outcome("returned", result, self._read(offset), time.monotonic() - start)
        spent, output = time.monotonic() - start, ""
        if spent < seconds and not self.is_interrupted():
            with contextlib.suppress(subprocess.TimeoutExpired):  # its traceback may follow
                process.wait(_GRACE_SECONDS)
            if (status := process.returncode or 0) < 0:
                output = f"\nThe process ended by a signal: {signal.strsignal(-status)}"
        output = (self._read(offset) + output).strip()
        self.stop()
        if self.is_interrupted():
            return Outcome("interrupted", None, output, spent)
        return Outcome("died" if spent < seconds else "timed out", None, output, spent)

    def stop(self) -> None:
        """The next call gets a new process, and with it a new context on the GPU."""
        if (process := self._process) is None:
            return
        self._process = None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any compilers that it has started
        with contextlib.suppress(subprocess.TimeoutExpired):  # a driver can hold it for ever
            process.wait(_GRACE_SECONDS)
        self._child.close()
        self._output.close()

    def _start(self) -> "subprocess.Popen[bytes]":
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._child, its_end = multiprocessing.Pipe()
        self._child.send(sys.path)
        with its_end:
            self._process = subprocess.Popen(
                [sys.executable, "-u", Path(__file__).with_name("child.py"), str(its_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[its_end.fileno()],
                env={**os.environ, "TQDM_DISABLE": "1"},
                start_new_session=True,  # Ctrl-C is for the parent
            )
        return self._process

    def _read(self, offset: int) -> str:
        end = os.fstat(self._output.fileno()).st_size
        start = max(offset, end - _MOST_OUTPUT_BYTES)
        text = os.pread(self._output.fileno(), end - start, start).decode(errors="replace")
        # Half a path could not be recognized as private.
        return (text.partition("\n")[2] if start > offset else text).strip()


@contextlib.contextmanager
def catching_signals() -> Iterator[Callable[[], bool]]:
    """Notes Ctrl-C, a scheduler's SIGTERM or a lost terminal, so that none cuts a write short."""
    caught: list[int] = []
    earlier = {
        number: signal.signal(number, lambda number, _: caught.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN  # as under nohup
    }
    try:
        yield lambda: bool(caught)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
