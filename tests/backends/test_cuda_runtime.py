"""The launches that the CUDA runtime asks for, with the driver's calls replaced."""

import ctypes
import struct
from types import SimpleNamespace

import pytest
import torch

from tests.support import require_toolchain
from twin8.backends import cuda
from twin8.backends.interface import KernelSpec


@pytest.mark.parametrize(("switch", "uses_pdl"), [(None, True), ("1", True), ("0", False)])
def test_pdl_has_an_off_switch(monkeypatch, switch, uses_pdl):
    require_toolchain("sm_90")
    driver = cuda._bindings("driver")
    for call in ("cuInit", "cuDriverGetVersion", "cuDeviceGet", "cuDevicePrimaryCtxRetain"):
        monkeypatch.setattr(driver, call, lambda *_: (0, 13000))
    h100 = SimpleNamespace(major=9, minor=0, multi_processor_count=132, name="H100")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: h100)
    monkeypatch.delenv("TWIN8_PDL", raising=False)
    if switch:
        monkeypatch.setenv("TWIN8_PDL", switch)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: None)
    attributes = cuda.CudaRuntime(0)._attributes(KernelSpec("k", "k.cu", (), (), 32, cluster=2))
    names = (driver.CUlaunchAttributeID(*struct.unpack_from("I", each)).name for each in attributes)
    asked = [each.removeprefix("CU_LAUNCH_ATTRIBUTE_") for each in names]
    assert asked == ["CLUSTER_DIMENSION"] + ["PROGRAMMATIC_STREAM_SERIALIZATION"] * uses_pdl
