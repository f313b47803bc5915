"""Matrices from a user's safetensors file. Nothing in the file is executed."""

import functools
import math
import os
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from twin8.cli.console import UsageError

_DTYPES = ("F32", "F16", "BF16")
_MOST_SHAPES = 6
_MOST_ELEMENTS = 2**30
_OTHER_KINDS = {
    b"PK\x03\x04": "a zip archive, as torch.save writes; twin8 never unpickles",
    b"\x80\x02\x8a\x0a": "a pickle, as torch.save once wrote; twin8 never unpickles",
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"GGUF": "a GGUF file",
}


def read_matrices(path: Path) -> tuple[list[tuple[str, Callable[[], torch.Tensor]]], str]:
    """A named loader for one matrix of each of the largest shapes, and a line that says so."""
    if not os.path.isfile(path):
        fault = "is not a file" if os.path.exists(path) else "does not exist"
        raise UsageError(f"{path} {fault}; --input takes one .safetensors file")
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            kinds = {name: (s.get_dtype(), tuple(s.get_shape())) for name, s in slices.items()}
    except (SafetensorError, OSError, UnicodeError) as error:
        raise UsageError(_unreadable(path, error)) from None

    first_of_kind: dict[tuple[str, tuple[int, ...]], str] = {}
    for name, (dtype, shape) in kinds.items():
        if dtype in _DTYPES and len(shape) >= 2 and math.prod(shape):
            first_of_kind.setdefault((dtype, shape), name)
    if not first_of_kind:
        found = ", ".join(sorted({f"{len(shape)}-d {dtype}" for dtype, shape in kinds.values()}))
        raise UsageError(
            f"{path} has no fp32, fp16 or bf16 matrix with elements in it; it holds "
            f"{found or 'no tensors'}"
        )
    elements = {name: math.prod(shape) for (_, shape), name in first_of_kind.items()}
    fitting = [name for name, count in elements.items() if count <= _MOST_ELEMENTS]
    if not fitting:
        raise UsageError(f"every matrix in {path} is past the benchmark's limit of 2**30 elements")
    chosen = sorted(fitting, key=lambda name: -elements[name])[:_MOST_SHAPES]
    note = f"{path.name}: one matrix for each of {len(chosen)} of its {len(elements)} shapes"
    note += ", leaving out those over 2**30 elements." if len(fitting) < len(elements) else "."
    return [(_printable(name), functools.partial(_load, path, name)) for name in chosen], note


def _load(path: Path, name: str) -> torch.Tensor:
    with safe_open(path, "pt") as file:
        tensor: torch.Tensor = file.get_tensor(name).clone()  # the file may hold it misaligned
    return tensor


def _printable(name: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in name)


def _unreadable(path: Path, error: Exception) -> str:
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as reason:
        return f"cannot read {path}: {reason.strerror}"
    for magic, kind in _OTHER_KINDS.items():
        if start.startswith(magic):
            return f"{path} is not a safetensors file: it is {kind}"
    return f"{path} is not a whole safetensors file ({error if start else 'it is empty'})"
