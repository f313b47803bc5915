"""What a backend provides: a compiler, which needs no device, and a runtime, which is one."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from twin8.common.target import Target

Defines = tuple[tuple[str, int | str], ...]

# A launch's record starts with its grid, its block, its dynamic shared bytes, its stream and 16
# bytes of the runtime's own. That is CUDA's `CUlaunchConfig`, so the driver reads it in place.
HEADER = struct.Struct("=7I4xQ16s")
ARGUMENTS_AT = 128  # in the record, and aligned for a TMA descriptor


class Member(NamedTuple):
    """A kernel's parameter, or a field of a struct, by the name that the host gives it."""

    name: str
    members: tuple["Member", ...] = ()  # of a struct, or of each struct in an array


class KernelSpec(NamedTuple):
    """One compiled form of a kernel."""

    name: str  # of the entry point
    path: str  # of its source, absolute or within common/kernels
    defines: Defines
    members: tuple[Member, ...]
    threads: int
    dynamic_shared_bytes: int = 0
    cluster: int = 1  # blocks
    uses_pdl: bool = True  # it calls await_earlier_kernels() before it touches memory
    user_text: str = ""  # a twin8.Kernel's source, in place of the file, defines and members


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

    def resources(self, code: CodeObject, symbol: str = "") -> Resources:
        """Of the kernel with that symbol, or of the only one."""


class Function(NamedTuple):
    """A kernel that a runtime has loaded."""

    spec: KernelSpec
    handle: Any
    header_tail: bytes = b""
    keep_alive: object = None


class Runtime(Protocol):
    name: str
    target: Target
    index: int  # of the device

    def load(self, code: CodeObject, spec: KernelSpec) -> Function: ...

    def launcher(
        self, function: Function, record: int, offsets: Sequence[int], size: int
    ) -> Callable[..., int | None]:
        """What launches the record at this address, whose arguments have these offsets and size.

        It raises a KernelError, but CUDA's gives a status for `CudaRuntime.relaunch` instead. The
        emulator's takes the ranges of memory that the kernel may touch.
        """


class GraphRuntime(Protocol):
    """What a GPU's runtime adds. Streams are handles as PyTorch gives them."""

    def new_stream(self) -> int:
        """One that does not wait for the default stream, and is never destroyed."""

    def begin_capture(self, stream: int) -> None:
        """In the relaxed mode, which forbids nothing that leaves the stream alone."""

    def end_capture(self, stream: int) -> Any:
        """Gives an executable graph. It raises a KernelError if the capture was broken."""

    def launch_graph(self, graph: Any, stream: int) -> None: ...

    def destroy_graph(self, graph: Any) -> None: ...
