"""A user's own kernel. It goes through the compilers, the cache and the launcher of twin8's ops."""

import functools
import os
import threading
from typing import Any, NamedTuple

import torch

from twin8.backends import parameters, signature, user_source
from twin8.backends.devices import compiler_for, device_for, device_of
from twin8.backends.interface import KernelSpec
from twin8.backends.launcher import Device, build
from twin8.backends.limits import limits_of
from twin8.common import torch_compat
from twin8.common.errors import SetupError
from twin8.common.target import Target

Sizes = int | tuple[int, ...] | list[int]

_MOST_KEPT = 4096  # pairs of a kernel and a device


class CompiledKernel(NamedTuple):
    binary: bytes  # a cubin or an hsaco
    registers: int  # a thread
    shared_bytes: int  # a block, without the launch's dynamic bytes
    scratch_bytes: int  # a thread: spills and local arrays


class Kernel:
    """The `__global__` function `name` in CUDA/HIP C++ `source`, which is text or a Path.

    Constants are ints, bools and torch dtypes, which the source uses by name. Files are read now,
    and compiled at the first launch on a device. See docs/kernels.md.
    """

    def __init__(
        self, source: str | os.PathLike[str], name: str, **constants: int | torch.dtype
    ) -> None:
        self._spec = user_source.spec_of(source, name, constants)

    def __repr__(self) -> str:
        return f"<twin8.Kernel {self._spec.name} in {self._spec.path}>"

    def __call__(self, *args: Any, grid: Sizes, block: Sizes, shared_bytes: int = 0) -> None:
        """Launches it on the tensors' device and its current stream. Autograd does not see it."""
        launch = _launch_outside_graph if torch.compiler.is_compiling() else _launch
        launch(self._spec, args, grid, block, shared_bytes)

    def compile(self, target: str) -> CompiledKernel:
        """Builds it for a target such as "gfx942" or "sm_90", with no need for that GPU."""
        if not isinstance(target, str):
            raise TypeError(f'target must be a name such as "gfx942" or "sm_90", got {target!r}')
        compiler = compiler_for(Target(target))
        code = build(self._spec, Target(target), compiler).code
        symbol = signature.symbol_of(code, self._spec.name)
        return CompiledKernel(code.binary, *compiler.resources(code, symbol))


class _Launcher(threading.local):
    """Each thread packs a record of its own."""

    def __init__(self, spec: KernelSpec, device: Device) -> None:
        self.limits, kernel = _limits_of(spec, device), device.load(spec)
        self.names, self.tail = [p.name for p in kernel.parameters], kernel.function.header_tail
        self.converters = [parameters.converter_for(spec.name, p) for p in kernel.parameters]
        self.pack, self.launch = device.new_record(kernel, parameters.layout_of(kernel.parameters))


_limits_of = functools.lru_cache(_MOST_KEPT)(limits_of)
_launcher = functools.lru_cache(_MOST_KEPT)(_Launcher)


def _launch(spec: KernelSpec, args: tuple[Any, ...], grid: Sizes, block: Sizes, size: int) -> None:
    for first in args:
        if isinstance(first, torch.Tensor):
            where = first.device
            break
    else:
        on_gpu = device_for(torch.device("cpu")) is None and torch.cuda.is_available()
        where = (first := torch.empty(0, device="cuda" if on_gpu else "cpu")).device
    if not (first.is_cuda or first.is_cpu) or (device := device_of(first)) is None:
        if first.is_cuda:
            raise SetupError(f"{spec.name} has no reference to run: unset TWIN8_KERNELS")
        raise ValueError(
            f"{spec.name} got tensors on {where}. Move them to a GPU, or launch it on CPU tensors "
            'inside `with twin8.emulate("gfx942"):`.'
        )
    if first.is_cuda and torch_compat.gpu_getters()[0]() != where.index:
        with torch.cuda.device(where):
            return _launch(spec, args, grid, block, size)
    own = _launcher(spec, device)
    if len(args) != len(own.names):
        listed = f"{len(own.names)} arguments ({', '.join(own.names)})"
        raise TypeError(f"{spec.name} takes {listed}, got {len(args)}")
    values = [convert(each, where) for convert, each in zip(own.converters, args, strict=True)]
    sizes = own.limits.checked(grid, block, size)
    if 0 in sizes[:3]:
        return
    if sizes[6] > own.limits.default_shared_bytes:
        own = _launcher(spec._replace(dynamic_shared_bytes=own.limits.shared_bytes), device)
    own.pack(*sizes, torch_compat.stream_of(first), own.tail, *values)
    if device.target.emulated:  # it checks each access against these
        pairs = zip(values, args, strict=True)
        own.launch([(at, at + t.nbytes) for at, t in pairs if isinstance(t, torch.Tensor)])
    elif status := own.launch():
        device.runtime.relaunch(f"launch {spec.name}", own.launch, status)  # type: ignore[attr-defined]


_launch_outside_graph = torch_compat.never_compiled(_launch)
