"""A kernel's parameters, as its source names them and as the compiler lays them out.

The host gives every argument and every field of a struct by name. A name that the source lacks, or
one that the host leaves out, is an error when the kernel loads.
"""

import enum
import re
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from twin8.backends import elf
from twin8.backends.interface import CodeObject, Member
from twin8.common.errors import KernelError

_MARK = (0x6E697774, 0x69732038, 0x74616E67, 0x31657275)  # "twin8 signature1"
_ROW = struct.Struct("<8I")
_STORAGE = 'extern "C" __attribute__((device, used)) const'
_STRING = r'"(?:\\.|[^"\\\n])*"' + r"|'(?:\\.|[^'\\\n])'"
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\)"  # nested four deep
_DEFINITION = (
    rf"(?:__launch_bounds__\s*{_PARENTHESES}[\w\s]*?)?"
    rf"\b(?:TWIN8_KERNEL|__global__)\b[^;{{}}]*?\b(?P<name>NAME)\s*"
    rf"(?P<parameters>{_PARENTHESES})\s*(?:noexcept\s*)?{{"
)
_BRACKETED = re.compile(r"\([^()]*\)|<[^<>]*>|\[[^][]*\]")


class Kind(enum.IntEnum):
    OTHER, BOOL, SIGNED, UNSIGNED, FLOAT, POINTER = range(6)
    BFLOAT, E4M3, E5M2, E4M3FNUZ, E5M2FNUZ = range(6, 11)  # the types of users' kernels


# For sizes of 1, 2, 4 and 8 bytes.
NUMBER_CODES = {Kind.BOOL: "?", Kind.SIGNED: "bhiq", Kind.UNSIGNED: "BHIQ", Kind.FLOAT: " efd"}


class Field(NamedTuple):
    """A parameter, or a field of a struct."""

    name: str
    offset: int  # among the arguments, or within its struct
    size: int  # of one element, if it is an array
    length: int  # of an array, or 0
    kind: Kind
    pointee: tuple[Kind, int]  # its kind and size; OTHER for void or a struct
    fields: tuple["Field", ...]

    @property
    def code(self) -> str:
        """With which `struct` packs a pointer or a number."""
        if self.kind == Kind.POINTER:
            return "Q"
        return NUMBER_CODES[self.kind][self.size.bit_length() - 1]


def size_of(parameters: Sequence[Field]) -> int:
    """The bytes that a kernel's arguments take."""
    return parameters[-1].offset + parameters[-1].size if parameters else 0


def without_comments(source: str) -> str:
    """Blanks take their place, so that all else keeps its line and column."""
    return _COMMENT.sub(lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), source)


def kernel_names(source: str) -> list[str]:
    return list(dict.fromkeys(each["name"] for each in _definitions(source)))


def _definitions(source: str, name: str = r"\w+") -> list[re.Match[str]]:
    bare = re.sub(_STRING, '""', without_comments(source))
    pattern = _DEFINITION.replace("NAME", name.rpartition(":")[2])
    return list(re.finditer(pattern, bare))


def _split(listed: str) -> list[str]:
    """At the commas outside parentheses."""
    return re.findall(rf"(?:[^(),]|{_PARENTHESES})+", listed)


def parameter_names(source: str, name: str) -> list[str]:
    if not (found := _definitions(source, name)):
        raise KernelError(f"the source defines no kernel named {name}")
    return _names(found[0]["parameters"])


def _names(parameters: str) -> list[str]:
    parameters = parameters[1:-1]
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
    storage = f"{_STORAGE} Row twin8_signature[]"
    return "\n".join([*head, *lines, f"{storage} = {{{table}}};", "}\n"])


def read_table(code: CodeObject, name: str, members: Sequence[Member]) -> tuple[Field, ...]:
    places = iter(range(_table_start(code) + _ROW.size, len(code.binary), _ROW.size))

    def read(member: Member, end: int | None = None) -> Field:
        offset, size, alignment, length, kind, *pointee, has_more = _ROW.unpack_from(
            code.binary, next(places)
        )
        if has_more:
            given = ", ".join(each.name for each in member.members)
            raise KernelError(f"{name}'s {member.name} has more fields than its launch's ({given})")
        offset = offset if end is None else end + -end % alignment
        kinds = Kind(kind), (Kind(pointee[0]), pointee[1])
        return Field(member.name, offset, size, length, *kinds, (*map(read, member.members),))

    def parameters() -> Iterator[Field]:
        end = 0
        for member in members:
            yield (field := read(member, end))
            end = field.offset + field.size

    return tuple(parameters())


def launch_bound_source(source: str, name: str) -> str:
    """C++ that names the first argument of a user's `__launch_bounds__`, or 0 if there is none."""
    found = _definitions(source, name)
    bounds = len(found) == 1 and re.search(rf"__launch_bounds__\s*({_PARENTHESES})", found[0][0])
    threads, scope = _split(bounds[1][1:-1])[0] if bounds else "0", name.rpartition("::")[0]
    constant = f"constexpr unsigned twin8_launch_bound = ({threads});"
    if scope:
        return f"namespace {scope} {{ {constant} }} using {scope}::twin8_launch_bound;"
    return constant


def user_table_source() -> str:
    """The compiler counts the parameters, which macros may hide from a search of the text."""
    head = ", ".join([*map(str, _MARK), "Entry::kCount", "::twin8_launch_bound"])
    return (
        "namespace twin8::signature {\nusing Entry = Parameters<decltype(TWIN8_ENTRY)>;\n"
        f"{_STORAGE} Entry::Table twin8_signature = Entry::table({{{head}}});\n}}\n"
    )


def user_members(code: CodeObject, source: str, name: str) -> tuple[Member, ...]:
    """The names serve only for messages."""
    count = _head(code)[4]
    listed = (_names(each["parameters"]) for each in _definitions(source, name))
    numbered = [f"argument {index + 1}" for index in range(count)]
    return tuple(map(Member, next((each for each in listed if len(each) == count), numbered)))


def launch_bound(code: CodeObject) -> int:
    """The most threads that a user's kernel allows a block, or 0."""
    return _head(code)[5]


def symbol_of(code: CodeObject, name: str) -> str:
    """A kernel's name in a GPU's code object, which is mangled unless it is `extern "C"`."""
    *scopes, last = name.split("::")
    nested = "".join(f"{len(scope)}{scope}" for scope in scopes)
    hidden = r"(\d+_(GLOBAL__N|INTERNAL)_\w+?)*"  # an unnamed namespace, or `static`
    pattern = rf"{last}$|(__nv_static_\w+?)?_ZN?{hidden}{nested}{hidden}L?{len(last)}{last}"
    names = (symbol.name for symbol in elf.symbols(code.binary, elf.FUNCTION))
    if not (found := [each for each in names if re.match(pattern, each)]):
        raise KernelError(f"the compiler made no kernel of {name}. Declare it __global__.")
    return max(found, key=len)  # the one in its namespace, if a C function has the same name


def _head(code: CodeObject) -> tuple[int, ...]:
    return _ROW.unpack_from(code.binary, _table_start(code))


def _table_start(code: CodeObject) -> int:
    return code.binary.index(struct.pack("<4I", *_MARK))
