"""Reads a safetensors file one tensor at a time. Nothing in the file is executed."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

_DTYPES = {
    **{"BOOL": torch.bool, "U8": torch.uint8, "I8": torch.int8, "I16": torch.int16},
    **{"I32": torch.int32, "I64": torch.int64, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F32": torch.float32, "F64": torch.float64, "F8_E8M0": torch.float8_e8m0fnu},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
    **{"U16": torch.uint16, "U32": torch.uint32, "U64": torch.uint64, "C64": torch.complex64},
}
_OTHER_KINDS = {
    b"PK\x03\x04": "a zip archive, as torch.save writes; twin8 never unpickles",
    b"\x80\x02\x8a\x0a": "a pickle, as torch.save once wrote; twin8 never unpickles",
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"GGUF": "a GGUF file",
}


class Entry(NamedTuple):
    path: Path
    name: str
    stored_dtype: str
    shape: tuple[int, ...]
    start: int
    size: int  # in bytes

    @property
    def dtype(self) -> torch.dtype:
        if self.stored_dtype not in _DTYPES:
            raise ValueError(f"{self.name} is {self.stored_dtype}, which twin8 does not read")
        return _DTYPES[self.stored_dtype]

    def read(self) -> torch.Tensor:
        """Into memory of its own. A mapping would count twice, and tie the tensor to the file."""
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.start)
            if file.readinto(tensor.view(-1).view(torch.uint8).numpy().data) != self.size:
                raise ValueError(f"{self.path} was truncated while it was being read")
        return tensor


def entries_of(path: Path) -> dict[str, Entry]:
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:  # the first checks the header
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (SafetensorError, OSError, UnicodeError) as error:
        raise ValueError(_unreadable(path, error)) from None
    entries = {}
    for name, told in header.items():
        if name != "__metadata__":
            (start, end), shape = told["data_offsets"], tuple(told["shape"])
            entries[name] = Entry(path, name, told["dtype"], shape, 8 + length + start, end - start)
    return entries


def _unreadable(path: Path, error: Exception) -> str:
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as reason:
        return f"cannot read {path}: {reason.strerror}"
    for magic, kind in _OTHER_KINDS.items():
        if start.startswith(magic):
            return f"{path} is not a safetensors file: it is {kind}"
    cause = f"it is truncated or damaged: {error}" if start else "it is empty"
    return f"{path} is not a whole safetensors file ({cause})"
