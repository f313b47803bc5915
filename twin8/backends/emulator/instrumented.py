"""Builds a user's kernel so that the executor sees each access, and finds its shared arrays."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from twin8.backends import elf, source

_DYNAMIC_SHARED = "twin8_dynamic_shared"  # in hooks.cpp
_OWN_POINTER = "4host7machine"  # part of the mangled name of the thread-locals that are not shared

COMPILE_FLAGS = (
    "-gdwarf-4",  # addr2line 2.40 names the wrong file for DWARF 5
    "-fsanitize=thread,bounds,alignment,integer-divide-by-zero,return,unreachable",
    "-fno-exceptions",
    "-fno-threadsafe-statics",
    "-fno-math-errno",
    "-fwrapv",
    "-Wno-attributes",
    "-U_FORTIFY_SOURCE",
    # With the check on each call, this keeps a thread within its fiber's stack.
    "-Werror=frame-larger-than=131072",
    # So that the linker drops the shared arrays of the source's other kernels.
    "-ffunction-sections",
    "-fdata-sections",
)
LINK_FLAGS = (
    "-Wl,--gc-sections,--undefined=twin8_signature,--no-undefined",
    "-Wl,--wrap=memcpy,--wrap=memmove,--wrap=memset",
)


def hooks_source() -> str:
    return source.joined(Path(__file__).with_name("hooks.cpp"))


def dynamic_shared_aliases(object_file: bytes) -> str:
    """C++ that defines each `extern __shared__` array which the kernel left undefined."""
    return "".join(
        f'extern __thread char alias{index}[1] asm("{symbol.name}") '
        f'__attribute__((alias("{_DYNAMIC_SHARED}")));\n'
        for index, symbol in enumerate(elf.symbols(object_file, elf.THREAD_LOCAL))
        if not symbol.is_defined
    )


def static_shared_arrays(library: bytes) -> list[tuple[int, int]]:
    """The offset of each from the dynamic shared memory, and its bytes."""
    found = list(elf.symbols(library, elf.THREAD_LOCAL))
    (origin,) = (each.offset for each in found if each.name == _DYNAMIC_SHARED)
    arrays = (each for each in found if each.size and _OWN_POINTER not in each.name)
    return [(each.offset - origin, each.size) for each in arrays if each.offset != origin]


def line_of(library: bytes, site: str) -> str | None:
    """The user's file and line for an offset in the code, if binutils' addr2line can tell."""
    if not shutil.which("addr2line"):
        return None
    with tempfile.NamedTemporaryFile() as file:
        file.write(library)
        file.flush()
        command = ["addr2line", "--inlines", "--basenames", "--exe", file.name, site]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    own = {"??", *(path.name for path in (source.COMMON / "platform").rglob("*.cuh"))}
    places = (line.partition(" (discriminator")[0] for line in done.stdout.splitlines())
    return next((each for each in places if each.rpartition(":")[0] not in own), None)
