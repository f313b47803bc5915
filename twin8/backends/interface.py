"""What a backend provides: a compiler, which needs no device, and a runtime, which is one."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from twin8.backends.arguments import Arguments, Elsewhere, Param
from twin8.common.target import Target

Defines = tuple[tuple[str, int | str], ...]
# For each: what `load` returned, its blocks and its packed arguments.
Launches = Sequence[tuple[Any, int, Arguments | Elsewhere]]


class KernelSpec(NamedTuple):
    """One compiled form of a kernel, and how it is launched."""

    name: str  # of the entry point
    path: str  # of its source, absolute or within common/kernels
    defines: Defines
    pointers: int  # the parameters start with this many pointers
    params: tuple[
        Param, ...
    ]  # and go on with these, by value; structs may start with more pointers
    threads: int
    dynamic_shared_bytes: int = 0
    cluster: int = 1  # blocks
    starts_early: bool = True  # it calls await_earlier_kernels() before it touches memory


class CodeObject(NamedTuple):
    binary: bytes
    log: str


class Resources(NamedTuple):
    registers: int  # a thread
    shared_bytes: int  # a block
    spill_bytes: int  # a thread, with any other use of scratch memory


class Compiler(Protocol):
    name: str  # with its version, for people
    build: str  # whatever else tells two compilers of that name apart
    flags: tuple[str, ...]

    def compile(self, source: str) -> CodeObject: ...


class GpuCompiler(Compiler, Protocol):
    suffix: str  # of a code object's file

    def resources(self, code: CodeObject) -> Resources: ...


class Runtime(Protocol):
    name: str
    target: Target

    def load(self, code: CodeObject, spec: KernelSpec) -> Any:
        """Returns whatever `launch` needs to run this kernel."""

    def launch(self, launches: Launches, tensors: Sequence[torch.Tensor | None]) -> None:
        """Runs each on this runtime's device and torch's current stream there, from any thread."""
