"""The instructions of an AMD code object, as llvm-objdump lists them."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from typing import NamedTuple

from twin8.common.errors import KernelError, SetupError

_VERSIONS = range(30, 16, -1)  # 17 is the first that knows gfx942
_LINE = re.compile(r"^\s+(\S+)(.*?)// ([0-9A-F]+):", re.MULTILINE)


class Instruction(NamedTuple):
    address: int
    name: str
    operands: str


def find_objdump() -> str:
    """The newest on PATH that has a version in its name, or else ROCm's, or else the plain one."""
    roots = filter(None, (os.environ.get("ROCM_PATH"), os.environ.get("ROCM_HOME"), "/opt/rocm"))
    names = (
        *(f"llvm-objdump-{version}" for version in _VERSIONS),
        *(f"{root}/{sub}/llvm-objdump" for root in roots for sub in ("llvm/bin", "lib/llvm/bin")),
        "llvm-objdump",
    )
    for program in filter(None, map(shutil.which, names)):
        if _reads_amd_code(program):
            return program
    raise SetupError(
        f"counting AMD's instructions needs llvm-objdump {_VERSIONS[-1]} or later, and none is on "
        "PATH or under ROCM_PATH. Install LLVM (on Debian: apt install llvm-22) or ROCm."
    )


def disassemble(binary: bytes) -> str:
    program = find_objdump()
    with tempfile.NamedTemporaryFile(suffix=".hsaco") as file:
        file.write(binary)
        file.flush()
        command = [program, "-d", file.name]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise KernelError(f"{program} failed, and may be too old for this target:\n{done.stderr}")
    return done.stdout


def instructions_in(listing: str) -> list[Instruction]:
    found = [Instruction(int(at, 16), n, rest.strip()) for n, rest, at in _LINE.findall(listing)]
    if not found or any(each.name in (".long", "<unknown>") for each in found):
        raise KernelError(
            "llvm-objdump cannot decode this kernel; it may be too old for its target"
        )
    return found


@functools.cache
def _reads_amd_code(program: str) -> bool:
    text = subprocess.run(
        [program, "--version"], capture_output=True, text=True, check=False
    ).stdout
    version = re.search(r"LLVM version (\d+)", text)
    return bool(version and int(version[1]) >= _VERSIONS[-1] and "amdgcn" in text)
