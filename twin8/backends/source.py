"""Joins a kernel, its parameters and the headers that it includes into one text.

Every compiler gets that text and the cache hashes it, so an entry depends on exactly the headers
that the kernel uses, and not on where the package lies.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from twin8.backends.interface import KernelSpec
from twin8.common.target import Target

COMMON = Path(__file__).parent.parent / "common"

_INCLUDE = re.compile(r'#include "([^"]+)"')


def kernel_source(spec: KernelSpec, target: Target) -> str:
    vendor = "TWIN8_AMD" if target.is_amd else "TWIN8_NVIDIA"
    defines = [(vendor, 1), ("TWIN8_ENTRY", f"::twin8::{spec.name}"), *spec.defines]
    # The preprocessor would skip these. Left out, an edit to them costs this target no rebuild.
    unused = [
        "cuda.cuh" if target.is_amd else "hip.cuh",
        *([] if target.emulated else ["host.cuh"]),
    ]
    paths = COMMON / "kernels" / spec.path, COMMON / "platform/signature.cuh"
    text = joined(*paths, without=[COMMON / "platform" / name for name in unused])
    return "".join(f"#define {name} {value}\n" for name, value in defines) + text


def joined(*paths: Path, without: Iterable[Path] = ()) -> str:
    seen = {path.resolve() for path in without}
    return "".join(f"{line}\n" for path in paths for line in _inlined(path, seen))


def _inlined(path: Path, seen: set[Path]) -> list[str]:
    """A header goes where it is first named, so none may be named from two branches of an #if."""
    path = path.resolve()
    if path in seen:
        return []
    seen.add(path)
    lines = [f'#line 1 "{path.name}"']
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
        if include := _INCLUDE.match(line):
            lines += _inlined(path.parent / include[1], seen)
            lines.append(f'#line {number + 1} "{path.name}"')
        else:
            lines.append("" if line == "#pragma once" else line)
    return lines
