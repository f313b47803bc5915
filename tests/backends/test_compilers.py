"""Every kernel through the vendors' real compilers, and what comes out."""

import functools
import os
import re
import subprocess
import sys

import pytest
import torch

from tests.support import KERNELS, llvm_tool, require_toolchain
from twin8.backends import amdgpu, cuda, source
from twin8.backends.devices import compiler_for
from twin8.backends.launcher import build
from twin8.cli.compile import every_kernel, label, labels
from twin8.cli.console import build_all
from twin8.common.errors import KernelError, SetupError
from twin8.common.target import Target, UnknownTargetError

MAIN_TARGETS = ("sm_90", "gfx942")
HOPPER_KERNELS = ("gemm", "int_gemm", "attention", "attention_backward")
TENSOR_CORE_KERNELS = (*HOPPER_KERNELS, "gemm_skinny", "decode_attention")
NEVER_CONVERTING = (
    *("dequantize", "decode_attention"),
    *("attention", "attention_backward", "attention_backward_finish"),
)
WIDTHS = {4: "dword", 8: "dwordx2", 16: "dwordx4"}

pytestmark = pytest.mark.xdist_group("compilers")


@functools.cache
def built(arch):
    require_toolchain(arch)
    target = Target(arch)
    compiler = compiler_for(target)
    specs = every_kernel(target)
    if arch not in MAIN_TARGETS:
        specs = covering(specs, any_kernels_values)
    elif not (torch.cuda.is_available() or os.environ.get("TWIN8_COMPILE_ALL")):
        specs = covering(specs, each_kernels_values)
    return compiler, build_all(specs, target, compiler)


def each_kernels_values(spec):
    return {(spec.name, define) for define in spec.defines}


def any_kernels_values(spec):
    """Targets differ in their instructions, and not in a tile's shape or a prologue."""
    chooses = ("ENCODING", "INPUT", "OUTPUT", "MANTISSA", "BYTES", "BITS")
    values = {define for define in spec.defines if define[0].endswith(chooses)}
    return {spec.name, *values, *(each_kernels_values(spec) if spec.name == "cast" else ())}


def covering(specs, values_of):
    """Few of them that together have every value."""
    missing = set().union(*map(values_of, specs))
    while missing:
        best = max(specs, key=lambda spec: len(values_of(spec) & missing))
        missing -= values_of(best)
        yield best


def disassembly(code, folder):
    (folder / "kernel").write_bytes(code.binary)
    command = [llvm_tool("llvm-objdump"), "-d", folder / "kernel"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    "arch", ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx90a", "gfx942", "gfx950"]
)
def test_every_kernel_compiles_within_its_resources(arch):
    compiler, codes = built(arch)
    in_fp8 = {name for name in KERNELS if name.startswith(("gemm", "attention"))} - {"gemm_finish"}
    expected = KERNELS - in_fp8 if arch in ("sm_80", "gfx90a") else KERNELS
    assert {spec.name for spec in codes} == expected | (
        {f"{name}_hopper" for name in HOPPER_KERNELS} if arch == "sm_90" else set()
    )
    assert len({*labels([*codes]).values()}) == len(codes)
    for spec, code in codes.items():
        registers, shared_bytes, spill_bytes = compiler.resources(code)
        assert code.binary.startswith(b"\x7fELF")
        # ptxas may spill a few words to fit one more block on an SM.
        is_tuned = arch == "sm_90" and spec.name not in TENSOR_CORE_KERNELS
        assert spill_bytes <= (0 if "gfx" in arch else 64 if is_tuned else 256), label(spec)
        assert "serialized" not in code.log, label(spec)  # ptxas gave up on overlapping wgmma
        assert registers > 0
        assert shared_bytes <= Target(arch).static_shared_bytes


def test_gfx942_code_is_what_was_planned(tmp_path):
    compiler, codes = built("gfx942")
    assert compiler.name.startswith("hipRTC")
    for spec, code in codes.items():
        defines, text = dict(spec.defines), disassembly(code, tmp_path)
        metadata = amdgpu.kernel_metadata(code.binary)
        waves = defines.get("WAVES_PER_SIMD", 2) if spec.name in TENSOR_CORE_KERNELS else 4
        assert metadata[".vgpr_count"] <= 512 // waves, label(spec)
        if spec.name in ("gemm", "gemm_skinny"):
            a, b = ({3: "fp8", 2: "bf8"}[defines[f"{name}_MANTISSA"]] for name in "WX")
            assert set(re.findall(r"v_mfma_(\w+)", text)) == {f"f32_16x16x32_{a}_{b}"}
        if spec.name in ("attention", "attention_backward"):
            in_16_bits = f"f32_16x16x16_{defines['INPUT'].lower()}"
            assert set(re.findall(r"v_mfma_(\w+)", text)) == {"f32_16x16x32_fp8_fp8", in_16_bits}
        if spec.name == "int_gemm":
            assert set(re.findall(r"v_mfma_(\w+)", text)) == {
                f"f32_16x16x16_{defines['INPUT'].lower()}"
            }
        assert "flat_" not in text, label(spec)
        assert not re.search("v_fma_mix(lo|hi)", text), label(spec)
        assert metadata[".wavefront_size"] == 64
        assert "scratch_" not in text
        if "LOAD_BYTES" in defines:
            wide_loads = text.count(f"global_load_{WIDTHS[defines['LOAD_BYTES']]} ")
            assert wide_loads >= defines.get("CHUNKS", defines.get("STORE_BYTES")), label(spec)
        rounds_to = None if spec.name in NEVER_CONVERTING else defines.get("ENCODING")
        conversion = {"E4M3Fnuz": {"fp8"}, "E5M2Fnuz": {"bf8"}}.get(rounds_to, set())
        assert set(re.findall(r"v_cvt_pk_([a-z]{2}8)_f32", text)) == conversion, label(spec)
        if defines.get("EXACT"):
            assert not re.search(r"global_(load|store)_u?(short|byte)", text), label(spec)
        writes_fp8 = not defines.get("SCALING", "").startswith("Unscaled")
        if defines.get("EXACT") and writes_fp8 and spec.name in ("cast_transpose", "transpose"):
            width = WIDTHS[defines["STORE_BYTES"]]
            assert re.search(rf"global_store_{width} .* nt", text), label(spec)


@pytest.mark.parametrize(("arch", "native"), [("gfx950", {"E4M3", "E5M2"}), ("gfx90a", set())])
def test_other_amd_targets_convert_in_hardware_only_what_they_can(arch, native, tmp_path):
    flat = {dict(s.defines)["ENCODING"]: c for s, c in built(arch)[1].items() if s.name == "cast"}
    converts = {
        name: re.search("v_cvt_pk_(fp|bf)8", disassembly(c, tmp_path)) for name, c in flat.items()
    }
    assert {name for name, found in converts.items() if found} == native


def amd_code(compiler, folder, body, preamble=""):
    """The disassembly of one statement over the platform's functions."""
    header = source.joined(source.COMMON / "platform/platform.cuh")
    kernel = f"using namespace twin8; TWIN8_KERNEL(64) probe(int* out, float* in) {{ {body} }}"
    text = "\n".join(["#define TWIN8_AMD 1", preamble, header, kernel])
    return disassembly(compiler.compile(text), folder)


@pytest.fixture(params=["gfx942", "clang"])
def gfx942_compiler(request):
    require_toolchain(request.param)
    target = Target("gfx942")
    if request.param == "clang":
        return amdgpu.Clang(target, amdgpu.find_clang())
    return compiler_for(target)


def test_a_product_is_rounded_to_fp16_by_an_instruction_that_keeps_minus_zero(
    gfx942_compiler, tmp_path
):
    body = "in += 4 * thread_index(); *out = floats_to_halves(in[0] * in[1], in[2] * in[3]);"
    text = amd_code(gfx942_compiler, tmp_path, body)
    assert "v_fma_mix" not in text
    assert text.count("v_cvt_f16_f32") == 2


def test_the_atomic_max_needs_only_one_of_clangs_two_builtins(gfx942_compiler, tmp_path):
    newer = "#define __hip_atomic_fetch_max deprecated"
    older = "#undef __MEMORY_SCOPE_DEVICE\n#define __scoped_atomic_fetch_max unknown"
    body = "atomic_max(out + thread_index(), 7);"
    by_newer, by_older = (amd_code(gfx942_compiler, tmp_path, body, c) for c in (newer, older))
    assert "global_atomic_smax" in by_newer
    assert by_newer == by_older


def test_packed_arguments_lie_where_gfx942_code_reads_them():
    compiler, codes = built("gfx942")
    for spec in codes:
        code, parameters = build(spec, Target("gfx942"), compiler)
        packed = [(each.offset, each.size) for each in parameters]
        declared = amdgpu.kernel_metadata(code.binary)[".args"]
        assert packed == [(argument[".offset"], argument[".size"]) for argument in declared]


@pytest.mark.parametrize("arch", ["sm_90", "gfx942", "gfx950"])
def test_a_failed_compile_shows_the_compilers_log(arch):
    require_toolchain(arch)
    with pytest.raises(KernelError, match="no_such_type"):
        compiler_for(Target(arch)).compile("no_such_type x;")


def test_nvrtc_too_old_for_the_target():
    require_toolchain("sm_90")
    with pytest.raises(SetupError, match=r"NVRTC 1\d\.\d+ cannot compile for sm_990"):
        compiler_for(Target("sm_990"))


@pytest.mark.parametrize(("arch", "built_for"), [("sm_103", 100), ("sm_121", 120), ("sm_89", 89)])
def test_a_minor_that_nvrtc_predates_gets_its_majors_code(monkeypatch, arch, built_for):
    require_toolchain("sm_120")
    of_cuda_12_8 = [80, 86, 87, 89, 90, 100, 101, 120]
    monkeypatch.setattr(
        cuda._bindings("nvrtc"), "nvrtcGetSupportedArchs", lambda: (0, of_cuda_12_8)
    )
    code = compiler_for(Target(arch)).compile('extern "C" __global__ void probe() {}')
    assert f"for 'sm_{built_for}'" in code.log
    with pytest.raises(SetupError, match="cannot compile for sm_110"):
        compiler_for(Target("sm_110"))


def test_nvrtc_too_new_for_the_driver():
    cuda.check_driver_runs((12, 9), (12, 2))
    with pytest.raises(SetupError, match=r"NVRTC 13.0 is too new .* CUDA 12.8"):
        cuda.check_driver_runs((13, 0), (12, 8))


def test_hiprtc_too_old_for_the_target(monkeypatch):
    monkeypatch.setattr(amdgpu, "_hiprtc_version", lambda: ((6, 3), ""))
    monkeypatch.setattr(amdgpu, "find_clang", lambda: None)
    with pytest.raises(SetupError, match=r"hipRTC 6.3 is too old for gfx950, which needs ROCm 7.0"):
        compiler_for(Target("gfx950"))


def test_bindings_for_another_cuda(monkeypatch):
    require_toolchain("sm_90")
    monkeypatch.setattr(torch.version, "cuda", "14.1")
    with pytest.raises(SetupError, match=r"does not match PyTorch's CUDA 14.1.*bindings==14"):
        compiler_for(Target("sm_90"))


def test_missing_bindings_name_their_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
    with pytest.raises(SetupError, match=r'Run: pip install "cuda-bindings==1\d'):
        compiler_for(Target("sm_90"))


@pytest.mark.parametrize("arch", ["sm_75", "gfx1100", "h100", "", "sm_90 -O0"])
def test_unknown_target(arch):
    with pytest.raises(UnknownTargetError, match="the targets are sm_80 and later"):
        Target(arch)
