"""AMD's compilers: hipRTC, and a bare clang for targets that the installed hipRTC predates."""

import functools
import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from twin8.backends import rocm
from twin8.backends.interface import CodeObject, GpuCompiler, Resources
from twin8.common.errors import KernelError, SetupError
from twin8.common.target import Target

# hipRTC crashes the process on a target that it does not know, so versions are compared first.
_FIRST_HIP = {"gfx90a": (6, 0), "gfx942": (6, 0), "gfx950": (7, 0)}
_CLANG_VERSIONS = range(30, 19, -1)  # 20 is the first that knows gfx950
_METADATA_NOTE = b"\x20\0\0\0AMDGPU\0\0"  # NT_AMDGPU_METADATA and the padded owner

# hiprtcVersion() says 9.0 in every release, so the compiler is asked to write its version down.
_VERSION_PROBE = """
#define QUOTE(x) #x
#define TEXT(x) QUOTE(x)
extern "C" __attribute__((device, used)) const char version[] = "<<" TEXT(HIP_VERSION_MAJOR) "."
    TEXT(HIP_VERSION_MINOR) " " TEXT(HIP_VERSION_PATCH) " " __clang_version__ ">>";
"""


def compiler_for(target: Target) -> GpuCompiler:
    version, _ = _hiprtc_version()
    if version >= _FIRST_HIP[target.arch]:
        return Hiprtc(target)
    if clang := find_clang():
        return Clang(target, clang)
    raise SetupError(
        "hipRTC {}.{} is too old for {}, which needs ROCm {}.{}. ".format(
            *version, target.arch, *_FIRST_HIP[target.arch]
        )
        + f"Update ROCm, or install clang and lld {_CLANG_VERSIONS[-1]} or later."
    )


def kernel_metadata(binary: bytes, symbol: str = "") -> dict[str, Any]:
    """What the compiler recorded about the kernel with that symbol, or about the only one."""
    msgpack = rocm.require("msgpack")
    note = binary.index(_METADATA_NOTE)
    (size,) = struct.unpack_from("<I", binary, note - 4)
    start = note + len(_METADATA_NOTE)
    kernels = msgpack.unpackb(binary[start : start + size])["amdhsa.kernels"]
    (kernel,) = (each for each in kernels if symbol in ("", each[".name"]))
    return dict(kernel)


class _AmdCompiler:
    suffix = "hsaco"

    def __init__(self, target: Target) -> None:
        self.flags: tuple[str, ...] = (
            f"--offload-arch={target.arch}",
            "-std=c++17",
            "-O3",
            # Three things that bit-identical results depend on.
            "-ffp-contract=off",
            "-fno-gpu-flush-denormals-to-zero",
            "-fhip-fp32-correctly-rounded-divide-sqrt",
        )

    def resources(self, code: CodeObject, symbol: str = "") -> Resources:
        kernel = kernel_metadata(code.binary, symbol)
        return Resources(
            registers=kernel[".vgpr_count"],
            shared_bytes=kernel[".group_segment_fixed_size"],
            spill_bytes=kernel[".private_segment_fixed_size"],
        )


class Hiprtc(_AmdCompiler):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        version, self.build = _hiprtc_version()
        self.name = "hipRTC {}.{}".format(*version)

    def compile(self, source: str) -> CodeObject:
        return _run_hiprtc(source, self.flags)


class Clang(_AmdCompiler):
    def __init__(self, target: Target, program: str) -> None:
        super().__init__(target)
        self.flags += ("-x", "hip", "--cuda-device-only", "--no-gpu-bundle-output")
        self.flags += ("-nogpuinc", "-nogpulib")
        self._program = program
        major, self.build = _clang_version(program)
        self.name = f"clang {major}"

    def compile(self, source: str) -> CodeObject:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.hip").write_text(source, encoding="utf-8")
            command = [self._program, *self.flags, "kernel.hip", "-o", "kernel.hsaco"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
            if done.returncode:
                raise KernelError(f"{self.name} failed:\n{done.stderr}")
            return CodeObject(Path(folder, "kernel.hsaco").read_bytes(), done.stderr)


def find_clang() -> str | None:
    for name in (*(f"clang-{version}" for version in _CLANG_VERSIONS), "clang"):
        program = shutil.which(name)
        if program and _clang_version(program)[0] >= _CLANG_VERSIONS[-1]:
            return program
    return None


@functools.cache
def _clang_version(program: str) -> tuple[int, str]:
    done = subprocess.run([program, "--version"], capture_output=True, text=True, check=False)
    version = re.search(r"clang version (\d+).*", done.stdout)
    return (int(version[1]), version[0]) if version else (0, "")


@functools.cache
def _hiprtc_version() -> tuple[tuple[int, int], str]:
    probe = _run_hiprtc(_VERSION_PROBE, ("--offload-arch=gfx90a",)).binary
    version = re.search(rb"<<(\d+)\.(\d+) (.*?)>>", probe)
    if not version:
        raise SetupError("hipRTC does not state its version; twin8 needs ROCm 6.0 or later")
    return (int(version[1]), int(version[2])), version[3].decode()


def _run_hiprtc(source: str, flags: tuple[str, ...]) -> CodeObject:
    hiprtc = rocm.hiprtc()

    def check(result: tuple[Any, ...]) -> Any:
        if int(result[0]):
            raise KernelError(f"hipRTC failed: {result[0].name}")
        return result[-1]

    def output(get_size: Any, get_content: Any) -> bytes:
        content = bytearray(check(get_size(program)))
        if content:
            check(get_content(program, content))
        return bytes(content)

    program = check(hiprtc.hiprtcCreateProgram(source.encode(), b"twin8.hip", 0, [], []))
    try:
        (status,) = hiprtc.hiprtcCompileProgram(program, len(flags), [f.encode() for f in flags])
        log = output(hiprtc.hiprtcGetProgramLogSize, hiprtc.hiprtcGetProgramLog)
        text = log.rstrip(b"\0").decode(errors="replace")
        if int(status):
            raise KernelError(f"hipRTC failed ({status.name}):\n{text}")
        return CodeObject(output(hiprtc.hiprtcGetCodeSize, hiprtc.hiprtcGetCode), text)
    finally:
        hiprtc.hiprtcDestroyProgram(program.createRef())
