"""Describes a user's kernel: its text with all that it includes, and its constants as C++."""

import keyword
import numbers
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from twin8.backends import signature
from twin8.backends.interface import KernelSpec
from twin8.common.errors import some_of
from twin8.common.formats import ENCODINGS

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_INCLUDE = re.compile(r'\s*#\s*include\s*(["<])([^">]+)[">]')
_PRAGMA_ONCE = re.compile(r"\s*#\s*pragma\s+once\b")
_BRANCH_ENDS = re.compile(r"\s*#\s*(else|elif|endif)\b.*(?<!\\)$")
# The run-time compilers have no such files. platform/user/ supplies what kernels take from them.
_BUILT_IN = re.compile(
    r"(cuda|cuda_runtime|device_launch_parameters|hip/hip_runtime)\.h"
    r"|c(math|stdint|stddef|float|limits|stdio)|(math|stdint|stddef|float|limits|stdio)\.h"
)
_TYPES = {
    torch.bool: "bool",
    torch.float16: "twin8_internal::Float16<twin8_internal::F16>",
    torch.bfloat16: "twin8_internal::Float16<twin8_internal::BF16>",
    torch.float32: "float",
    torch.float64: "double",
    **{getattr(torch, f"{u}int{n}"): f"::{u}int{n}_t" for u in ("", "u") for n in (8, 16, 32, 64)},
    **{dtype: f"twin8_internal::Exact{each.kernel_name}" for dtype, each in ENCODINGS.items()},
}


def spec_of(
    source: str | os.PathLike[str], name: str, constants: Mapping[str, object]
) -> KernelSpec:
    """Every file is read now, so the spec stands for the code as it is at this moment."""
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"source must be the kernel's text or a Path, got {type(source).__name__}")
    if not isinstance(name, str):
        raise TypeError(f"name must be the kernel's name as a str, got {type(name).__name__}")
    if not re.fullmatch(f"{_NAME}(::{_NAME})*", name):
        raise ValueError(
            f"name must be that of a __global__ function, such as 'add' or 'ops::add', got {name!r}"
            ". Give template arguments as constants instead."
        )
    path = None if isinstance(source, str) else Path(source).resolve()
    text = path.read_text(encoding="utf-8-sig") if path else str(source)
    label = str(path or f"{name.rpartition(':')[2]}.cu")
    body = "\n".join(_inlined(text, label, path, (), {}))
    _require_kernel(body, name)
    declarations = "".join(_declaration(*each) for each in constants.items())
    whole = f'#line 1 "the constants of {name}"\n{declarations}{body}\n\n'
    return KernelSpec(name, label, (), (), 0, uses_pdl=False, user_text=whole)


def _require_kernel(text: str, name: str) -> None:
    bare, last = signature.without_comments(text), name.rpartition(":")[2]
    by_macro = re.search(r"#\s*define(.*\\\n)*.*__global__", bare)  # only a compiler can tell
    if not (by_macro or re.search(rf"__global__[^;{{}}]*\b{last}\s*\(", bare)):
        names = signature.kernel_names(text)
        remedy = f"It defines {some_of(names)}" if names else "To read a file, give a Path"
        raise ValueError(f"source defines no __global__ function named {name}. {remedy}.")


def _declaration(name: str, value: object) -> str:
    """A number is a macro, so that #if can test it. A dtype is an alias, which a template hides."""
    if not re.fullmatch(_NAME, name) or keyword.iskeyword(name):
        raise ValueError(f"the constant {name!r} needs a name that C++ accepts")
    if isinstance(value, torch.dtype):
        if value not in _TYPES:
            raise ValueError(f"the constant {name} is {value}, which has no type in a kernel")
        return f"using {name} = {_TYPES[value]};\n"
    if isinstance(value, bool):
        return f"#define {name} {str(value).lower()}\n"
    if not isinstance(value, numbers.Integral):
        raise TypeError(
            f"the constant {name} must be an int, a bool or a torch dtype, got "
            f"{type(value).__name__}. Pass any other number as an argument of the launch."
        )
    if not -(2**63) <= (number := int(value)) < 2**64:
        raise ValueError(f"the constant {name} must fit in 64 bits, got {number}")
    suffix = "" if -(2**31) <= number < 2**31 else "LL" if number < 2**63 else "ULL"
    # C++ has no negative literals, and the least number's magnitude does not fit its type.
    literal = f"{number}{suffix}" if number >= 0 else f"({number + 1}{suffix} - 1)"
    return f"#define {name} {literal}\n"


def _inlined(
    text: str, label: str, path: Path | None, parents: tuple[Path, ...], numbers: dict[Path, int]
) -> Iterator[str]:
    """Unlike twin8's own headers, a user's may be named twice, or from two branches of an #if."""
    quoted = label.replace("\\", "\\\\").replace('"', '\\"')
    text = text.replace("\r\n", "\n")
    lines, bare = text.split("\n"), signature.without_comments(text).split("\n")
    is_once = path is not None and any(map(_PRAGMA_ONCE.match, bare))
    if path and is_once:
        guard = f"TWIN8_ONCE_{numbers.setdefault(path, len(numbers))}"
        yield f"#ifndef {guard}\n#define {guard}"
    yield f'#line 1 "{quoted}"'
    parents += (path,) if path else ()
    for number, (line, code) in enumerate(zip(lines, bare, strict=True), start=1):
        include = _INCLUDE.match(code)
        beside = path.parent / include[2] if include and path and include[1] == '"' else None
        # What follows a directive may open a comment.
        rest = line[directive.end() :] if (directive := include or _PRAGMA_ONCE.match(code)) else ""
        if include and include[2] == "twin8.cuh":
            yield f"#define TWIN8_PUBLIC_HEADER{rest}"
        elif beside and beside.is_file():
            if (header := beside.resolve()) not in parents:
                content = header.read_text(encoding="utf-8-sig")
                yield from _inlined(content, str(header), header, parents, numbers)
            yield f'#line {number} "{quoted}"\n{rest}'
        elif _BUILT_IN.fullmatch(include[2]) if include else directive:
            yield rest
        else:
            yield line
            if _BRANCH_ENDS.match(code):  # a branch that is skipped skips its #line too
                yield f'#line {number + 1} "{quoted}"'
    if is_once:
        yield "#endif"
