"""Runs a case: for its verdict, for the list of its kernels, or before a kernel's first use."""

import functools
from typing import Any, Protocol

import torch

from twin8.backends.arguments import POINTER, Arguments
from twin8.backends.interface import KernelSpec
from twin8.backends.launcher import Device
from twin8.common.errors import REFERENCE_HINT, KernelError
from twin8.common.target import Target
from twin8.ops.conformance.compare import Outputs, first_difference

_CPU = torch.device("cpu")


class Case(Protocol):
    @property
    def family(self) -> str: ...

    @property
    def exact(self) -> bool: ...

    def outputs(self, device: Device | None, target: Target, where: torch.device) -> Outputs:
        """From the device's kernels or, for None, from the reference."""

    def __hash__(self) -> int: ...


class MismatchError(KernelError):
    """A failed check at first use."""

    fault = ""


def mismatch(case: Case, device: Device, where: torch.device) -> str | None:
    """How the kernels' results differ from the reference's on the CPU, or None."""
    results = case.outputs(device, device.target, where)
    return first_difference(results, case.outputs(None, device.target, _CPU), case.exact)


def kernels_of(case: Case, target: Target) -> list[KernelSpec]:
    recorder = _Recorder(target)
    case.outputs(recorder, target, _CPU)
    return recorder.specs


class _Recorder(Device):
    """Notes which kernels are asked for, and runs none."""

    def __init__(self, target: Target) -> None:
        self.runtime: Any = self
        self.target, self.specs = target, list[KernelSpec]()

    def load(self, spec: KernelSpec) -> tuple[object, Arguments]:
        self.specs.append(spec)
        return None, Arguments((POINTER,) * spec.pointers + spec.params)

    def launch(self, *_: object) -> None:
        pass

    def tensor_map(self, *_: int) -> bytes:
        return b""


def passes_first_use(device: Device, where: torch.device, case: Case) -> bool:
    """Checks kernels on untested hardware. False if that must wait, during a graph capture."""
    if not device.target.is_unproven:
        return True
    if is_capturing(where):
        return False
    _check_once(device, where, case)
    return True


@functools.cache
def _check_once(device: Device, where: torch.device, case: Case) -> None:
    """A pass is remembered. A failure is not, so it stops every later call too."""
    if fault := mismatch(case, device, where):
        error = MismatchError(
            f"twin8's kernels failed their first check on {device.target.card} "
            f"({device.target.arch}): {case}: {fault}. {REFERENCE_HINT} Please report this with "
            "the output of `twin8 selftest`."
        )
        error.fault = fault
        raise error


def is_capturing(where: torch.device) -> bool:
    if where.type != "cuda":
        return False
    if where.index == torch._C._cuda_getDevice():  # layers ask on every call
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(where):
        return torch.cuda.is_current_stream_capturing()
