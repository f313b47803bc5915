"""Bounds the model that a config describes by what the checkpoint's files hold.

A config of a few bytes could otherwise keep transformers building for hours, or fill the memory.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from twin8.common.tensor_files import Entry
from twin8.hf.checkpoint.source import CONFIG

# The counts that a config's own constructor loops over, before there is a model to watch.
_COUNT = re.compile(r"(?:^|_)(layer|block|depth|stage|label)s?$")
_ALWAYS_ALLOWED = 1000
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.randn)
_BUILT_PER_STORED = 8  # a stored tensor may be split, or tied to several of the model's
_UNSAVED_BYTES = 2**30


def check_counts(config: dict[str, Any], entries: Collection[Entry]) -> None:
    longest = max((size for entry in entries for size in entry.shape), default=0)
    for path, count in _integers(config, ""):
        counted = _COUNT.search(path.rpartition(".")[2])
        if counted and count > max(len(entries), longest, _ALWAYS_ALLOWED):
            raise ValueError(
                f"{CONFIG} asks for {count} {counted[1]}s in {path}, but the checkpoint has "
                f"{len(entries)} tensors, with no side longer than {longest}"
            )


def _integers(value: object, path: str) -> Iterator[tuple[str, int]]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _integers(each, f"{path}.{key}".lstrip("."))
    elif isinstance(value, list):
        for each in value:
            yield from _integers(each, path)
    elif isinstance(value, int):
        yield path, value


class TensorBudget(TorchFunctionMode):
    """Stops a model's constructor once it has made far more tensors than the files could fill."""

    def __init__(self, stored: int) -> None:
        super().__init__()
        self._stored, self._left = stored, _BUILT_PER_STORED * stored + _ALWAYS_ALLOWED

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._left -= func in _FACTORIES
        if self._left < 0:
            raise ValueError(
                f"it asks for far more layers than the checkpoint's {self._stored} tensors can fill"
            )
        return func(*args, **kwargs or {})


def check_unsaved(tensors: dict[str, torch.Tensor], stored_bytes: int) -> None:
    """Masks and position tables take their size from the config alone."""
    needed = sum(tensor.nbytes for tensor in tensors.values())
    if needed > max(stored_bytes, _UNSAVED_BYTES):
        largest = max(tensors, key=lambda key: tensors[key].nbytes)
        raise ValueError(
            f"{CONFIG} asks for {needed} bytes of tensors that no file holds, such as {largest} of "
            f"shape {list(tensors[largest].shape)}; the limit is 1 GiB, or the checkpoint's size"
        )
