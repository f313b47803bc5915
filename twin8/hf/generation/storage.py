"""Room for a DynamicCache to grow in place, at the fixed addresses that a graph needs.

The cache stays transformers' own. Its layers get views of the filled part, which no later step
writes, and each new storage starts as a copy. So nothing that a user holds is ever overwritten.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from twin8.hf.generation.fp8_cache import PLAIN_LAYERS, Fp8Layer
from twin8.hf.generation.plain import scores_of
from twin8.nn.fusion.decoding import AttentionCall, DecodeCache, Scores
from twin8.ops.kv_cache import HEAD_SIZES

Tensor = torch.Tensor

_ODD_CACHE = "its cache does not just hold each layer's keys and values"
_NOT_FUSED = "one of its decoder layers is not fused"


class UnsuitedError(Exception):
    """Says why a step must be an ordinary call of the model. The cache's contents are unchanged."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise UnsuitedError(otherwise)


def _parts_of(layer: Any) -> list[Any]:
    return [layer.codes, layer.scales] if type(layer) is Fp8Layer else [layer]


class _Part:
    """The keys and values of one of transformers' layers."""

    def __init__(self, layer: Any, room: int) -> None:
        self._layer, self._filled = layer, layer.keys.shape[2]
        self._kept = layer.sliding_window - 1 if layer.is_sliding else self._filled + room
        self.tensors = [F.pad(x, (0, 0, 0, room)).contiguous() for x in (layer.keys, layer.values)]
        self._show()

    def is_current(self) -> bool:
        return self._layer.keys is self._views[0] and self._layer.values is self._views[1]

    def advance(self) -> None:
        self._filled += 1
        if self._layer.is_sliding:
            self._layer.cumulative_length += 1
        self._show()

    def _show(self) -> None:
        count = min(self._filled, self._kept)
        self._views = [each.narrow(2, self._filled - count, count) for each in self.tensors]
        self._layer.keys, self._layer.values = self._views


class Storage(DecodeCache):
    """It goes to the model in place of the cache, and refuses every use but a fused layer's.

    Args:
        starts: int32 [batch], each sequence's first token after its padding; or None.
        windows: of each layer, as the model's config has them.
        room: the tokens that it can take.
    """

    def __init__(self, cache: Any, starts: Any, windows: list[int | None], room: int) -> None:
        length = cache.get_seq_length()
        require(len(cache.layers) == len(windows) > 0 and length, _ODD_CACHE)
        for layer, window in zip(cache.layers, windows, strict=True):
            require(_suits(part := _parts_of(layer)[0], length, window), _ODD_CACHE)
            require((size := part.keys.shape[3]) in HEAD_SIZES, f"its heads have a size of {size}")
        self.cache, self.room, self.length, self._windows = cache, room, length, windows
        self._layers, self._attended = [*cache.layers], list[int]()
        # A layer with a window has dropped its first tokens, and counts from those that it holds.
        held = [_parts_of(layer)[0].keys.shape[2] for layer in cache.layers]
        first, counts = _parts_of(cache.layers[0])[0].keys, sorted(set(held))
        self.mask = first.new_empty((len(first), 1, 1, 0), dtype=torch.bool)  # never read
        self._lengths = first.new_tensor([n + 1 for n in counts], dtype=torch.int32)
        bounds = {
            n: (own, None if starts is None else starts - (length - n))
            for n, own in zip(counts, self._lengths, strict=True)
        }
        self._parts: list[_Part] = []
        self._operands: list[tuple[Any, ...]] = []
        for layer, count in zip(cache.layers, held, strict=True):
            self._parts += (parts := [_Part(each, room) for each in _parts_of(layer)])
            rows, scales = parts[0].tensors, parts[1].tensors if parts[1:] else [None, None]
            rows = [each.view(layer.encoding) for each in rows] if parts[1:] else rows
            self._operands.append((*rows, *scales, *bounds[count]))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("is_"):  # such as `is_sliding`, which stays the same from step to step
            return getattr(self.cache, name)
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnsuitedError(_NOT_FUSED)

    def holds(self, cache: Any) -> bool:
        """Whether it has room, and nobody else has changed the cache."""
        is_same = cache is self.cache and cache.layers == self._layers
        return self.room > 0 and is_same and all(each.is_current() for each in self._parts)

    def operands(self, call: AttentionCall, dtype: torch.dtype) -> tuple[Scores, tuple[Any, ...]]:
        if (scores := scores_of(call)) is None or call.mask is not self.mask:
            raise UnsuitedError("its attention is not one that twin8 can stand in for")
        require(call.layer in range(len(self._layers)), _ODD_CACHE)
        k, _, k_scale, *_ = tensors = self._operands[call.layer]
        require(scores.window == self._windows[call.layer], "its window differs from its config's")
        require(k_scale is not None or k.dtype == dtype, "its cache has another dtype")
        require(k.is_cpu or dtype != torch.float32, "it is in fp32, which the kernel does not take")
        self._attended.append(call.layer)
        return scores, tensors

    def serve(self, forward: Callable[[], Any]) -> Any:
        """Calls the model, which must attend once with each layer."""
        self._attended = []
        outputs = forward()
        require(sorted(self._attended) == [*range(len(self._layers))], _NOT_FUSED)
        return outputs

    def advance(self) -> None:
        """After a step, whose token then shows in the cache."""
        self._lengths += 1
        self.room, self.length = self.room - 1, self.length + 1
        for part in self._parts:
            part.advance()


def _suits(layer: Any, length: int, window: int | None) -> bool:
    if type(layer) not in PLAIN_LAYERS or layer.get_seq_length() != length:
        return False
    if layer.is_sliding and (layer.sliding_window != window or getattr(layer, "record_past", 0)):
        return False
    k, v = layer.keys, layer.values
    is_whole = k.ndim == 4 and k.shape[2] >= min(length, (window or length + 1) - 1)
    return is_whole and (k.shape, k.dtype) == (v.shape, v.dtype)
