"""Which backend serves a tensor. A GPU is opened at its first use, never at import."""

import functools

import torch

from twin8.backends import amdgpu, cuda
from twin8.backends.interface import Compiler
from twin8.backends.launcher import Device
from twin8.common.errors import SetupError
from twin8.common.target import Target, computes_in_fnuz


def compiler_for(target: Target) -> Compiler:
    return amdgpu.compiler_for(target) if target.is_amd else cuda.Nvrtc(target)


def device_for(device: torch.device) -> Device | None:
    """The device whose kernels serve tensors there, or None for the PyTorch reference."""
    return _gpu(_index(device)) if device.type == "cuda" else None


def stores_fnuz(device: torch.device) -> bool:
    """Whether portable formats are FNUZ there. torch.compile can trace this."""
    return device.type == "cuda" and torch.version.hip is not None and _is_fnuz(_index(device))


def _index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


@functools.cache
def _gpu(index: int) -> Device:
    if torch.version.hip:
        raise SetupError("twin8 compiles kernels for AMD GPUs but cannot launch them yet")
    runtime = cuda.CudaRuntime(index)
    compiler = cuda.Nvrtc(runtime.target)
    cuda.check_driver_runs(compiler.version, runtime.driver_version)
    return Device(runtime, compiler)


@functools.cache
def _amd_arch(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).gcnArchName).partition(":")[0]


def _is_fnuz(index: int) -> bool:
    return computes_in_fnuz(_amd_arch(index))


# What torch.compiler.assume_constant_result does, without its second of importing Dynamo.
_is_fnuz._dynamo_marked_constant = True  # type: ignore[attr-defined]
