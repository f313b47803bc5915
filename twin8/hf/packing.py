"""Keeps documents that are packed into one row from attending to each other.

transformers masks them only when there is no KV cache, and otherwise leaves that to the attention.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.weak import WeakIdKeyDictionary

from twin8.common.torch_compat import assert_async, is_capturing, never_compiled, version_of

Tensor = torch.Tensor

_restarts = WeakIdKeyDictionary()  # every layer of a model is given the same positions


def begin_pass() -> None:
    """A change to an inference tensor leaves no trace, so each pass reads the positions again."""
    _restarts.clear()


def packed_mask(
    query: Tensor, keys: int, mask: Tensor | None, causal: bool, given: Mapping[str, Any]
) -> Tensor | None:
    """The mask, narrowed to each query's own document; or None if nothing is packed."""
    batch, _, rows, _ = query.shape
    starts = _stated_starts(query, keys, given)
    is_implied = starts is None
    if starts is None:
        positions: Any = given.get("position_ids")
        has_positions = isinstance(positions, Tensor) and positions.shape[1:] == (rows,)
        if not (causal and rows > 1 and has_positions and _may_restart(positions, mask)):
            return None
        starts = _restarts_in(positions)
    device = query.device
    if mask is None:
        mask = torch.ones((1, 1, rows, keys), dtype=torch.bool, device=device)
        mask = mask.tril() if causal else mask
    seen = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min
    seen, starts = seen[:, 0].expand(batch, rows, keys), starts.to(device).expand(batch, rows)

    # The key of each query's own token. A KV cache has others before it, and maybe room after.
    row, key = torch.arange(rows, device=device), torch.arange(keys, device=device)
    past = 0 if rows == keys else ((seen[:, -1] * key).amax() - (rows - 1)).clamp(min=0)
    own = row + past
    if is_implied:  # padding and speculative trees restart too, but the mask already parts them
        starts = starts & seen[:, row, own] & seen[:, row, (own - 1).clamp(min=0)]
    documents = starts.cumsum(1)
    of_keys = F.pad(documents, (1, 0))[:, (key - past + 1).clamp(0, rows)]
    apart = (documents[:, :, None] != of_keys[:, None])[:, None]
    return torch.where(apart, False if mask.dtype == torch.bool else -torch.inf, mask)


def _stated_starts(query: Tensor, keys: int, given: Mapping[str, Any]) -> Tensor | None:
    """Whether each token starts another document, by `cu_seq_lens_q` or `seq_idx`."""
    batch, _, rows, _ = query.shape
    bounds, indices = given.get("cu_seq_lens_q"), given.get("seq_idx")
    if bounds is not None and len(bounds) > 2:
        of_keys = given.get("cu_seq_lens_k")
        _check_bounds(bounds, bounds if of_keys is None else of_keys, batch, rows, keys)
        tokens = torch.arange(batch * rows, device=bounds.device, dtype=bounds.dtype)
        indices = torch.searchsorted(bounds, tokens, right=True).view(batch, rows)
    elif indices is None or indices.shape != (batch, rows):
        return None
    return F.pad(indices.diff() != 0, (1, 0))


def _check_bounds(of_queries: Tensor, of_keys: Tensor, batch: int, rows: int, keys: int) -> None:
    fault = (
        "twin8's attention needs cu_seq_lens_q and cu_seq_lens_k to be equal, and to end at the "
        "number of tokens, with no earlier keys in a cache"
    )
    if rows != keys or of_queries.shape != of_keys.shape:
        raise ValueError(fault)
    fit = (of_queries == of_keys).all() & (of_queries[-1] == batch * rows)
    if _cannot_read(fit):
        assert_async(fit, fault)
    elif not fit:
        raise ValueError(fault)


def _restarts_in(positions: Tensor) -> Tensor:
    """As in flash attention, only the lowest position starts a document; a gap does not."""
    return F.pad(positions[:, 1:] == positions.amin(1, keepdim=True), (1, 0))


def _may_restart(positions: Tensor, mask: Tensor | None) -> bool:
    if mask is None and _cannot_read(positions):
        assert_async(
            ~_restarts_in(positions).any(),
            "twin8's attention cannot find packed documents by position_ids in a compiled or "
            "captured graph; give cu_seq_lens_q, or use_cache=False",
        )
        return False
    return _read_restarts(positions)


@never_compiled
def _read_restarts(positions: Tensor) -> bool:
    """Whether any position starts a new document. It syncs the GPU once a forward pass."""
    if is_capturing(positions.device):
        return True
    version = version_of(positions)
    if positions not in _restarts or _restarts[positions][0] != version:
        _restarts[positions] = version, bool(_restarts_in(positions).any())
    return _restarts[positions][1]  # type: ignore[no-any-return]


def _cannot_read(tensor: Tensor) -> bool:
    return torch.compiler.is_compiling() or is_capturing(tensor.device)
