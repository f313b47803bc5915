"""`python -m tests.backends.hip.scenarios NAME LIBRARY`. Each needs a process of its own."""

import ctypes
import os
import sys
from pathlib import Path

import pytest
import torch

import twin8
from tests.backends.hip.machine import STREAMS, Machine
from tests.support import KERNELS, hex_of
from twin8.backends import devices, rocm
from twin8.backends.devices import device_for
from twin8.common.errors import KernelError, SetupError
from twin8.ops.cast.cases import Inputs
from twin8.ops.cast.op import quantize
from twin8.ops.cast.problem import Recipe
from twin8.runtime import conformance
from twin8.runtime.op import every_case

CPU = torch.device("cpu")


def open_gpu(index):
    return device_for(torch.device("cuda", index))


def send_cpu_tensors_to(device):
    devices._emulation.device, devices._emulation.fnuz = device, True


def everyday_use(machine, library):
    first, second = open_gpu(0), open_gpu(1)
    assert (first.target.multiprocessors, first.target.card) == (304, "AMD Instinct MI300X")
    assert (second.target.arch, second.target.multiprocessors) == ("gfx942", 228)
    assert first.compiler.name.startswith("hipRTC")
    assert rocm.runtime_library() == Path(library).resolve()
    fmt = twin8.get_format("e4m3", "cuda:1")
    assert fmt == (torch.float8_e4m3fnuz, 224)

    launched = set()
    send_cpu_tensors_to(second)
    for op, case in every_case(second.target):
        # Kernels of one name and one list of parameters are launched alike.
        forms = {
            (spec.name, spec.members) for spec in conformance.kernels_of(op, case, second.target)
        }
        if not forms <= launched:
            assert conformance.mismatch(op, case, second, CPU) is None
            assert machine.current_device == 0
            launched |= forms
    assert set(machine.launches) == KERNELS

    send_cpu_tensors_to(first)
    case = Inputs(torch.bfloat16, Recipe(fmt, transpose=False), measured=False).case()
    for hook, error, message in [
        ("load", 209, "load cast on cuda:0: hipErrorNoBinaryForGpu"),
        ("get_function", 500, "load cast on cuda:0: hipErrorNotFound"),
        ("launch", 701, "launch cast on cuda:0: hipErrorLaunchOutOfResources"),
    ]:
        machine.errors = {hook: error}
        with pytest.raises(KernelError, match=f"{message}, the stand-in's own words"):
            conformance.mismatch(quantize, case, first, CPU)
        assert machine.library.hipPeekAtLastError() == 0
    machine.errors = {"launch": 4321}
    with pytest.raises(KernelError, match=r"launch cast .* 4321 .* hip-python .*TWIN8_KERNELS=0"):
        conformance.mismatch(quantize, case, first, CPU)
    machine.errors = {}
    assert conformance.mismatch(quantize, case, first, CPU) is None
    with pytest.raises(KernelError, match="cuda:2: hipErrorInvalidDevice"):
        open_gpu(2)


def first_use(machine, library):
    x = torch.tensor([[1.0, 2.0]])
    send_cpu_tensors_to(open_gpu(0))

    with pytest.MonkeyPatch.context() as capture:
        capture.setattr(conformance, "is_capturing", lambda _: True)
        twin8.cast_transpose(x, scale=1.0)
    assert machine.launches == ["cast_transpose"]
    for _ in range(2):
        assert hex_of(twin8.cast_transpose(x, scale=1.0)[1]) == "38 40"
    twin8.cast_transpose(x.repeat(3, 1), scale=1.0)
    assert len(machine.launches) == 4 + 1  # one check

    machine._launch = lambda *_: None  # hardware that writes nothing
    for _ in range(2):
        with pytest.raises(KernelError, match=r"first check on AMD .* differ.*TWIN8_KERNELS=0"):
            twin8.quantize(x)

    os.environ["TWIN8_KERNELS"] = "0"
    assert open_gpu(1) is None
    assert twin8.get_format("e4m3", "cuda:1").dtype == torch.float8_e4m3fnuz


def graphs(machine, library):
    def counter(name):
        return ctypes.c_int.in_dll(machine.library, name)

    runtime = open_gpu(1).runtime
    runtime.begin_capture(stream := runtime.new_stream())
    graph = runtime.end_capture(stream)
    for each in STREAMS:
        runtime.launch_graph(graph, each)
    assert (counter("graph_launches").value, counter("live_handles").value) == (2, 1)
    runtime.destroy_graph(graph)
    assert counter("live_handles").value == 0

    counter("capture_error").value = 901
    with pytest.raises(KernelError, match="hipErrorStreamCaptureInvalidated"):
        runtime.end_capture(stream)
    assert (machine.library.hipPeekAtLastError(), machine.current_device) == (0, 0)


def two_runtimes(machine, library):
    other = Path(library).parent.with_name("other") / "libamdhip64.so.7"
    ctypes.CDLL(str(other))
    with pytest.raises(SetupError, match="two HIP runtimes are loaded") as refusal:
        open_gpu(0)
    assert str(other) in str(refusal.value)
    assert library in str(refusal.value)


def another_runtime_first_on_the_path(machine, library):
    """hip-python 10 is steered to torch's copy. An older one cannot be, and is refused."""
    if rocm._search_module():
        assert open_gpu(0).target.multiprocessors == 304
    else:
        with pytest.raises(SetupError, match="would not open PyTorch's HIP runtime"):
            open_gpu(0)
    assert rocm.runtime_library() == Path(library).resolve()


if __name__ == "__main__":
    name, library = sys.argv[1:]
    globals()[name](Machine(library), library)
    print("passed")
