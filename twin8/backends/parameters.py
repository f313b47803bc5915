"""Checks the arguments of a user's kernel against the parameters that the compiler reported."""

import numbers
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from twin8.backends.interface import ARGUMENTS_AT, HEADER
from twin8.backends.signature import NUMBER_CODES, Field, Kind
from twin8.common.torch_compat import is_in_memory

# It takes an argument and the launch's device, and gives the number to pack.
Converter = Callable[[Any, torch.device], int | float]

_DTYPES = {
    (Kind.BOOL, 1): torch.bool,
    **{(Kind.SIGNED, size): getattr(torch, f"int{8 * size}") for size in (1, 2, 4, 8)},
    **{(Kind.UNSIGNED, size): getattr(torch, f"uint{8 * size}") for size in (1, 2, 4, 8)},
    **{(Kind.FLOAT, size): getattr(torch, f"float{8 * size}") for size in (2, 4, 8)},
    (Kind.BFLOAT, 2): torch.bfloat16,
    (Kind.E4M3, 1): torch.float8_e4m3fn,
    (Kind.E5M2, 1): torch.float8_e5m2,
    (Kind.E4M3FNUZ, 1): torch.float8_e4m3fnuz,
    (Kind.E5M2FNUZ, 1): torch.float8_e5m2fnuz,
}


def layout_of(parameters: Sequence[Field]) -> struct.Struct:
    """Of a record: the header's values, then one for each parameter."""
    codes, end = HEADER.format, HEADER.size
    for each in parameters:
        codes += f"{ARGUMENTS_AT + each.offset - end}x{each.code}"
        end = ARGUMENTS_AT + each.offset + each.size
    return struct.Struct(codes)


def converter_for(kernel: str, field: Field) -> Converter:
    name = f"{kernel}: {field.name}"
    if field.kind == Kind.POINTER:
        return _pointer(name, _DTYPES.get(field.pointee))
    if field.kind not in NUMBER_CODES:
        raise TypeError(
            f"{name} has a type that a launch cannot pass by value. Declare pointers, integers, "
            "bool, float or double, with one parameter for each field of a struct."
        )
    return _real(name, field) if field.kind == Kind.FLOAT else _integer(name, field)


def _pointer(name: str, dtype: torch.dtype | None) -> Converter:
    """A pointer to void or to a struct has no dtype, and takes any."""

    def convert(value: Any, device: torch.device) -> int:
        if value is None:
            return 0
        if type(value) is not torch.Tensor:
            _require_tensor(name, value)
        if dtype is not None and value.dtype is not dtype:
            raise TypeError(
                f"{name} must be a {dtype} tensor, got {value.dtype}. Convert it, or change the "
                "parameter's type."
            )
        if value.device != device:
            raise ValueError(
                f"{name} is on {value.device}, but the first tensor is on {device}. Move them to "
                "one device."
            )
        if not (is_in_memory(value) and value.is_contiguous()):
            raise ValueError(
                f"{name} must be dense and contiguous, since the kernel gets only its address. "
                "Pass a copy from .contiguous()."
            )
        return value.data_ptr()  # type: ignore[no-any-return]

    return convert


def _require_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a pointer: pass a tensor or None, not {type(value).__name__}")
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name} is a {type(value).__name__}, which has no memory of its own. Pass a plain "
            "tensor; for tracing, launch the kernel inside a torch.library.custom_op."
        )


def _integer(name: str, field: Field) -> Converter:
    count = 2 if field.kind == Kind.BOOL else 256**field.size
    least = -count // 2 if field.kind == Kind.SIGNED else 0
    wanted, most = "a bool" if count == 2 else "an int", least + count - 1

    def convert(value: Any, _: torch.device) -> int:
        if type(value) is not int:
            value = int(_require_number(name, value, numbers.Integral, wanted))
        if not least <= value <= most:
            raise ValueError(
                f"{name} must be {least} to {most}, got {value}. Declare it with a type that "
                "holds the value, such as long long."
            )
        return value  # type: ignore[no-any-return]

    return convert


def _real(name: str, field: Field) -> Converter:
    pack = struct.Struct(f"={field.code}").pack

    def convert(value: Any, _: torch.device) -> float:
        if type(value) is not float:
            _require_number(name, value, numbers.Real, "a float")
        try:
            pack(number := float(value))
        except OverflowError:
            raise ValueError(
                f"{name} is a {8 * field.size}-bit float, which cannot hold {value}. Pass "
                "math.inf if that is meant, or declare a wider type."
            ) from None
        return number

    return convert


def _require_number(name: str, value: Any, kind: type, wanted: str) -> Any:
    if not isinstance(value, kind):
        remedy = "Declare it as a pointer" if isinstance(value, torch.Tensor) else "Convert it"
        raise TypeError(f"{name} must be {wanted}, got {type(value).__name__}. {remedy}.")
    return value
