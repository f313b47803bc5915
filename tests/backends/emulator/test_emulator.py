"""What the emulator checks, and where it applies."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import twin8
from tests.support import E4M3, E4M3FNUZ, assert_casts_equal_reference, llvm_tool, python
from twin8.backends.devices import device_for
from twin8.backends.interface import KernelSpec, Member
from twin8.common.errors import KernelError
from twin8.ops.cast import reference
from twin8.runtime.executor import executor_for
from twin8.runtime.plan import Launch, plan_of

pytestmark = pytest.mark.usefixtures("emulator")
both_targets = pytest.mark.parametrize("target", ["gfx942", "sm_90"])


def probe(name, target="gfx942", reverse_lanes=False, **changes):
    path = str(Path(__file__).with_name("probes.cu"))
    spec = KernelSpec("probe", path, (("PROBE", name),), (Member("out"),), 128)._replace(**changes)
    out = torch.zeros(256, dtype=torch.int32)[64:192]

    def steps(buffer):
        buffer.planner.plan.steps.append(Launch(spec, (1, 1, 1), {"out": buffer}))

    with twin8.emulate(target, reverse_lanes=reverse_lanes):
        device = device_for(out.device)
        executor_for(plan_of(steps, (), [out], device.target), device, [out])(out)
    return out.tolist()


def test_waves_have_the_targets_width():
    assert probe("wave_maxima", "gfx942") == [63] * 64 + [127] * 64
    assert probe("wave_maxima", "sm_90") == [31] * 32 + [63] * 32 + [95] * 32 + [127] * 32


def test_the_order_of_threads_can_be_reversed():
    assert probe("arrival_order", "sm_90")[:5] == [4, 0, 32, 64, 96]
    assert probe("arrival_order", "sm_90", reverse_lanes=True)[:5] == [4, 96, 64, 32, 0]


def test_shared_memory_starts_poisoned():
    assert probe("unwritten_shared") == [-1] * 128


@both_targets
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("past_the_end", "thread 127: out-of-bounds 4-byte store"),
        ("before_the_start", "thread 0: out-of-bounds 4-byte load"),
        ("past_shared", "thread 127: out-of-bounds 4-byte store"),
        ("misaligned", "misaligned 16-byte store"),
        ("too_much_shared", "needs 65540 bytes of shared memory"),
        ("skipped_barrier", r"divergent barrier: thread 0 waits at probes.cu:\d+, .* has returned"),
        ("two_barriers", "divergent barrier: thread 0 waits at .* thread 64 waits at"),
        ("partial_wave", "divergent barrier: thread 0 has returned, .* waits for its wave"),
    ],
)
def test_a_fault_is_reported(target, name, message):
    with pytest.raises(KernelError, match=f"probe on emulated {target}: .*{message}"):
        probe(name, target)


def test_arguments_that_the_kernel_does_not_take():
    with pytest.raises(KernelError, match=r"takes \(out\), but its launch gives \(out, n\)"):
        probe("wave_maxima", members=(Member("out"), Member("n")))


def test_what_it_cannot_run_is_an_error():
    with pytest.raises(KernelError, match="the emulator cannot run probe"):
        probe("wave_maxima", cluster=2)


@both_targets
def test_it_never_calls_the_reference(target, monkeypatch):
    monkeypatch.setattr(reference, "quantize", None)
    with twin8.emulate(target):
        assert twin8.cast_transpose(torch.tensor([3.0]))[1].dequantize().item() == pytest.approx(3)


@both_targets
@pytest.mark.parametrize("shape", [(256, 256), (131, 197)], ids=str)
def test_reversed_lanes_change_nothing(target, shape):
    torch.manual_seed(0)
    with twin8.emulate(target, reverse_lanes=True):
        assert_casts_equal_reference(torch.randn(shape, dtype=torch.bfloat16))


def test_it_nests_ends_and_stays_in_its_thread():
    def stored():
        return twin8.quantize(torch.ones(2)).dtype

    with twin8.emulate("gfx942"):
        with pytest.raises(ZeroDivisionError), twin8.emulate("sm_90"):
            _ = (stored() == E4M3) / 0
        assert stored() == E4M3FNUZ
        assert ThreadPoolExecutor(1).submit(stored).result() == E4M3
    assert stored() == E4M3


def test_a_compiled_function_follows_the_emulated_target():
    compiled = torch.compile(lambda x: twin8.quantize(x).data, fullgraph=True, backend="aot_eager")
    assert compiled(torch.ones(2)).dtype == E4M3
    with twin8.emulate("gfx942"):
        assert compiled(torch.ones(2)).dtype == E4M3FNUZ
    assert compiled(torch.ones(2)).dtype == E4M3


def test_unknown_target():
    with pytest.raises(ValueError, match='target must be "gfx942" or "sm_90"'):
        twin8.emulate("gfx950").__enter__()


@both_targets
def test_clang_builds_it_too(target, sources, monkeypatch):
    monkeypatch.setenv("CXX", llvm_tool("clang++"))
    with twin8.emulate(target):
        assert "clang" in device_for(torch.device("cpu")).compiler.name
        assert_casts_equal_reference(torch.randn(130, 70).half())


def test_no_cxx_compiler_is_a_clear_error():
    done = python("-m", "twin8", "selftest", "--emulate", "gfx942", check=False, CXX="no-such-c++")
    assert done.returncode == 1
    assert "needs a C++ compiler, and CXX=no-such-c++ was not found" in done.stderr
