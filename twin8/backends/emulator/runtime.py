"""Launches host-compiled kernels on CPU tensors."""

import ctypes
from collections.abc import Callable, Sequence

from twin8.backends.emulator import host
from twin8.backends.interface import ARGUMENTS_AT, HEADER, CodeObject, Function, KernelSpec
from twin8.common.errors import KernelError
from twin8.common.target import Target

# With the unit counts of an MI300X and an H100, so that plans are those cards' plans.
TARGETS = {
    arch: Target(arch, units, f"emulated {arch}", emulated=True)
    for arch, units in (("gfx942", 304), ("sm_90", 132))
}


class EmulatorRuntime:
    name, index = "emulator", 0

    def __init__(self, target: Target, reverse_lanes: bool) -> None:
        self.target, self._reverse = target, reverse_lanes
        self._executor = host.executor()

    def load(self, code: CodeObject, spec: KernelSpec) -> Function:
        if spec.cluster != 1 or spec.dynamic_shared_bytes:
            raise KernelError(
                f"the emulator cannot run {spec.name}: it has no clusters or dynamic shared memory"
            )
        library = host.load_library(code, ctypes.CDLL)  # ctypes never unloads it
        return Function(spec, ctypes.addressof(ctypes.c_char.in_dll(library, "twin8_kernel")))

    def launcher(
        self, function: Function, record: int, offsets: Sequence[int], size: int
    ) -> Callable[..., None]:
        def launch(buffers: Sequence[tuple[int, int]]) -> None:
            blocks, _, _, threads, *_ = HEADER.unpack(ctypes.string_at(record, HEADER.size))
            try:
                self._executor.execute(
                    kernel=function.handle,
                    arguments=record + ARGUMENTS_AT,
                    argument_bytes=size,
                    blocks=blocks,
                    threads=threads,
                    wave=self.target.wave,
                    shared_limit=self.target.static_shared_bytes,
                    reverse=self._reverse,
                    buffers=buffers,
                )
            except RuntimeError as error:
                raise KernelError(f"{function.spec.name} on {self.target.card}: {error}") from None

        return launch
