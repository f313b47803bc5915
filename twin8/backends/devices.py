"""Which backend serves a tensor. A GPU is opened at its first use, never at import."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator

import torch

from twin8.backends import amdgpu, cuda, hip
from twin8.backends.emulator.host import HostKernelCompiler
from twin8.backends.emulator.runtime import TARGETS, EmulatorRuntime
from twin8.backends.interface import GpuCompiler
from twin8.backends.launcher import Device
from twin8.common.errors import REFERENCE_HINT, SetupError
from twin8.common.target import Target, UnknownTargetError, computes_in_fnuz
from twin8.common.torch_compat import constant_when_compiled


class _Emulation(threading.local):
    def __init__(self) -> None:
        self.device: Device | None = None
        self.fnuz = False  # apart from the device, so that torch.compile can guard on it


_emulation = _Emulation()


@contextlib.contextmanager
def emulate(target: str, *, reverse_lanes: bool = False) -> Iterator[None]:
    """Makes CPU tensors in this thread run the GPU kernels, as "gfx942" or "sm_90" would.

    Results have that target's encoding. `reverse_lanes` runs lanes, waves and blocks from the last
    to the first, which must change nothing. The emulator needs a C++ compiler.
    """
    if not isinstance(target, str) or target not in TARGETS:
        raise ValueError(f'target must be "gfx942" or "sm_90", got {target!r}')
    before = _emulation.device, _emulation.fnuz
    _emulation.device = _emulated(target, bool(reverse_lanes))
    _emulation.fnuz = computes_in_fnuz(target)
    try:
        yield
    finally:
        _emulation.device, _emulation.fnuz = before


def compiler_for(target: Target) -> GpuCompiler:
    return amdgpu.compiler_for(target) if target.is_amd else cuda.Nvrtc(target)


def device_for(device: torch.device) -> Device | None:
    """The device whose kernels serve tensors there, or None for the PyTorch reference."""
    return _gpu(_index(device)) if device.type == "cuda" else _emulation.device


def device_of(tensor: torch.Tensor) -> Device | None:
    return _gpu(tensor.get_device()) if tensor.is_cuda else _emulation.device


def stores_fnuz(device: torch.device) -> bool:
    """Whether portable formats are FNUZ there. torch.compile can trace this."""
    if torch.version.hip is None and not _emulation.fnuz:  # `device.type` is slow to read
        return False
    if device.type == "cuda":
        return torch.version.hip is not None and _is_fnuz(_index(device))
    return _emulation.fnuz


def wave_of(device: torch.device) -> int:
    """The lanes of the matrix instruction that would serve tensors there. It opens no device."""
    is_amd = torch.version.hip is not None if device.type == "cuda" else _emulation.fnuz
    return 64 if is_amd else 32


def _index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


@functools.cache
def _gpu(index: int) -> Device | None:
    if os.environ.get("TWIN8_KERNELS") == "0":
        return None
    try:
        return _amd_gpu(index) if torch.version.hip else _nvidia_gpu(index)
    except UnknownTargetError as error:
        raise SetupError(f"{error}. {REFERENCE_HINT}") from None


def _amd_gpu(index: int) -> Device:
    runtime = hip.HipRuntime(index)
    return Device(runtime, amdgpu.compiler_for(runtime.target))


def _nvidia_gpu(index: int) -> Device:
    runtime = cuda.CudaRuntime(index)
    compiler = cuda.Nvrtc(runtime.target)
    cuda.check_driver_runs(compiler.version, runtime.driver_version)
    return Device(runtime, compiler)


@functools.cache
def _emulated(arch: str, reverse_lanes: bool) -> Device:
    compiler = HostKernelCompiler()
    return Device(EmulatorRuntime(TARGETS[arch], reverse_lanes), compiler)


@functools.cache
def _amd_arch(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).gcnArchName).partition(":")[0]


@constant_when_compiled
def _is_fnuz(index: int) -> bool:
    return computes_in_fnuz(_amd_arch(index))
