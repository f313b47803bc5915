"""The counts of a main loop, on listings with known answers."""

import pytest

from twin8.cli.machine_code import Loop, main_loop_in
from twin8.common.errors import KernelError

MFMA = "v_mfma_f32_16x16x32_fp8_fp8 v[0:3], v[4:5], v[6:7], v[0:3]"
LOAD = "global_load_dwordx4 v[8:11], v[12:13], off"
VALU = "v_add_f32_e32 v1, v2, v3"


def counts(*lines):
    """Lays them out as llvm-objdump does. A branch names a label, which ends with a colon."""
    code, labels = [], {}
    for line in lines:
        if line.endswith(":"):
            labels[line[:-1]] = len(code)
        else:
            code.append(line)
    listing = "k:\tfile format elf64-amdgpu\n\nDisassembly of section .text:\n\n1a00 <k>:\n"
    for i, line in enumerate([*code, "s_endpgm"]):
        name, _, operands = line.partition(" ")
        if "branch" in name:
            operands = (labels[operands] - i - 1) % 2**16
        listing += f"\t{name} {operands}    // {0x1A00 + 4 * i:012X}: BF800000\n"
    return main_loop_in(listing)


def looped(*lines):
    return counts("top:", *lines, "s_cbranch_scc1 top")


def test_every_count_of_a_loop_and_none_from_outside_it():
    loop = counts(
        *(LOAD, MFMA, VALU, "s_barrier"),
        "top:",
        "s_waitcnt vmcnt(0) lgkmcnt(0)",
        MFMA,
        "ds_write_b128 v1, v[8:11]",
        "ds_write2_b32 v1, v2, v3 offset1:1",
        "s_barrier",
        f"{LOAD} nt",
        "buffer_load_dwordx4 v[8:11], v1, s[0:3], 0 offen sc1 nt",
        "global_load_dwordx2 v[8:9], v[12:13], off nt",
        "global_load_ushort v8, v[12:13], off",
        "buffer_load_dword v1, s[0:3], 0 offen lds",
        "s_load_dwordx4 s[4:7], s[0:1], 0x94",
        "ds_read_b128 v[4:7], v1",
        "ds_read2st64_b64 v[4:7], v1 offset1:4",
        "ds_read_u16_d16_hi v4, v1",
        "ds_bpermute_b32 v1, v2, v3",
        "s_waitcnt lgkmcnt(0)",
        *(MFMA, MFMA, "v_mfma_f32_32x32x8_bf16 a[0:15], v[4:5], v[6:7], a[0:15]"),
        *(VALU, VALU, VALU, "v_accvgpr_read_b32 v1, a0", "v_accvgpr_write_b32 a0, v1"),
        "s_cbranch_scc1 top",
        *(MFMA, VALU, "s_waitcnt vmcnt(0)"),
    )
    assert loop == Loop(
        mfmas=4,
        mfma_cycles=80,
        valu=5,
        skipped_valu=0,
        lds_reads=3,
        lds_bytes_read=34,
        lds_bytes_written=28,
        accumulator_moves=2,
        loads=5,
        streaming_loads=2,
        barriers=1,
        full_waits=1,
        overlap=0.75,
        wide_overlap=0.75,
        bytes_in_flight=46,
    )
    assert (loop.valu_per_16_cycles, loop.lds_bytes_per_16_cycles) == (1, 6.8)
    assert loop.per_step(2) == (2, 40, 2.5, 0, 1.5, 17, 14, 1, 2.5, 1, 0.5, 0.5, 0.75, 0.75, 46)


@pytest.mark.parametrize(
    ("lines", "overlap", "in_flight"),
    [
        ((LOAD, "s_waitcnt vmcnt(0)", MFMA), 0, 16),
        ((MFMA, "s_waitcnt vmcnt(0)", MFMA, LOAD), 0.5, 16),  # from the iteration before
        ((LOAD, LOAD, "s_waitcnt vmcnt(1)", MFMA), 1, 48),
        ((LOAD, "s_waitcnt vmcnt(3)", MFMA), 1, 64),  # three iterations ahead
        ((LOAD, "global_store_dword v[0:1], v2, off", "s_waitcnt vmcnt(1)", MFMA), 0, 16),
        (("scratch_load_dword v1, off, off", MFMA), 0, 0),
    ],
)
def test_loads_in_flight(lines, overlap, in_flight):
    loop = looped(*lines)
    assert (loop.overlap, loop.bytes_in_flight) == (overlap, in_flight)


def test_the_load_of_a_scale_is_not_a_wide_one():
    loop = looped(LOAD, "global_load_dword v1, v[2:3], off", MFMA, "s_waitcnt vmcnt(1)", MFMA)
    assert (loop.overlap, loop.wide_overlap) == (1, 0.5)


def test_a_rotated_loop_with_a_block_out_of_line_is_counted_in_the_order_that_it_runs():
    loop = counts(
        "s_branch head",
        *("multiply:", MFMA, "s_cbranch_vccnz end"),
        *("head:", "s_waitcnt vmcnt(0)", MFMA, "s_cbranch_scc0 multiply", "s_branch fetch"),
        *("end:", VALU, "s_endpgm"),
        *("fetch:", LOAD, "s_branch multiply"),
    )
    assert (loop.mfmas, loop.valu, loop.loads, loop.overlap) == (2, 0, 1, 0.5)


def test_a_backward_branch_need_not_be_a_loop():
    assert counts("s_branch far", "back:", MFMA, "s_endpgm", "far:", MFMA, "s_branch back") is None


def test_a_uniform_branch_skips_a_mask_but_a_branch_on_lanes_skips_nothing():
    loop = looped(
        *(MFMA, "s_cbranch_scc1 masked", VALU, "v_accvgpr_read_b32 v1, a0", "masked:"),
        *("s_cbranch_execz some", VALU, VALU, VALU, "some:"),
        *("s_cbranch_scc1 waited", "s_waitcnt vmcnt(0)", "waited:"),
    )
    assert (loop.valu, loop.skipped_valu, loop.accumulator_moves, loop.full_waits) == (3, 2, 1, 1)


def test_only_one_side_of_a_choice_is_counted():
    loop = looped("s_cbranch_scc1 else", MFMA, "s_branch fi", "else:", MFMA, MFMA, VALU, "fi:")
    assert (loop.mfmas, loop.valu) == (2, 1)


def test_the_main_loop_has_the_most_cycles_and_is_not_the_one_over_tiles():
    wide = "v_mfma_f32_32x32x16_fp8_fp8 a[0:15], v[4:5], v[6:7], a[0:15]"
    loop = looped(
        VALU,
        *("first:", MFMA, MFMA, MFMA, "s_cbranch_scc1 first"),
        *("second:", wide, "lanes:", LOAD, "s_cbranch_execnz lanes", wide, "s_cbranch_scc1 second"),
        *[MFMA] * 9,
    )
    assert (loop.mfmas, loop.mfma_cycles, loop.valu, loop.loads) == (2, 64, 0, 1)


def test_a_loop_without_mfmas_is_not_counted():
    assert looped(LOAD, VALU) is None


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("v_mfma_f64_4x4x4_4b_f64 v[0:1], v[2:3], v[4:5], 0", "cycles of v_mfma_f64"),
        ("buffer_load_format_xy v[0:1], off, s[0:3], 0", "size of buffer_load_format_xy"),
        ("s_setpc_b64 s[0:1]", "cannot follow s_setpc_b64"),
        (".long 0xd3f30000", "cannot decode"),
    ],
)
def test_what_cannot_be_counted_is_an_error(line, message):
    with pytest.raises(KernelError, match=message):
        looped(MFMA, line)
