"""Lets the layers of a forward pass share one layout for each mask, and all masks one sync."""

import collections
import threading
import weakref
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from twin8.common.torch_compat import version_of
from twin8.hf.masks.compact import Mask
from twin8.hf.masks.documents import Packing
from twin8.hf.masks.layout import (
    Counts,
    Layout,
    Tokens,
    can_read,
    counts_in,
    layout_of,
    tokens_of,
    wants_counts,
)


class _Pass(threading.local):
    def __init__(self) -> None:
        self.unread: collections.deque[weakref.ref[Mask]] = collections.deque(maxlen=4)


_pass = _Pass()
_by_packing = WeakIdKeyDictionary()  # for calls that come with no mask to keep their layout on


def begin_pass(mask: Mask | None) -> None:
    """A change to an inference tensor leaves no trace, so each pass reads the positions again."""
    _by_packing.clear()
    if mask is not None and _has_tensors(mask):
        _pass.unread.append(weakref.ref(mask))


def shared_layout(mask: Mask, packing: Packing | None) -> Layout:
    if packing is None and not _has_tensors(mask):
        return Layout()
    if torch.compiler.is_compiling():  # a checkpointed layer may not write to its arguments
        return layout_of(mask, packing, None)
    is_readable = can_read(mask.device)
    found = mask.found
    key: tuple[Any, ...] = _identity_of(packing), is_readable
    if packing is not None and not _has_tensors(mask):
        found = _by_packing.setdefault(packing.tensor, {}) if is_readable else {}
        key += (mask.batch, mask.rows, mask.used_keys, mask.is_causal, mask.past, mask.device)
    if key not in found:
        read = _read(mask, packing) if is_readable and wants_counts(mask, packing) else None
        # A mask holds the tensor, so that no other can take its identity.
        found[key] = layout_of(mask, packing, read), packing if found is mask.found else None
    return found[key][0]  # type: ignore[no-any-return]


def _read(mask: Mask, packing: Packing | None) -> tuple[Tokens, Counts]:
    """A model with two kinds of layer has made two masks by now, and both are read."""
    key = "counts", _identity_of(packing)
    if key not in mask.found:
        others = [each() for each in _pass.unread] if _has_tensors(mask) else []
        masks = [mask, *(each for each in others if each is not None and _is_twin(each, mask))]
        _pass.unread.clear()
        tokens = [tokens_of(each, packing) for each in masks]
        counts = torch.stack([counts_in(each, mask.device) for each in tokens]).tolist()
        for each, own_tokens, own_counts in zip(masks, tokens, counts, strict=True):
            each.found[key] = (own_tokens, Counts(*own_counts)), packing
    return mask.found.pop(key)[0]  # type: ignore[no-any-return]


def _is_twin(other: Mask, mask: Mask) -> bool:
    traits = [(each.batch, each.rows, each.is_causal, each.device) for each in (other, mask)]
    return other is not mask and traits[0] == traits[1]


def _has_tensors(mask: Mask) -> bool:
    return mask.is_padded or mask.starts is not None


def _identity_of(packing: Packing | None) -> Any:
    return packing and (id(packing.tensor), version_of(packing.tensor))
