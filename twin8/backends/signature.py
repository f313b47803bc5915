"""A kernel's parameters, as its source names them and as the compiler lays them out.

The host gives every argument and every field of a struct by name. A name that the source lacks, or
one that the host leaves out, is an error when the kernel loads.
"""

import enum
import re
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from twin8.backends.interface import CodeObject, Member
from twin8.common.errors import KernelError

_MARK = (0x6E697774, 0x69732038, 0x74616E67, 0x31657275)  # "twin8 signature1"
_ROW = struct.Struct("<9I")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_BRACKETED = re.compile(r"\([^()]*\)|<[^<>]*>|\[[^][]*\]")


class Kind(enum.IntEnum):
    OTHER, BOOL, SIGNED, UNSIGNED, FLOAT, POINTER = range(6)


class Field(NamedTuple):
    """A parameter, or a field of a struct."""

    name: str
    offset: int  # among the arguments, or within its struct
    size: int  # of one element, if it is an array
    length: int  # of an array, or 0
    kind: Kind
    pointee: tuple[Kind, int]  # its kind and size; OTHER for void or a struct
    points_to_const: bool
    fields: tuple["Field", ...]


def parameter_names(source: str, name: str) -> list[str]:
    text = _COMMENT.sub(" ", source)
    found = re.search(rf"(TWIN8_KERNEL|__global__)[^;{{}}]*?\b{name}\s*\(([^;{{]*)\)\s*{{", text)
    if found is None:
        raise KernelError(f"the source defines no kernel named {name}")
    parameters = found[2]
    while _BRACKETED.search(parameters):
        parameters = _BRACKETED.sub(" ", parameters)
    words = (re.findall(r"\w+", each.partition("=")[0]) for each in parameters.split(","))
    return [each[-1] for each in words if each and each != ["void"]]


def in_order(source: str, name: str, members: Sequence[Member]) -> tuple[Member, ...]:
    """As the source has them."""
    names, given = parameter_names(source, name), {each.name: each for each in members}
    if {*names} != given.keys():
        raise KernelError(
            f"{name} takes ({', '.join(names)}), but its launch gives ({', '.join(given)})"
        )
    return tuple(given[each] for each in names)


def table_source(members: Sequence[Member]) -> str:
    """C++ to put after the kernel and signature.cuh."""
    lines, rows = list[str](), list[str]()

    def describe(member: Member, type_name: str, offset: str) -> None:
        own, more = f"Type{len(rows)}", f"has_more{len(rows)}"
        lines.append(f"using {own} = Element<{type_name}>;")
        rows.append(f"row<{type_name}>({offset}, {f'{more}<{own}>(0)' if member.members else 0})")
        if member.members:  # only a struct with a further field takes one more initializer
            braces, start = "{}," * (len(member.members) + 1), "template <class T> TWIN8_CONSTANT"
            lines.append(f"{start} auto {more}(int) -> decltype(T{{{braces}}}, 1) {{ return 1; }}")
            lines.append(f"{start} int {more}(long) {{ return 0; }}")
        for field in member.members:
            describe(field, f"decltype({own}::{field.name})", f"TWIN8_OFFSET({own}, {field.name})")

    for index, member in enumerate(members):
        describe(member, f"Entry::Type<{index}>", "0")
    head = [
        '#line 1 "the arguments that the host gives"',
        "namespace twin8::signature {",
        "using Entry = Parameters<decltype(TWIN8_ENTRY)>;",
        f'static_assert(Entry::kCount == {len(members)}, "the parameters could not be counted");',
    ]
    table = ",\n".join([f"{{{', '.join(map(str, _MARK))}}}", *rows])
    storage = 'extern "C" __attribute__((device, used)) const Row twin8_signature[]'
    return "\n".join([*head, *lines, f"{storage} = {{{table}}};", "}\n"])


def read_table(code: CodeObject, name: str, members: Sequence[Member]) -> tuple[Field, ...]:
    start = code.binary.index(struct.pack("<4I", *_MARK)) + _ROW.size
    places = iter(range(start, len(code.binary), _ROW.size))

    def read(member: Member, end: int | None = None) -> Field:
        offset, size, alignment, length, kind, *pointee, is_const, has_more = _ROW.unpack_from(
            code.binary, next(places)
        )
        if has_more:
            given = ", ".join(each.name for each in member.members)
            raise KernelError(f"{name}'s {member.name} has more fields than its launch's ({given})")
        offset = offset if end is None else end + -end % alignment
        kinds = Kind(kind), (Kind(pointee[0]), pointee[1]), bool(is_const)
        return Field(member.name, offset, size, length, *kinds, (*map(read, member.members),))

    def parameters() -> Iterator[Field]:
        end = 0
        for member in members:
            yield (field := read(member, end))
            end = field.offset + field.size

    return tuple(parameters())
