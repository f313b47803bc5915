"""Reads the symbols of a 64-bit ELF file, which every compiler's code object is."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

FUNCTION, THREAD_LOCAL = 2, 6  # STT_FUNC and STT_TLS

_SYMBOL_TABLE = 2  # SHT_SYMTAB
_HEADER = struct.Struct("<40xQ10xHH")
_SECTION = struct.Struct("<4xI16xQQI")
_SYMBOL = struct.Struct("<IBxHQQ")


class Symbol(NamedTuple):
    name: str
    is_defined: bool
    offset: int
    size: int


def symbols(binary: bytes, kind: int) -> Iterator[Symbol]:
    start, step, count = _HEADER.unpack_from(binary)
    sections = [_SECTION.unpack_from(binary, start + index * step) for index in range(count)]
    for section_kind, at, length, link in sections:
        if section_kind == _SYMBOL_TABLE:
            names = sections[link][1]
            for name, info, section, offset, size in _SYMBOL.iter_unpack(binary[at : at + length]):
                if info & 0xF == kind:
                    text = binary[names + name : binary.index(0, names + name)].decode()
                    yield Symbol(text, section != 0, offset, size)
