"""The one way from a kernel's description to its launch, on any backend."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from twin8.backends import cache
from twin8.backends.arguments import POINTER, Arguments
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

    __slots__ = ("_arguments", "_blocks", "_function", "_launch", "_values")

    def __init__(self, device: Device, launch: Launch) -> None:
        limit = device.target.max_blocks(launch.spec.threads)
        if launch.blocks > limit:
            raise ValueError(
                f"the tensor is too large: {launch.spec.name} would need {launch.blocks} blocks, "
                f"and {device.target.arch} runs at most {limit}. Split it along its longest side."
            )
        self._function, self._arguments = device.load(launch.spec)
        self._launch, self._blocks, self._values = device.runtime.launch, *launch[1:]

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        self._arguments.pack(*[0 if t is None else t.data_ptr() for t in tensors], *self._values)
        self._launch(self._function, self._blocks, self._arguments, tensors)

    def at(self, addresses: Iterable[int | bytes], tensors: Sequence[torch.Tensor]) -> None:
        """With pointers or tensor maps that are worked out already, into these tensors."""
        self._arguments.pack(*addresses, *self._values)
        self._launch(self._function, self._blocks, self._arguments, tensors)
