"""The launches that the CUDA runtime asks for, with the driver's calls replaced."""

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
    config = cuda.CudaRuntime(0)._config(KernelSpec("k", "k.cu", (), 0, (), 32, cluster=2), 2, 0)
    asked = [each.id.name.removeprefix("CU_LAUNCH_ATTRIBUTE_") for each in config.attrs]
    assert asked == ["CLUSTER_DIMENSION"] + ["PROGRAMMATIC_STREAM_SERIALIZATION"] * uses_pdl
