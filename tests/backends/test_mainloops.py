"""What the shared mainloops compile to for gfx942. Without the card, these counts are its speed."""

import functools
from typing import NamedTuple

import pytest
import torch

from tests.ops.gemm.support import tiles_of
from tests.support import E4M3, E4M3FNUZ, llvm_tool, require_toolchain
from twin8.backends.devices import emulate
from twin8.backends.emulator.banks import count_bank_cycles
from twin8.backends.emulator.runtime import TARGETS
from twin8.backends.launcher import build
from twin8.cli.compile import chosen_compiler
from twin8.cli.compile_report import step_counts, valu_per_weight
from twin8.cli.occupancy import occupancy
from twin8.common.target import Target
from twin8.ops.attention.cases import Attending, Form
from twin8.ops.gemm import cases as fp8_cases
from twin8.ops.gemm.problem import Options
from twin8.ops.grouped import cases as grouped_cases
from twin8.ops.int_gemm import cases as int_cases
from twin8.ops.int_gemm.packing import ORDERS
from twin8.runtime.conformance import kernels_of
from twin8.runtime.op import OPS

MI300X = Target("gfx942", 304)
BLOCKS = {
    "tensor": ((), ()),
    "row": ((1, 0), (1, 0)),
    "block": ((1, 128), (128, 128)),
    "wgrad": ((1, 128), (1, 128)),
}
INTS = {"int4": (4, 0, 0), "int4-groups": (4, 128, 1), "int8": (8, 0, 0), "int8-groups": (8, 32, 1)}
SMALL_GROUPS = {"int4-groups64": (4, 64, 1), "int4-groups32": (4, 32, 1)}
TILES, INT_TILES = (
    [f"{tile.rows}x{tile.cols}" for tile in tiles_of("portable", op)]
    for op in ("linear", "int_linear")
)
LOW_TILES, LOW_INT_TILES = (
    [t for t in each if t[:2] in ("16", "32")] for each in (TILES, INT_TILES)
)


class Kernel(NamedTuple):
    form: str
    shape: str  # a tile, or a head size
    dtype: torch.dtype = torch.bfloat16
    is_grouped: bool = False

    def __str__(self):
        remarks = "-fp16" * (self.dtype == torch.float16) + "-grouped" * self.is_grouped
        return f"{self.form}-{self.shape}{remarks}"

    def case(self, target):
        name, fp8 = f"portable-{self.shape}-split1", E4M3FNUZ if target.is_amd else E4M3
        if self.form.startswith("attention"):
            call = Attending("portable", Form(int(self.shape), int(self.shape), self.dtype), fp8)
            is_forward = self.form == "attention"
            return OPS[self.form], call.forward_case() if is_forward else call.backward_case()
        if form := (INTS | SMALL_GROUPS).get(self.form):
            inputs = int_cases.Inputs(*form, ORDERS[target.wave], name, self.dtype)
            if self.is_grouped:
                return OPS["grouped_int_linear"], grouped_cases.IntInputs(inputs).case()
            return OPS["int_linear"], inputs.case()
        if self.is_grouped and self.form == "wgrad":
            return OPS["grouped_wgrad"], grouped_cases.WgradInputs(
                name, (fp8, fp8), (1, 128)
            ).case()
        if self.is_grouped:
            inputs = grouped_cases.Fp8Inputs(name, (fp8, fp8), BLOCKS[self.form])
            return OPS["grouped_linear"], inputs.case()
        options = Options(*BLOCKS[self.form], None, self.dtype, False)
        return OPS["linear"], fp8_cases.Inputs(name, (fp8, fp8), options).case()


ATTENTION = [Kernel("attention", "128"), Kernel("attention", "64")]
EVERY = [
    *(Kernel(form, tile) for form in ("row", "block", "wgrad") for tile in TILES),
    *(Kernel(form, tile) for form in INTS for tile in INT_TILES),
    *ATTENTION,
]

pytestmark = pytest.mark.xdist_group("mainloops")


@pytest.fixture(params=["hiprtc", "clang"])
def compiled(request):
    require_toolchain("gfx942" if request.param == "hiprtc" else "clang")
    llvm_tool("llvm-objdump")
    return functools.partial(counted, request.param)


@functools.cache
def counted(compiler_name, kernel):
    """Its spec, its resources, and the counts of one K step."""
    compiler, specs = (
        chosen_compiler(MI300X, compiler_name),
        kernels_of(*kernel.case(MI300X), MI300X),
    )
    spec = next(each for each in specs if not each.name.endswith(("_tiles", "_rows", "_finish")))
    code = build(spec, MI300X, compiler).code
    return spec, compiler.resources(code), step_counts(spec, code)


@pytest.mark.parametrize("kernel", EVERY, ids=str)
def test_all_state_stays_in_its_registers_and_loads_stay_in_flight(compiled, kernel):
    spec, resources, step = compiled(kernel)
    assert resources.spill_bytes == 0
    assert step.accumulator_moves == 0
    assert step.full_waits == 0
    assert step.wide_overlap >= 0.75
    assert occupancy(spec, resources, MI300X).blocks >= 2


@pytest.mark.parametrize(
    "kernel",
    [
        *(
            Kernel(form, tile)
            for form in ("row", "block", "wgrad")
            for tile in ("128x128", "16x128")
        ),
        *(Kernel(form, tile) for form in ("int4-groups", "int8") for tile in ("64x128", "16x128")),
    ],
    ids=str,
)
def test_groups_keep_the_dense_counts(compiled, kernel):
    _, _, dense = compiled(kernel)
    spec, resources, step = compiled(kernel._replace(is_grouped=True))
    assert resources.spill_bytes == 0
    assert occupancy(spec, resources, MI300X).blocks >= 2
    assert step == dense


@pytest.mark.parametrize(("form", "most_valu"), [("tensor", 0.3), ("row", 0.3), ("block", 1.2)])
def test_the_large_tile_is_bound_by_its_mfmas(compiled, form, most_valu):
    *_, step = compiled(Kernel(form, "128x128"))
    assert step.mfma_cycles >= 1024
    assert step.lds_bytes_per_16_cycles <= 4.2
    assert step.valu_per_16_cycles <= most_valu


@pytest.mark.parametrize(
    "kernel",
    [
        *(Kernel(form, tile) for form in ("row", "block") for tile in LOW_TILES),
        *(Kernel(form, tile) for form in INTS for tile in LOW_INT_TILES),
    ],
    ids=str,
)
def test_a_low_tile_streams_its_weights(compiled, kernel):
    spec, _, step = compiled(kernel)
    defines = dict(spec.defines)
    step_bytes = defines["TILE_COLS"] * 128 * defines.get("BITS", 8) // 8
    assert 16 * step.streaming_loads * spec.threads == step_bytes
    # One block has this many in flight when it waits for the oldest step.
    assert (defines["RING"] - 1) * step_bytes >= 2**14
    assert step.bytes_in_flight * spec.threads >= defines["RING"] * step_bytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("form", ["int4", "int4-groups"])
@pytest.mark.parametrize("tile", LOW_INT_TILES)
def test_an_int4_weight_takes_few_instructions(compiled, tile, form, dtype):
    spec, _, step = compiled(Kernel(form, tile, dtype))
    assert valu_per_weight(spec, step) <= 2.5


@pytest.mark.parametrize(("form", "most"), [("int4-groups64", 2.55), ("int4-groups32", 2.9)])
def test_small_groups_add_only_their_own_arithmetic(compiled, form, most):
    spec, _, step = compiled(Kernel(form, "16x128"))
    assert valu_per_weight(spec, step) <= most


@pytest.mark.parametrize("kernel", ATTENTION, ids=str)
def test_a_wave_of_attention_has_32_queries(compiled, kernel):
    *_, step = compiled(kernel)
    gemm, totals = 32 * 128 * int(kernel.shape), 32 * 128 * 16
    assert step.mfmas == gemm / (16 * 16 * 16) + (gemm + totals) / (16 * 16 * 32)
    assert step.lds_bytes_per_16_cycles <= 5
    assert (
        step.lds_reads == step.lds_bytes_read / 16
    )  # as the emulator's count of conflicts assumes


@pytest.mark.parametrize("size", ["64", "128", "256"])
def test_attentions_backward_pass_has_no_scratch(compiled, size):
    assert compiled(Kernel("attention_gradients", size))[1].spill_bytes == 0


@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
@pytest.mark.parametrize(
    "kernel",
    [*(Kernel("row", t) for t in TILES), *(Kernel("int4", t) for t in INT_TILES), *ATTENTION],
    ids=str,
)
def test_shared_memory_has_no_bank_conflicts(emulator, kernel, arch):
    op, case = kernel.case(TARGETS[arch])
    arguments = case.arguments()
    with emulate(arch), count_bank_cycles() as totals:
        op(*arguments)
    (cycles,) = totals.values()
    assert cycles.read_ratio == cycles.write_ratio == 1
