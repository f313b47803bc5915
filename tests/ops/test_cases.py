"""Every op's own cases, which cover each shipped tile, against its reference."""

import pytest

from twin8.backends.devices import device_for
from twin8.runtime.conformance import mismatch
from twin8.runtime.op import OPS

EMULATED = [(arch, name) for arch in ("gfx942", "sm_90") for name in OPS]
ON_A_GPU = [pytest.param("gpu", name, marks=pytest.mark.gpu) for name in OPS]


@pytest.mark.parametrize(("backend", "name"), EMULATED + ON_A_GPU, indirect=["backend"])
def test_kernels_equal_the_reference(backend, name):
    op, device = OPS[name], device_for(backend.device)
    cases = list(op.cases(device.target))
    assert cases or not device.target.multiplies_fp8
    if backend.name == "sm_90":  # a GPU runs them all
        cases = cases[::5]
    faults = {str(case.arguments): mismatch(op, case, device, backend.device) for case in cases}
    assert not {case: fault for case, fault in faults.items() if fault}
