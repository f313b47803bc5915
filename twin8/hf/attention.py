"""The attention implementation "twin8" of Hugging Face's transformers."""

import importlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from twin8.common.torch_compat import constant_when_compiled
from twin8.hf import attention_fallback
from twin8.hf.masks import dense
from twin8.hf.masks.compact import Mask
from twin8.hf.masks.documents import packing_in
from twin8.hf.masks.layout import Layout
from twin8.hf.masks.making import make_mask
from twin8.hf.masks.sequences import Sequences
from twin8.hf.masks.sharing import shared_layout
from twin8.nn.attention import attention, varlen_attention
from twin8.ops.attention.tiles import HEAD_MULTIPLE

Tensor = torch.Tensor

_NAME = "twin8"
_NEVER_HONOURED = {
    "position_bias": "a position bias",
    **dict.fromkeys(("indices", "block_indices"), "a sparse choice of keys"),
}


def register(modeling: Any) -> None:
    """`modeling` is the module `transformers.modeling_utils`."""
    try:
        masking = importlib.import_module("transformers.masking_utils")
    except ImportError:  # an old release, which could not say what a mask hides
        return

    def mask(*arguments: Any, **options: Any) -> Any:
        _check_family(type(options.get("config")), modeling.PreTrainedModel)
        return make_mask(masking, *arguments, **options)

    masking.AttentionMaskInterface.register(_NAME, mask)
    modeling.AttentionInterface.register(_NAME, forward)


def _check_family(config: type, base: type) -> None:
    """Other models misread a boolean mask or its absence, and most would never call `forward`."""
    if not _is_served(config, base):
        raise ValueError(
            f'twin8\'s attention needs a model that supports "sdpa" or flash attention, and those '
            f'of {config.__name__} do not; use attn_implementation="eager"'
        )


@constant_when_compiled
def _is_served(config: type, base: type) -> bool:
    flags = [
        getattr(model, "_supports_sdpa", False)
        or all(getattr(model, f"_supports_{x}", False) for x in ("flash_attn", "attention_backend"))
        for model in _descendants(base)
        if getattr(model, "config_class", None) is config
    ]
    return any(flags) or not flags


def _descendants(base: Any) -> Iterator[type]:
    for child in base.__subclasses__():
        yield child
        yield from _descendants(child)


def forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From `[batch, heads, tokens, size]` to `[batch, tokens, heads, size]`, with no weights."""
    _check_call(others)
    sizes = batch, rows, keys = query.shape[0], query.shape[2], key.shape[2]
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    sinks = sinks_in(others)
    if (tensor := _tensor_of(attention_mask, sizes)) is not None:
        mask = _read_from(tensor, sizes, query.device)
    elif isinstance(attention_mask, Mask):
        mask = attention_mask
        mask = mask if mask.device == query.device else mask.to(query.device)
    else:
        mask = _implied(sizes, query.device, is_causal, others.get("sliding_window"))
    packing = packing_in(others, batch, rows, is_causal if mask is None else mask.is_causal)
    layout = Layout() if mask is None else shared_layout(mask, packing)
    scaling = query.shape[3] ** -0.5 if scaling is None else scaling

    if mask is None or layout.obstacle or dropout:
        why = "dropout" if dropout else layout.obstacle or "a mask that is not plainly causal"
        is_plain = mask is not None and layout.sequences is None and not layout.obstacle
        if mask is not None:
            is_causal = mask.is_causal
            tensor = None if is_plain and mask.is_default else mask.dense()
        if packing is not None and tensor is not None and not is_plain:
            tensor = dense.narrowed(tensor, packing, *sizes)
        settings = {"dropout": dropout, "scaling": scaling, "is_causal": is_causal, **others}
        operands = query, key, value
        return attention_fallback.attend(why, module, operands, tensor, sinks, settings), None

    options: dict[str, Any] = {
        "is_causal": mask.is_causal,
        "scale": scaling,
        "window": mask.window,
        "softcap": others.get("softcap"),
        "sinks": sinks,
    }
    size = value.shape[3]
    if mask.used_keys < keys:
        key, value = key[:, :, : mask.used_keys], value[:, :, : mask.used_keys]
    q, k, v = padded(query), padded(key), padded(value)
    if layout.sequences is None:
        past = mask.keys - rows if isinstance(mask.past, Tensor) else mask.past
        out = attention(q, k, v, q_offset=past, **options).transpose(1, 2)
    else:
        out = _in_sequences(q, k, v, layout.sequences, options)
    # Padding gives zeros, but `generate` takes the next token from a row's end whatever is there.
    if layout.last_query is not None and not (getattr(module, "training", 0) or out.requires_grad):
        out[:, -1:] = _in_sequences(q[:, :, -1:], k, v, layout.last_query, options)
    return (out if out.shape[3] == size else out[..., :size]).contiguous(), None


def sinks_in(others: dict[str, Any]) -> Tensor | None:
    return others.get("sinks" if others.get("s_aux") is None else "s_aux")


def unhonoured_in(others: dict[str, Any]) -> str | None:
    for name, what in _NEVER_HONOURED.items():
        if others.get(name) is not None:
            return what
    return None


def _check_call(others: dict[str, Any]) -> None:
    if what := unhonoured_in(others):
        raise ValueError(f'twin8\'s attention cannot apply {what}; use attn_implementation="eager"')
    if _is_context_parallel(F.scaled_dot_product_attention):
        raise ValueError(
            "under PyTorch's context_parallel, twin8's attention would see only this rank's keys; "
            'use attn_implementation="sdpa", or call twin8.attention with group='
        )


@constant_when_compiled
def _is_context_parallel(sdpa: object) -> bool:
    """`context_parallel` shards the tokens, and puts a ring in the place of that function."""
    return str(sdpa.__module__).startswith("torch.distributed.")


def _tensor_of(mask: Mask | Tensor | None, sizes: tuple[int, int, int]) -> Tensor | None:
    """None unless it is a tensor, or a `Mask` that no longer describes the call."""
    if not isinstance(mask, Mask):
        return mask
    if mask.exposed is None and (mask.batch, mask.rows, mask.keys) != sizes:
        return mask.dense()  # it may broadcast
    return mask.exposed


def _read_from(tensor: Tensor, sizes: tuple[int, int, int], device: torch.device) -> Mask | None:
    _, rows, keys = sizes
    if (shift := dense.shift_of(tensor, rows, keys)) is None:
        return None
    return Mask(sizes, device, True, shift) if shift < keys - 1 else Mask(sizes, device, False)


def _implied(
    sizes: tuple[int, int, int], device: torch.device, is_causal: bool, window: int | None
) -> Mask:
    """As for "sdpa": one query sees the whole KV cache, and more queries start at its first key."""
    _, rows, keys = sizes
    window = window if window and window < keys else None
    if window and not is_causal:
        raise ValueError(
            f"twin8's attention cannot apply a bidirectional window of {window} to {keys} keys; "
            'use attn_implementation="sdpa"'
        )
    return Mask(sizes, device, is_causal, keys - 1 if is_causal and rows == 1 else 0, window)


def padded(x: Tensor) -> Tensor:
    return F.pad(x, (0, extra)) if (extra := -x.shape[3] % HEAD_MULTIPLE) else x


def _in_sequences(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, options: dict[str, Any]
) -> Tensor:
    queries, keys = sequences
    (batch, _, rows, _), length = q.shape, k.shape[2]
    q, k, v = queries.flattened(q), keys.flattened(k), keys.flattened(v)
    out = varlen_attention(q, k, v, queries.bounds, keys.bounds, rows, length, **options)
    return queries.restored(out).view(batch, rows, *out.shape[1:])
