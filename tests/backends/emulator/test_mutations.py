"""The conformance cases can fail: each fault planted here must be found."""

import pytest
import torch

import twin8
from tests.support import E4M3, E4M3FNUZ
from twin8.backends.devices import device_for
from twin8.common.errors import KernelError
from twin8.common.formats import Format
from twin8.ops.cast import cases as cast_cases
from twin8.ops.cast.problem import Recipe
from twin8.ops.gemm import cases as gemm_cases
from twin8.runtime import conformance
from twin8.runtime.op import OPS

CPU = torch.device("cpu")
CASE = cast_cases.Inputs(torch.bfloat16, Recipe(Format(E4M3FNUZ, 224.0)), measured=False)

pytestmark = pytest.mark.usefixtures("emulator")


def verdict(inputs=CASE, target="gfx942", **options):
    case = inputs.case()
    with twin8.emulate(target, **options):
        try:
            return conformance.mismatch(OPS[case.op], case, device_for(CPU), CPU) or "passes"
        except KernelError as error:
            return str(error)


def test_the_copy_passes_before_it_is_changed(sources):
    assert verdict() == verdict(CASE._replace(measured=True)) == "passes"


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_a_removed_barrier(sources, target, reverse):
    sources("kernels/cast/tile_routine.cuh", "block_barrier();", ";")
    assert "races with thread" in verdict(target=target, reverse_lanes=reverse)


def test_assuming_32_lanes(sources):
    sources("platform/hip.cuh", "distance = kWave / 2", "distance = 16")
    with twin8.emulate("gfx942"):
        found = [twin8.quantize(row).scale == 1 / 224 for row in torch.eye(256)[:252:4]]
    assert found == [True] * 32 + [False] * 31
    assert "differ" in verdict(CASE._replace(measured=True))


def test_a_kernel_that_counts_waves_of_32(sources):
    sources("kernels/block.cuh", "kWave", "32")
    assert verdict(target="sm_90") == "passes"
    assert verdict() != "passes"


def test_dropping_the_clamp_before_amds_conversion(sources):
    sources("kernels/fp8.cuh", "clamp_number(scaled, max_)", "scaled")
    assert "elements of result 0 differ" in verdict()


def test_clamping_a_nan_on_amd(sources):
    sources("kernels/fp8.cuh", "is_nan(scaled) ? scaled : clamp_number", "clamp_number")
    sources("kernels/fp8.cuh", "multiply_add(real, zero_, scaled)", "scaled")
    assert "for 128" in verdict()


def test_the_order_of_a_structs_fields_is_the_sources_alone(sources):
    sources("kernels/cast/prologue.cuh", "u8* q;\n  u8* qt;", "u8* qt;\n  u8* q;")
    assert verdict() == "passes"


def test_a_field_that_the_launch_leaves_out(sources):
    sources("kernels/cast/prologue.cuh", "u8* q;\n", "u8* q;\n  u8* added;\n")
    assert "has more fields than its launch's" in verdict()


@pytest.mark.parametrize(
    ("target", "old", "new"),
    [
        ("gfx942", "(of_w[1], of_x[1], c)", "(of_x[1], of_w[1], c)"),
        ("sm_90", "lower[first], upper[first + 1]", "upper[first + 1], lower[first]"),
    ],
)
def test_a_wrong_lane_layout_for_the_tensor_cores(sources, target, old, new):
    dtype = E4M3FNUZ if target == "gfx942" else E4M3
    case = gemm_cases.Inputs("portable-64x64", (dtype, dtype), shape=(20, 40, 144))
    assert verdict(case, target, reverse_lanes=True) == "passes"
    sources("platform/matrix.cuh", old, new)
    assert "elements of result 0 differ" in verdict(case, target)
