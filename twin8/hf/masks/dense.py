"""Masks that are tensors: a caller's own, or one that no `Mask` can describe."""

import torch
import torch.nn.functional as F
from torch.utils.weak import WeakIdKeyDictionary

from twin8.common.torch_compat import is_capturing, never_compiled, version_of
from twin8.hf.masks import documents
from twin8.hf.masks.documents import BOUNDS, POSITIONS, Packing

Tensor = torch.Tensor

_shifts = WeakIdKeyDictionary()  # every layer of a model is given the same mask


def trusted(mask: Tensor | None) -> Tensor | None:
    """It is this pass's own, so it is read only once even if it is an inference tensor."""
    if mask is not None and not torch.compiler.is_compiling():
        _shifts[mask] = None, None
    return mask


@never_compiled
def shift_of(mask: Tensor, rows: int, keys: int) -> int | None:
    """The shift if query i sees exactly the keys up to i + shift, or None. It syncs the GPU."""
    if mask.ndim != 4 or mask.shape[3] != keys or not mask.numel() or is_capturing(mask.device):
        return None
    if mask.requires_grad:
        return None
    if mask.is_inference() and mask not in _shifts:  # the caller's, whose changes leave no trace
        return _read_shift(mask, rows, keys)
    version = version_of(mask)
    if mask not in _shifts or _shifts[mask][0] != (version, rows):
        _shifts[mask] = (version, rows), _read_shift(mask, rows, keys)
    return _shifts[mask][1]  # type: ignore[no-any-return]


def _read_shift(mask: Tensor, rows: int, keys: int) -> int | None:
    seen = mask
    if mask.dtype != torch.bool:  # it is added to the scores
        seen = mask == 0
        if not mask.is_floating_point() or not (seen | (mask <= torch.finfo(mask.dtype).min)).all():
            return None
    shift = int(seen[0, 0, 0].sum()) - 1
    causal = seen.new_ones((rows, keys)).tril(shift)
    return shift if shift >= 0 and bool((seen == causal).all()) else None


def narrowed(mask: Tensor, packing: Packing, batch: int, rows: int, keys: int) -> Tensor:
    """So that each query sees only its own document."""
    seen = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min
    seen = seen[:, 0].expand(batch, rows, keys)
    starts = documents.starts_in(packing, batch, rows, None).to(mask.device)

    # The key of each query's own token. A KV cache has others before it, and maybe room after.
    row, key = torch.arange(rows, device=mask.device), torch.arange(keys, device=mask.device)
    past = 0 if rows == keys else ((seen[:, -1] * key).amax() - (rows - 1)).clamp(min=0)
    own = (row + past).clamp(max=keys - 1)
    if packing.keyword == BOUNDS:
        documents.check_bounds(packing, batch * rows, past != 0)
    if packing.keyword == POSITIONS:  # padding and speculative trees restart too, but are parted
        starts = starts & seen[:, row, own] & seen[:, row, (own - 1).clamp(min=0)]
    numbers = starts.cumsum(1)
    of_keys = F.pad(numbers, (1, 0))[:, (key - past + 1).clamp(0, rows)]
    apart = (numbers[:, :, None] != of_keys[:, None])[:, None]
    return torch.where(apart, False if mask.dtype == torch.bool else -torch.inf, mask)
