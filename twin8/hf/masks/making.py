"""The mask function that transformers calls once a forward pass for each kind of layer."""

from typing import Any

import torch
import torch.nn.functional as F

from twin8.common.torch_compat import may_break_graph, never_compiled
from twin8.hf.masks import dense, documents, sharing
from twin8.hf.masks.compact import Mask
from twin8.hf.masks.rules import Rule, rule_of

Tensor = torch.Tensor


def make_mask(masking: Any, *arguments: Any, **options: Any) -> Mask | Tensor | None:
    """`masking` is the module `transformers.masking_utils`, and the rest is as for "sdpa"."""
    if isinstance(given := options.get("attention_mask"), Mask):
        return given  # `generate` makes it ahead of the model for a static KV cache
    mask = None
    # With `use_vmap` the function is a user's, and early releases of transformers give no length.
    if not (arguments or options.get("use_vmap")) and "q_length" in options:
        rule = rule_of(options.get("mask_function", masking.causal_mask_function))
        mask = None if rule is None else _described(rule, **options)
    if not torch.compiler.is_compiling():
        sharing.begin_pass(mask)
    if mask is None:
        return dense.trusted(masking.sdpa_mask(*arguments, **options))
    return None if _goes_without_saying(mask, **options) else mask


def _described(
    rule: Rule,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Mask | None:
    # The subtraction also copies a static cache's length, which the first layer will raise.
    past, seen = q_offset - kv_offset if rule.is_causal else 0, attention_mask
    if isinstance(past, Tensor):
        if past.numel() != 1:
            return None
    elif rule.is_causal and not 0 <= past <= kv_length - q_length:
        return None
    if seen is not None:
        if seen.ndim != 2 or isinstance(kv_offset, Tensor):
            return None
        seen = F.pad(seen.bool(), (-kv_offset, kv_offset + kv_length - seen.shape[1]))
        seen = seen.expand(batch_size, kv_length)
    starts, count = None, None
    if rule.documents is not None:
        if rule.documents.shape != (batch_size, q_length) or q_length != kv_length:
            return None
        starts = documents.changes_in(rule.documents)
        # Here, one break leaves the layers in one graph, and spares most batches any lengths.
        if torch.compiler.is_compiling() and may_break_graph():
            count = _count(starts)
            starts = starts if count else None
    window = rule.window if rule.window is not None and rule.window < kv_length else None
    sizes = batch_size, q_length, kv_length
    return Mask(sizes, torch.device(device), rule.is_causal, past, window, seen, starts, count)


@never_compiled
def _count(starts: Tensor) -> int:
    return int(starts.sum())


def _goes_without_saying(
    mask: Mask,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    **_: Any,
) -> bool:
    may_skip = allow_is_causal_skip if mask.is_causal else allow_is_bidirectional_skip
    return may_skip and mask.seen is None and mask.starts is None and mask.is_default
