"""All that follows from one kernel file and one `Op`."""

import re

import pytest
import torch

import twin8
from tests.runtime import support
from tests.runtime.support import add_scaled, add_scaled_, with_kernels
from tests.support import keep_cases, require_toolchain
from twin8.backends.devices import device_for
from twin8.common.errors import KernelError
from twin8.common.target import Target
from twin8.runtime import conformance
from twin8.runtime.op import OPS, every_case
from twin8.runtime.plan import launch


@pytest.fixture
def declared(monkeypatch):
    """As its declaration left it. The other ops lose their cases, only to save time."""
    keep_cases(monkeypatch, None)
    monkeypatch.setitem(OPS, add_scaled.name, add_scaled)


def test_selftest_finds_it_and_can_fail_it(declared, emulator, twin8_command, monkeypatch):
    status, out, _ = twin8_command("selftest", "--emulate", "gfx942")
    assert (status, bool(re.search(r"add_scaled +1 +0", out))) == (0, True)
    monkeypatch.setattr(add_scaled, "reference", lambda x, y, factor: x - factor * y)
    status, out, _ = twin8_command("selftest", "--emulate", "gfx942")
    assert (status, "FAILED add_scaled" in out) == (1, True)


@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
def test_compile_finds_it(declared, twin8_command, tmp_path, arch):
    require_toolchain(arch)
    assert twin8_command("compile", "--target", arch, "--out", tmp_path)[0] == 0
    (path,) = tmp_path.iterdir()
    assert (path.name.partition("-")[0], path.read_bytes()[:4]) == ("add_scaled", b"\x7fELF")


@with_kernels
def test_conformance_finds_it_and_compares_written_arguments(backend, declared, monkeypatch):
    device = device_for(backend.device)
    ((op, case),) = every_case(device.target)
    assert op is add_scaled
    for each in (add_scaled, add_scaled_):
        assert conformance.mismatch(each, case, device, backend.device) is None
    monkeypatch.setattr(add_scaled_, "reference", lambda *_: None)
    assert "written argument 0" in conformance.mismatch(add_scaled_, case, device, backend.device)


def test_it_is_checked_at_first_use_on_unproven_hardware(emulator, plans, monkeypatch):
    monkeypatch.setattr(Target, "is_unproven", True)
    monkeypatch.setattr(add_scaled, "reference", lambda x, y, factor: x)
    conformance._check_once.cache_clear()
    for _ in range(2):
        with twin8.emulate("gfx942"), pytest.raises(KernelError, match=r"first check.*add_scaled"):
            add_scaled(torch.ones(2), torch.ones(2), 1.0)


@pytest.mark.heavy
@pytest.mark.parametrize("op", [add_scaled, add_scaled_], ids=lambda op: op.name)
def test_it_is_a_pytorch_op_with_a_fake(backend, op):
    overload = getattr(torch.ops.twin8, op.name).default
    arguments = backend.tensor([1, 2]), backend.tensor([10, 20]), 2.0
    assert set(torch.library.opcheck(overload, arguments).values()) == {"SUCCESS"}
    result = overload(*arguments)
    assert (arguments[0] if result is None else result).tolist() == [21, 42]


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (lambda *given: next(support.plan(*given)), "must yield its steps"),
        (lambda target, *_: (launch(target, "k.cu", 1, n, {}, {}) for n in [96]), "waves of 64"),
    ],
    ids=["returns its launch", "has part of a wave"],
)
def test_a_faulty_plan_is_an_error(emulator, plans, monkeypatch, plan, message):
    monkeypatch.setattr(add_scaled, "plan", plan)
    with twin8.emulate("gfx942"), pytest.raises((TypeError, ValueError), match=message):
        add_scaled(torch.ones(2), torch.ones(2), 1.0)


@with_kernels
def test_conformance_notices_a_result_that_the_reference_lacks(backend, monkeypatch):
    device = device_for(backend.device)
    (case,) = add_scaled.cases(device.target)
    monkeypatch.setattr(add_scaled, "reference", lambda *_: None)
    assert "result 0" in conformance.mismatch(add_scaled, case, device, backend.device)
