"""The one way from a kernel's description to its launch, on any backend."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from twin8.backends import cache
from twin8.backends.arguments import POINTER, TENSOR_MAP, Arguments, Elsewhere
from twin8.backends.interface import CodeObject, Compiler, KernelSpec, Runtime
from twin8.backends.source import kernel_source
from twin8.common.target import Target


class Launch(NamedTuple):
    """Everything about a launch but its tensors."""

    spec: KernelSpec
    blocks: int
    values: tuple[object, ...]  # the fields of spec.params that follow the pointers, in order


def build(spec: KernelSpec, target: Target, compiler: Compiler) -> CodeObject:
    return cache.compile_cached(compiler, spec.name, kernel_source(spec, target))


class Device:
    """A runtime, the compiler that feeds it and the kernels loaded so far."""

    def __init__(self, runtime: Runtime, compiler: Compiler) -> None:
        self.runtime, self.compiler, self.target = runtime, compiler, runtime.target
        self._loaded: dict[KernelSpec, tuple[object, Arguments]] = {}

    def load(self, spec: KernelSpec) -> tuple[object, Arguments]:
        # No lock, which a fork could inherit held: threads that race just load the kernel twice.
        if spec not in self._loaded:
            function = self.runtime.load(build(spec, self.target, self.compiler), spec)
            self._loaded[spec] = function, Arguments((POINTER,) * spec.pointers + spec.params)
        return self._loaded[spec]


class Launcher:
    """A launch made ready on a device. Call it with the kernel's tensors; None is null."""

    # The tensor maps that come before its pointers: what makes each, and from which pointer.
    maps: tuple[tuple[Callable[[int], bytes], int], ...] = ()

    def __init__(self, device: Device, launch: Launch) -> None:
        limit = device.target.max_blocks(launch.spec.threads)
        if launch.blocks > limit:
            raise ValueError(
                f"the tensor is too large: {launch.spec.name} would need {launch.blocks} blocks, "
                f"and {device.target.arch} runs at most {limit}. Split it along its longest side."
            )
        self._function, self._arguments = device.load(launch.spec)
        self.runtime, self._blocks, self._values = device.runtime, *launch[1:]
        self._launches = ((self._function, self._blocks, self._arguments),)

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        self._arguments.pack(*[0 if t is None else t.data_ptr() for t in tensors], *self._values)
        self.runtime.launch(self._launches, tensors)

    def at(self, addresses: Iterable[int | bytes], tensors: Sequence[torch.Tensor | None]) -> None:
        """With pointers or tensor maps that are worked out already, into these tensors."""
        self._arguments.pack(*addresses, *self._values)
        self.runtime.launch(self._launches, tensors)

    def constants(self, pointers: int) -> bytes:
        """The arguments that follow this many pointers, packed."""
        self._arguments.pack(*[b""] * len(self.maps), *[0] * pointers, *self._values)
        packed = ctypes.string_at(self._arguments.address, self._arguments.size)
        return packed[len(self.maps) * TENSOR_MAP.size + pointers * POINTER.size :]

    def reading(self, address: int) -> tuple[object, int, Elsewhere]:
        """An entry of `Launches`, whose arguments will be packed at this address."""
        return self._function, self._blocks, Elsewhere(self._arguments, address)
