"""Finds the documents that are packed into a row, from the keywords that attention is given.

transformers masks them only when there is no KV cache, and otherwise leaves that to the attention.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from twin8.common.torch_compat import assert_async

Tensor = torch.Tensor

BOUNDS, INDICES, POSITIONS = "cu_seq_lens_q", "seq_idx", "position_ids"
_BAD_BOUNDS = (
    "twin8's attention needs cu_seq_lens_q and cu_seq_lens_k to be equal, and to end at the "
    "number of tokens, with no earlier keys in a cache"
)


class Packing(NamedTuple):
    """The keyword that tells of documents, and its tensor. Positions may show none."""

    keyword: str
    tensor: Tensor
    of_keys: Tensor | None = None


def packing_in(given: Mapping[str, Any], batch: int, rows: int, is_causal: bool) -> Packing | None:
    bounds, indices, positions = given.get(BOUNDS), given.get(INDICES), given.get(POSITIONS)
    if bounds is not None and len(bounds) > 2:
        return Packing(BOUNDS, bounds, given.get("cu_seq_lens_k"))
    if rows == 1:
        return None
    if indices is not None and indices.shape == (batch, rows):
        return Packing(INDICES, indices)
    if is_causal and isinstance(positions, Tensor) and positions.shape[1:] == (rows,):
        return Packing(POSITIONS, positions)
    return None


def starts_in(packing: Packing, batch: int, rows: int, is_real: Tensor | None) -> Tensor:
    """Whether each token starts another document. `is_real` is false for padding."""
    tensor = packing.tensor
    if packing.keyword == BOUNDS:
        tokens = torch.arange(batch * rows, device=tensor.device, dtype=tensor.dtype)
        return changes_in(torch.searchsorted(tensor, tokens, right=True).view(batch, rows))
    if packing.keyword == INDICES:
        return changes_in(tensor)
    # As in flash attention, only the lowest position starts a document; a gap does not.
    if is_real is not None:  # padding has any positions
        tensor = tensor.to(is_real.device)
        tensor = tensor.where(is_real, tensor.amax() + 1)
    starts = tensor[:, 1:] == tensor.amin(1, keepdim=True)
    if is_real is not None:
        starts = starts & is_real[:, 1:] & is_real[:, :-1]
    return F.pad(starts, (1, 0)).expand(batch, rows)


def changes_in(numbers: Tensor) -> Tensor:
    return F.pad(numbers[:, 1:] != numbers[:, :-1], (1, 0))


def check_bounds(packing: Packing, tokens: int, has_past: bool | Tensor) -> None:
    bounds = packing.tensor
    of_keys = bounds if packing.of_keys is None else packing.of_keys
    if bounds.shape != of_keys.shape or (not isinstance(has_past, Tensor) and has_past):
        raise ValueError(_BAD_BOUNDS)
    fit = (bounds == of_keys).all() & (bounds[0] == 0) & (bounds[-1] == tokens)
    if isinstance(has_past, Tensor):
        fit = fit & ~has_past
    if not fit.is_cpu or torch.compiler.is_compiling():
        assert_async(fit, _BAD_BOUNDS)
    elif not fit:
        raise ValueError(_BAD_BOUNDS)
