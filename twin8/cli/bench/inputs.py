"""Matrices from a user's safetensors file. Nothing in the file is executed."""

import math
import os
from collections.abc import Callable
from pathlib import Path

import torch

from twin8.cli.console import UsageError
from twin8.common.tensor_files import entries_of

_DTYPES = ("F32", "F16", "BF16")
_MOST_SHAPES = 6
_MOST_ELEMENTS = 2**30


def read_matrices(path: Path) -> tuple[list[tuple[str, Callable[[], torch.Tensor]]], str]:
    """A named loader for one matrix of each of the largest shapes, and a line that says so."""
    if not os.path.isfile(path):
        fault = "is not a file" if os.path.exists(path) else "does not exist"
        raise UsageError(f"{path} {fault}; --input takes one .safetensors file")
    try:
        entries = entries_of(path)
    except ValueError as error:
        raise UsageError(str(error)) from None
    kinds = {name: (entry.stored_dtype, entry.shape) for name, entry in sorted(entries.items())}

    first_of_kind: dict[tuple[str, tuple[int, ...]], str] = {}
    for name, (dtype, shape) in kinds.items():
        if dtype in _DTYPES and len(shape) >= 2 and all(shape):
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
    return [(_printable(name), entries[name].read) for name in chosen], note


def _printable(name: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in name)
