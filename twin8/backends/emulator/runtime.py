"""Launches host-compiled kernels on CPU tensors."""

import ctypes
from collections.abc import Sequence

import torch

from twin8.backends.emulator import host
from twin8.backends.interface import CodeObject, KernelSpec, Launches
from twin8.common.errors import KernelError
from twin8.common.target import Target

# With the unit counts of an MI300X and an H100, so that plans are those cards' plans.
TARGETS = {
    arch: Target(arch, units, f"emulated {arch}", emulated=True)
    for arch, units in (("gfx942", 304), ("sm_90", 132))
}


class EmulatorRuntime:
    name = "emulator"

    def __init__(self, target: Target, reverse_lanes: bool) -> None:
        self.target, self._reverse = target, reverse_lanes
        self._executor = host.executor()

    def load(self, code: CodeObject, spec: KernelSpec) -> tuple[int, KernelSpec]:
        if spec.cluster != 1 or spec.dynamic_shared_bytes:
            raise KernelError(
                f"the emulator cannot run {spec.name}: it has no clusters or dynamic shared memory"
            )
        library = host.load_library(code, ctypes.CDLL)  # ctypes never unloads it
        return ctypes.addressof(ctypes.c_char.in_dll(library, "twin8_kernel")), spec

    def launch(self, launches: Launches, tensors: Sequence[torch.Tensor | None]) -> None:
        buffers = [_extent(t) for t in tensors if t is not None and t.numel()]
        for (kernel, spec), blocks, arguments in launches:
            try:
                self._executor.execute(
                    kernel=kernel,
                    arguments=arguments.address,
                    argument_bytes=arguments.size,
                    blocks=blocks,
                    threads=spec.threads,
                    wave=self.target.wave,
                    shared_limit=self.target.static_shared_bytes,
                    reverse=self._reverse,
                    buffers=buffers,
                )
            except RuntimeError as error:
                raise KernelError(f"{spec.name} on {self.target.card}: {error}") from None


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """From a view's first element to its last: tighter than its storage."""
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize
