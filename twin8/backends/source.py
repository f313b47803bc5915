"""Joins a kernel, its parameters and the headers that it includes into one text.

Every compiler gets that text and the cache hashes it, so an entry depends on exactly the headers
that the kernel uses, and not on where the package lies.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from twin8.backends import signature
from twin8.backends.interface import Defines, KernelSpec
from twin8.common.target import Target, computes_in_fnuz

COMMON = Path(__file__).parent.parent / "common"
USER_KERNEL_MARK = "#define TWIN8_WAVE "  # starts the first line of a user's kernel

_INCLUDE = re.compile(r'#include "([^"]+)"')
_DEFINE = re.compile(r"^\s*#\s*define\s+(\w+)", re.MULTILINE)


def kernel_source(spec: KernelSpec, target: Target) -> str:
    if spec.user_text:
        return _user_source(spec, target)
    paths = COMMON / "kernels" / spec.path, COMMON / "platform/signature.cuh"
    return _for_target(target, (("TWIN8_ENTRY", f"::twin8::{spec.name}"), *spec.defines), *paths)


def _user_source(spec: KernelSpec, target: Target) -> str:
    """twin8's headers come first and its table last, both out of reach of the user's macros."""
    text, fnuz = spec.user_text, computes_in_fnuz(target.arch)
    header = "twin8.cuh" if "TWIN8_PUBLIC_HEADER" in text else "user/prelude.cuh"
    defines = ("TWIN8_FNUZ", int(fnuz)), ("TWIN8_NATIVE_FP8", int(target.multiplies_fp8))
    lines = [
        f"{USER_KERNEL_MARK}{target.wave}",
        _for_target(target, defines, COMMON / "platform" / header) + text,
        f'#line 1 "the kernel named {spec.name}"',
        signature.launch_bound_source(text, spec.name),
        *(f"#undef {name}" for name in dict.fromkeys(_DEFINE.findall(text))),
        f"#define TWIN8_ENTRY ::{spec.name}",
        "#define twin8 twin8_internal\n",
    ]
    return "\n".join(lines)


def _for_target(target: Target, defines: Defines, *paths: Path) -> str:
    defines = ("TWIN8_AMD" if target.is_amd else "TWIN8_NVIDIA", 1), *defines
    # The preprocessor would skip these. Left out, an edit to them costs this target no rebuild.
    unused = [
        "cuda.cuh" if target.is_amd else "hip.cuh",
        *([] if target.emulated else ["host.cuh", "host/language.cuh", "host/maths.cuh"]),
    ]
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
