"""Kernel arguments, laid out as a C compiler would lay out a struct of them."""

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
from typing import NamedTuple

HIGHEST_ALIGNMENT = 128


class Param(NamedTuple):
    """A parameter passed by value: its fields in `struct` notation, and its alignment."""

    fields: str
    alignment: int

    @property
    def size(self) -> int:
        return struct.calcsize("=" + self.fields)


POINTER = Param("Q", 8)
U32 = Param("I", 4)
I64 = Param("q", 8)
TENSOR_MAP = Param("128s", 64)


class Arguments(threading.local):
    """One kernel's argument buffer. Each thread has its own, since launches release the GIL."""

    def __init__(self, params: Sequence[Param]) -> None:
        fields, self.offsets = "=", []
        for param in params:
            fields += "x" * (-struct.calcsize(fields) % param.alignment)
            self.offsets.append(struct.calcsize(fields))
            fields += param.fields
        layout = struct.Struct(fields)
        self.size = layout.size
        self._buffer = ctypes.create_string_buffer(self.size + HIGHEST_ALIGNMENT)
        start = -ctypes.addressof(self._buffer) % HIGHEST_ALIGNMENT
        self.pack = functools.partial(layout.pack_into, self._buffer, start)  # takes every field
        self.address = ctypes.addressof(self._buffer) + start
        self._each = _addresses(self.address, self.offsets)
        self.address_of_each = ctypes.addressof(self._each)


class Elsewhere:
    """Arguments in the same layout, which someone else keeps at this address."""

    def __init__(self, layout: Arguments, address: int) -> None:
        self.address, self.size = address, layout.size
        self._each = _addresses(address, layout.offsets)
        self.address_of_each = ctypes.addressof(self._each)


def _addresses(start: int, offsets: Sequence[int]) -> "ctypes.Array[ctypes.c_void_p]":
    return (ctypes.c_void_p * len(offsets))(*(start + offset for offset in offsets))
