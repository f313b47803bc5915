"""`twin8 compile` with --report, --only and --compiler."""

import re
import shutil
from pathlib import Path

import pytest

from tests.support import keep_cases, llvm_tool, require_toolchain
from twin8.backends import amdgpu
from twin8.backends.interface import KernelSpec, Member, Resources
from twin8.backends.launcher import build
from twin8.cli import compile as command
from twin8.cli import disassembly
from twin8.cli.compile_report import step_counts, valu_per_weight
from twin8.cli.occupancy import occupancy
from twin8.common.errors import SetupError
from twin8.common.target import Target


def cells(out, header):
    """Of the first row under the header that has this column."""
    lines = out.splitlines()
    at = next(i for i, line in enumerate(lines) if line.startswith("kernel") and header in line)
    return dict(zip(*(re.split(r"  +", line) for line in lines[at : at + 2]), strict=True))


@pytest.fixture
def no_compiling(monkeypatch):
    keep_cases(monkeypatch, "quantize", 1)
    monkeypatch.setattr(command, "build_all", lambda *_: pytest.fail("it began to compile"))


@pytest.mark.parametrize(("name", "toolchain"), [("hiprtc", "gfx942"), ("clang", "clang")])
def test_a_compiled_loop_is_counted_for_each_step_of_its_ring(name, toolchain):
    require_toolchain(toolchain)
    llvm_tool("llvm-objdump")
    target, path = Target("gfx942"), str(Path(__file__).with_name("counted.cu"))
    defines = ("RING", 3), ("BITS", 4), ("TILE_COLS", 64)
    spec = KernelSpec("counted", path, defines, (Member("data"), Member("steps")), 256)
    compiler = command.chosen_compiler(target, name)
    step = step_counts(spec, build(spec, target, compiler).code)
    assert compiler.name.lower().startswith(name)
    assert (step.mfmas, step.mfma_cycles, step.barriers, step.lds_bytes_read) == (2, 32, 1, 0)
    assert (step.loads, step.streaming_loads) == (1, 1)
    assert valu_per_weight(spec, step._replace(valu=80)) == 2.5
    assert valu_per_weight(spec._replace(defines=()), step) is None


@pytest.mark.parametrize(
    ("arch", "threads", "registers", "shared", "dynamic", "blocks", "waves"),
    [
        ("gfx942", 256, 20, 0, 0, 8, 8),
        ("gfx942", 256, 96, 0, 0, 5, 5),
        ("gfx942", 256, 168, 0, 0, 3, 3),
        ("gfx942", 256, 169, 0, 0, 2, 2),
        ("gfx942", 256, 512, 0, 0, 1, 1),
        ("gfx942", 512, 168, 0, 0, 1, 2),  # a second block would need four waves a SIMD
        ("gfx942", 64, 64, 32768, 0, 2, 0.5),
        ("gfx942", 64, 64, 21845, 0, 2, 0.5),  # a third, but for rounding
        ("gfx950", 256, 64, 65536, 0, 2, 2),
        ("sm_90", 32, 32, 0, 0, 32, 8),
        ("sm_90", 256, 128, 0, 0, 2, 4),
        ("sm_90", 128, 32, 1024, 113 * 1024, 1, 1),  # a half, but for the reserved KiB
        ("sm_89", 256, 32, 0, 0, 6, 12),
    ],
)
def test_occupancy(arch, threads, registers, shared, dynamic, blocks, waves):
    spec = KernelSpec("k", "k.cu", (), (), threads, dynamic)
    assert occupancy(spec, Resources(registers, shared, 0), Target(arch)) == (blocks, waves)


def test_the_report_of_an_amd_kernel(twin8_command, emulator, monkeypatch):
    require_toolchain("gfx942")
    llvm_tool("llvm-objdump")
    keep_cases(monkeypatch, "int_linear", 1)
    status, out, _ = twin8_command("compile", "--target=gfx942", "--report", "--only=int_gemm")
    resources, loop = cells(out, "registers"), cells(out, "MFMAs")
    assert status == 0
    assert resources["kernel"] == loop["kernel"]
    assert 1 <= float(resources["waves/SIMD"]) <= 8
    assert float(loop["cycles"]) >= 16 * float(loop["MFMAs"]) > 0
    assert float(loop["VALU/weight"]) > 0
    assert cells(out, "writes")["kernel"] == loop["kernel"]
    assert float(cells(out, "writes")["all"]) >= 1


def test_the_report_for_nvidia_has_no_loops_and_needs_no_objdump(twin8_command, monkeypatch):
    require_toolchain("sm_89")
    keep_cases(monkeypatch, "quantize", 1)
    monkeypatch.setattr(shutil, "which", lambda _: None)
    status, out, _ = twin8_command("compile", "--target=sm_89", "--report")
    assert status == 0
    assert int(cells(out, "registers")["blocks/SM"]) > 0
    assert "counted for AMD targets only" in out


def test_only_some_kernels_keep_the_names_that_they_have_among_all(
    twin8_command, tmp_path, monkeypatch
):
    require_toolchain("gfx942")
    keep_cases(monkeypatch, "quantize", 1)
    first = command.every_kernel(Target("gfx942"))[0]
    twins = [first, first._replace(defines=(*first.defines, ("UNUSED", 7)))]
    monkeypatch.setattr(command, "every_kernel", lambda _: twins)
    assert twin8_command("compile", "--target=gfx942", "--only=unused_7", "--out", tmp_path)[0] == 0
    written = [path.name for path in tmp_path.iterdir()]
    assert written == [f"{command.label(first)}-unused_7.gfx942.hsaco"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--target=gfx942 --report", 1, "needs llvm-objdump 17 or later"),
        ("--target=gfx942 --only=absent", 2, "no kernel for gfx942 has 'absent' in its name"),
        ("--target=gfx942 --compiler=clang", 1, "clang 20 or later is not on PATH"),
        ("--target=sm_90 --compiler=clang", 2, "--compiler is for AMD targets"),
    ],
)
def test_what_cannot_be_done_is_said_before_compiling(
    twin8_command, no_compiling, monkeypatch, arguments, status, message
):
    require_toolchain("gfx942")
    monkeypatch.setattr(shutil, "which", lambda _: None)
    got, out, err = twin8_command("compile", *arguments.split())
    assert (got, out) == (status, "")
    assert message in err


def test_clang_never_stands_in_for_a_chosen_hiprtc(monkeypatch):
    require_toolchain("clang")
    monkeypatch.setattr(amdgpu, "_hiprtc_version", lambda: ((6, 3), ""))
    with pytest.raises(SetupError, match="hipRTC is too old for gfx950"):
        command.chosen_compiler(Target("gfx950"), "hiprtc")


def test_rocms_own_objdump_is_found_and_an_old_one_is_not(tmp_path, monkeypatch):
    for folder, version in (("old", 14), ("new", 18)):
        program = tmp_path / folder / "llvm/bin/llvm-objdump"
        program.parent.mkdir(parents=True)
        program.write_text(f"#!/bin/sh\necho LLVM version {version}.0.0 amdgcn")
        program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "old"))
    monkeypatch.setenv("ROCM_HOME", str(tmp_path / "new"))
    assert disassembly.find_objdump() == str(program)
