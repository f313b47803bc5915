"""Writes a safetensors file one tensor at a time. The library would need them all in memory."""

import json
from pathlib import Path
from typing import IO, NamedTuple

import torch

from twin8.common.tensor_files import _DTYPES

_STORED_DTYPES = {dtype: name for name, dtype in _DTYPES.items()}
_BYTES_AT_ONCE = 2**20


class _Spooled(NamedTuple):
    dtype: torch.dtype
    shape: list[int]
    start: int
    size: int


class Shard:
    """A file begins with the list of its tensors, so their bytes wait on disk, in `spool`."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool, self._tensors = spool, dict[str, _Spooled]()
        self.size = 0

    def add(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.dtype not in _STORED_DTYPES:
            raise ValueError(f"{name} is {tensor.dtype}, which twin8 does not write; convert it")
        flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
        self._spool.write(flat.view(torch.uint8).numpy().data)
        self._tensors[name] = _Spooled(tensor.dtype, [*tensor.shape], self.size, tensor.nbytes)
        self.size += tensor.nbytes

    def move_to(self, path: Path) -> dict[str, int]:
        """Gives the bytes of each tensor by its name. The shard is then empty."""
        # The format allows no gaps, so only this order aligns every tensor for readers that map it.
        names = sorted(self._tensors, key=lambda name: (-self._tensors[name].dtype.itemsize, name))
        tensors = {name: self._tensors.pop(name) for name in names}
        with path.open("wb") as file:
            file.write(_header(tensors))
            for each in tensors.values():
                self._spool.seek(each.start)
                for done in range(0, each.size, _BYTES_AT_ONCE):
                    file.write(self._spool.read(min(each.size - done, _BYTES_AT_ONCE)))
        self.size = self._spool.seek(0)
        self._spool.truncate()
        return {name: each.size for name, each in tensors.items()}


def _header(tensors: dict[str, _Spooled]) -> bytes:
    told: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (dtype, shape, _, size) in tensors.items():
        offsets = [end, end := end + size]
        told[name] = {"dtype": _STORED_DTYPES[dtype], "shape": shape, "data_offsets": offsets}
    text = json.dumps(told, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
