"""Lets layers that read one tensor, as q, k and v do, save one FP8 copy of it for their backward.

With a copy each, they would keep more than bf16 layers do. Only the saved copy is shared, and only
once with each layer: between two steps, a write to the input may have escaped its version counter.
"""

import threading
import weakref

import torch

from twin8.common.torch_compat import (
    base_of,
    has_dispatch_mode,
    is_capturing,
    stream_of,
    version_of,
)
from twin8.nn.casts import Casts, State

Tensor = torch.Tensor


class _Latest(threading.local):
    """Its references are weak, so a copy is shared only while some backward pass needs it."""

    key: object = None
    tensors: tuple["weakref.ref[Tensor]", ...] = ()  # the input, and its copy's data and scale
    readers: tuple[int, ...] = ()  # the identities of their weights


_latest = _Latest()


def key_of(x: Tensor, casts: Casts, state: State) -> object:
    """None where nothing is shared: a trace or a graph holds its own cast, a state its scale."""
    if torch.compiler.is_compiling() or state.scale is not None:
        return None
    traced = type(x) is not Tensor or has_dispatch_mode()
    if traced or x.is_inference() or is_capturing(x.device):
        return None
    return id(x), version_of(x), x.data_ptr(), casts.block, stream_of(x)


def find(key: object, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor] | None:
    """The data and the scale of x's transpose, if the last layer saved them."""
    if key is None or key != _latest.key or _identity(weight) in _latest.readers:
        return None
    _latest.readers += (_identity(weight),)
    source, data, scale = (reference() for reference in _latest.tensors)
    return None if source is not x or data is None or scale is None else (data, scale)


def offer(key: object, x: Tensor, weight: Tensor, data: Tensor, scale: Tensor) -> None:
    if key is not None:
        _latest.readers = (_identity(weight),)
        _latest.key, _latest.tensors = key, (weakref.ref(x), weakref.ref(data), weakref.ref(scale))


def _identity(weight: Tensor) -> int:
    return id(base_of(weight))  # a Conv1D passes a new view
