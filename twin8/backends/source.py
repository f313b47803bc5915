"""Joins a kernel, its parameters and the headers that it includes into one text.

Every compiler gets that text and the cache hashes it, so an entry depends on exactly the headers
that the kernel uses, and not on where the package lies.
"""

import re
from pathlib import Path

from twin8.backends.interface import KernelSpec
from twin8.common.target import Target

KERNELS = Path(__file__).parent.parent / "common" / "kernels"

_INCLUDE = re.compile(r'#include "([^"]+)"')


def kernel_source(spec: KernelSpec, target: Target) -> str:
    defines = [("TWIN8_AMD" if target.is_amd else "TWIN8_NVIDIA", 1), *spec.defines]
    lines = [f"#define {name} {value}" for name, value in defines]
    return "\n".join(lines + _inlined(KERNELS / spec.path, set())) + "\n"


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
