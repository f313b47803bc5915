"""The count of bank conflicts, on accesses whose conflicts are known."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import twin8
from tests.support import llvm_tool
from twin8.backends.devices import device_for
from twin8.backends.emulator.banks import BankCycles, count_bank_cycles
from twin8.backends.interface import KernelSpec
from twin8.common.errors import KernelError
from twin8.runtime.executor import executor_for
from twin8.runtime.plan import Launch, members_of, plan_of

pytestmark = pytest.mark.usefixtures("emulator")
both_targets = pytest.mark.parametrize("target", ["gfx942", "sm_90"])

THREAD = torch.arange(128, dtype=torch.int32)


def launch(target, size, *rows, write=False, meets=False, blocks=1, reverse_lanes=False):
    offsets, path = torch.stack(rows), str(Path(__file__).with_name("bank_probes.cu"))
    numbers = {"bytes": size, "is_write": int(write), "turns": len(rows) - 1, "meets": int(meets)}

    def steps(buffer):
        arguments = {"offsets": buffer, **numbers}
        spec = KernelSpec("bank_probe", path, (), members_of(arguments), len(THREAD))
        buffer.planner.plan.steps.append(Launch(spec, (blocks, 1, 1), arguments))

    with twin8.emulate(target, reverse_lanes=reverse_lanes):
        device = device_for(offsets.device)
        executor_for(plan_of(steps, (), [offsets], device.target), device, [offsets])(offsets)


def cycles(*arguments, **options):
    with count_bank_cycles() as totals:
        launch(*arguments, **options)
    return totals["bank_probe"]


def only(offsets):
    return torch.tensor([offsets.get(thread, -1) for thread in range(128)], dtype=torch.int32)


@both_targets
@pytest.mark.parametrize(
    ("size", "stride", "phases", "degree"),
    [
        (1, 1, 4, 1),
        (1, 128, 4, 32),
        (4, 4, 4, 1),
        (4, 8, 4, 2),
        (4, 132, 4, 1),
        (8, 8, 8, 1),
        (8, 32, 8, 4),
        (16, 16, 16, 1),
        (16, 128, 16, 8),
        (32, 32, 32, 2),  # two instructions
    ],
)
def test_strided_accesses(target, size, stride, phases, degree):
    assert cycles(target, size, THREAD * stride) == (degree * phases, phases, 0, 0)
    assert cycles(target, size, THREAD * stride, write=True) == (0, 0, degree * phases, phases)


@both_targets
def test_equal_words_are_broadcast(target):
    assert cycles(target, 16, THREAD * 0).ratio == 1
    assert cycles(target, 4, THREAD % 2 * 128).ratio == 2


@pytest.mark.parametrize("lane", [0, 5, 10, 15, 35, 47])
def test_which_lanes_share_a_phase_of_16_bytes(lane):
    def sharing(target, write):
        others = (other for other in range(64) if other != lane)
        pairs = {o: cycles(target, 16, only({lane: 0, o: 128}), write=write) for o in others}
        return {lane, *(other for other, counted in pairs.items() if counted.ratio == 2)}

    consecutive = {*range(lane // 8 * 8, lane // 8 * 8 + 8)}
    first = lane // 4 * 4
    second = {0: 20, 4: 16, 8: 28, 12: 24}[first % 32] + lane // 32 * 32
    assert sharing("gfx942", False) == {*range(first, first + 4), *range(second, second + 4)}
    assert sharing("gfx942", True) == sharing("sm_90", False) == consecutive


def assert_skipped_accesses_stay_aligned(target, **options):
    """Lanes 0 and 1 conflict only in the last access, before which lane 1 has skipped one."""
    first, last = only({0: 4}), only({0: 0, 1: 128})
    assert cycles(target, 4, first, last, **options) == (3, 2, 0, 0)
    assert cycles(target, 4, only({}), first, last, meets=True, **options) == (3, 2, 0, 0)


@both_targets
@pytest.mark.parametrize("reverse_lanes", [False, True])
def test_a_skipped_access_does_not_shift_the_next(target, reverse_lanes):
    assert_skipped_accesses_stay_aligned(target, reverse_lanes=reverse_lanes)


def test_call_sites_are_told_apart_under_clang_too(sources, monkeypatch):
    monkeypatch.setenv("CXX", llvm_tool("clang++"))
    assert_skipped_accesses_stay_aligned("gfx942")


@both_targets
def test_each_turn_of_a_loop_is_an_instruction(target):
    assert cycles(target, 4, only({}), THREAD * 4, THREAD * 4 + 512, THREAD * 8) == (16, 12, 0, 0)


def test_totals_cover_the_blocks_and_launches_of_this_thread_within_the_block():
    with count_bank_cycles() as totals:
        launch("gfx942", 4, THREAD * 16, blocks=3)
        launch("gfx942", 4, THREAD * 4, write=True)
        ThreadPoolExecutor(1).submit(launch, "gfx942", 4, THREAD * 4).result()
    launch("gfx942", 4, THREAD * 4)
    (total,) = totals.values()
    assert total == BankCycles(read=48, conflict_free_read=12, write=4, conflict_free_write=4)
    assert (total.read_ratio, total.write_ratio, total.ratio) == (4, 1, 3.25)


def test_a_users_kernel_is_refused():
    kernel = twin8.Kernel("__global__ void fill(float* x) { *x = 1; }", "fill")
    refused = pytest.raises(KernelError, match="cannot count the bank conflicts of fill")
    with twin8.emulate("gfx942"), count_bank_cycles(), refused:
        kernel(torch.zeros(1), grid=1, block=1)
