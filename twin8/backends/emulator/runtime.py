"""Launches host-compiled kernels on CPU tensors."""

import ctypes
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from twin8.backends.emulator import banks, host, instrumented
from twin8.backends.interface import ARGUMENTS_AT, HEADER, CodeObject, Function, KernelSpec
from twin8.common.errors import KernelError
from twin8.common.target import Target

# With the CU and SM counts of an MI300X and an H100, so that plans are those cards' plans.
TARGETS = {
    arch: Target(arch, multiprocessors, f"emulated {arch}", emulated=True)
    for arch, multiprocessors in (("gfx942", 304), ("sm_90", 132))
}


class _UserKernel(NamedTuple):
    library: bytes
    attach: int  # the address of twin8_attach in hooks.cpp
    shared_arrays: Sequence[tuple[int, int]]


_OWN_KERNEL = _UserKernel(b"", 0, ())


class EmulatorRuntime:
    name, index = "emulator", 0

    def __init__(self, target: Target, reverse_lanes: bool) -> None:
        self.target, self._reverse = target, reverse_lanes
        self._executor = host.executor()

    def load(self, code: CodeObject, spec: KernelSpec) -> Function:
        if spec.cluster != 1 or (spec.dynamic_shared_bytes and not spec.user_text):
            raise KernelError(
                f"the emulator cannot run {spec.name}: it has no clusters or dynamic shared memory"
            )
        library = host.load_library(code, ctypes.CDLL)  # ctypes never unloads it
        user = None
        if spec.user_text:
            arrays = instrumented.static_shared_arrays(code.binary)
            user = _UserKernel(code.binary, _address(library, "twin8_attach"), arrays)
        return Function(spec, _address(library, "twin8_kernel"), keep_alive=user)

    def launcher(
        self, function: Function, record: int, offsets: Sequence[int], size: int
    ) -> Callable[..., None]:
        user = function.keep_alive if isinstance(function.keep_alive, _UserKernel) else _OWN_KERNEL

        def located(site: re.Match[str]) -> str:
            line = instrumented.line_of(user.library, site[1])
            return f" at {line}" if line else ""

        def launch(buffers: Sequence[tuple[int, int]]) -> None:
            header = HEADER.unpack(ctypes.string_at(record, HEADER.size))
            count_banks = banks.is_counting()
            if count_banks and user is not _OWN_KERNEL:
                # The host's compiler chooses the widths of its accesses, and a GPU's would differ.
                raise KernelError(
                    f"cannot count the bank conflicts of {function.spec.name}, a Kernel"
                )
            try:
                cycles = self._executor.execute(
                    kernel=function.handle,
                    arguments=record + ARGUMENTS_AT,
                    argument_bytes=size,
                    blocks=header[0],
                    threads=header[3],
                    wave=self.target.wave,
                    shared_limit=self.target.static_shared_bytes,
                    reverse=self._reverse,
                    buffers=buffers,
                    grid_yz=header[1:3],
                    block_yz=header[4:6],
                    attach=user.attach,
                    shared_arrays=[*user.shared_arrays, (0, header[6])],
                    count_banks=count_banks,
                    pairs_lanes=self.target.is_amd,
                )
            except RuntimeError as error:
                fault = re.sub(r" @(\w+)$", located, str(error))
                raise KernelError(f"{function.spec.name} on {self.target.card}: {fault}") from None
            banks.add(function.spec.name, cycles)

        return launch


def _address(library: ctypes.CDLL, symbol: str) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(library, symbol))
