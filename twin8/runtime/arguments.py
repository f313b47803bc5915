"""Lays a launch's arguments out in its record, where the kernel's signature puts them."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from twin8.backends.interface import ARGUMENTS_AT, HEADER
from twin8.backends.launcher import Loaded
from twin8.backends.signature import NUMBER_CODES, Field, Kind, size_of
from twin8.common.errors import KernelError
from twin8.runtime.buffers import Buffer
from twin8.runtime.plan import Launch, TensorMap, fields_of
from twin8.runtime.symbols import example, known

STREAM = object()

Slot = tuple[int, str, Any]  # an offset in the record, a `struct` code and a value


def record_of(launch: Launch, kernel: Loaded) -> tuple[struct.Struct, list[Any]]:
    """The layout, and what to pack: symbols, tensor maps, STREAM, and the bytes between those."""
    spec, tail = launch.spec, kernel.function.header_tail
    sizes = *launch.grid, spec.threads, 1, 1, spec.dynamic_shared_bytes
    slots: list[Slot] = [(4 * i, "I", size) for i, size in enumerate(sizes)]
    slots += [(HEADER.size - 24, "Q", STREAM), (HEADER.size - 16, "16s", tail)]
    slots += _slots(kernel.parameters, launch.arguments, ARGUMENTS_AT, spec.name)
    end = ARGUMENTS_AT + size_of(kernel.parameters)

    codes, values, constants, done = "=", list[Any](), bytearray(end), 0
    for offset, code, value in [*sorted(slots, key=lambda slot: slot[0]), (end, "", None)]:
        if isinstance(value := known(value), (int, float, bytes)):
            struct.pack_into(f"={code}", constants, offset, value)
            continue
        if offset > done:
            codes += f"{offset - done}s"
            values.append(bytes(constants[done:offset]))
        codes, done = codes + code, offset + struct.calcsize(f"={code}")
        values += [value] * bool(code)
    return struct.Struct(codes), values


def _slots(
    fields: Sequence[Field], values: Mapping[str, Any], start: int, path: str
) -> Iterator[Slot]:
    for field in fields:
        name, given = f"{path}.{field.name}", values[field.name]
        if (len(given) if isinstance(given, list) else 0) != field.length:
            raise KernelError(f"{name} has {field.length or 'no'} elements, unlike its argument")
        for index, value in enumerate(given if field.length else [given]):
            offset = start + field.offset + index * field.size
            if field.fields and value is not None:
                yield from _slots(field.fields, fields_of(value), offset, name)
            elif value is not None:
                plain = value.data_ptr() if isinstance(value, Buffer) else value
                yield offset, _code(field, value, name), plain


def _code(field: Field, value: object, name: str) -> str:
    if isinstance(value, Buffer) and field.kind == Kind.POINTER and _suits(value, *field.pointee):
        return field.code
    if isinstance(value, TensorMap) and (field.kind, field.size) == (Kind.OTHER, 128):
        return "128s"
    numbers = (int, float) if field.kind == Kind.FLOAT else int
    if field.kind in NUMBER_CODES and isinstance(example(value), numbers):
        return field.code
    given = value.dtype if isinstance(value, Buffer) else type(example(value)).__name__
    kind, size = field.pointee if field.kind == Kind.POINTER else (field.kind, field.size)
    wanted = f"{'a pointer to ' * (field.kind == Kind.POINTER)}{size}-byte {kind.name.lower()}"
    raise KernelError(f"{name} is {wanted} in the kernel's source, but is given {given}")


def _suits(buffer: Buffer, kind: Kind, size: int) -> bool:
    """twin8's kernels hold other floats as unsigned bits, and any tensor as bytes or structs."""
    if kind == Kind.FLOAT:
        return buffer.dtype == (torch.float32 if size == 4 else torch.float64)
    return size <= 1 or size == buffer.itemsize
