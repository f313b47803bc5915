"""The attention implementation "twin8" of Hugging Face's transformers."""

import importlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.weak import WeakIdKeyDictionary

from twin8.common.torch_compat import (
    constant_when_compiled,
    is_capturing,
    never_compiled,
    version_of,
)
from twin8.hf import packing
from twin8.nn.attention import attention
from twin8.ops.attention.tiles import HEAD_SIZES

Tensor = torch.Tensor

_NAME = "twin8"
_NEVER_HONOURED = {
    "softcap": "a soft cap",
    "position_bias": "a position bias",
    **dict.fromkeys(("s_aux", "sinks"), "sinks"),
    **dict.fromkeys(("indices", "block_indices"), "a sparse choice of keys"),
}

_shifts = WeakIdKeyDictionary()  # every layer of a model is given the same mask


def register(modeling: Any) -> None:
    """`modeling` is the module `transformers.modeling_utils`."""
    try:
        masks = importlib.import_module("transformers.masking_utils")
    except ImportError:  # an old release, which could not say what a mask hides
        return

    def mask(*arguments: Any, **options: Any) -> Any:
        _check_family(type(options.get("config")), modeling.PreTrainedModel)
        made = masks.sdpa_mask(*arguments, **options)
        if not torch.compiler.is_compiling():
            packing.begin_pass()
            if made is not None:
                _shifts[made] = None, None
        return made

    masks.AttentionMaskInterface.register(_NAME, mask)
    modeling.AttentionInterface.register(_NAME, _forward)


def _check_family(config: type, base: type) -> None:
    """Models without "sdpa" misread its masks, and most would never call `_forward`."""
    if not _takes_sdpa(config, base):
        raise ValueError(
            f'twin8\'s attention needs a model that supports "sdpa", and those of '
            f'{config.__name__} do not; use attn_implementation="eager"'
        )


@constant_when_compiled
def _takes_sdpa(config: type, base: type) -> bool:
    flags = [
        getattr(model, "_supports_sdpa", False)
        for model in _descendants(base)
        if getattr(model, "config_class", None) is config
    ]
    return any(flags) or not flags


def _descendants(base: Any) -> Iterator[type]:
    for child in base.__subclasses__():
        yield child
        yield from _descendants(child)


def _forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> Any:
    for name, what in _NEVER_HONOURED.items():
        if others.get(name) is not None:
            raise ValueError(
                f'twin8\'s attention cannot apply {what}; use attn_implementation="eager"'
            )
    if _is_context_parallel(F.scaled_dot_product_attention):
        raise ValueError(
            "under PyTorch's context_parallel, twin8's attention would see only this rank's keys; "
            'use attn_implementation="sdpa", or call twin8.attention with group='
        )
    keys, shift = key.shape[2], None
    if attention_mask is None and keys > (window := others.get("sliding_window") or keys):
        raise ValueError(
            f"twin8's attention cannot apply a sliding window of {window} to {keys} keys"
        )
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    packed = packing.packed_mask(query, keys, attention_mask, causal, others)
    if packed is not None:
        attention_mask = packed
    elif attention_mask is not None:
        shift = _shift_of(attention_mask, query.shape[2], keys)
    else:  # as for "sdpa", whose masks these are: one query sees the whole KV cache
        shift = 0 if causal and query.shape[2] > 1 else keys
    if shift is None or dropout:
        why = (
            "dropout"
            if dropout
            else "a mask that is not plainly causal, as with padding, a window or packing"
        )
        warnings.warn(
            f"twin8's FP8 attention cannot apply {why}. Such calls run PyTorch's "
            "scaled_dot_product_attention instead, in the model's own precision.",
            stacklevel=1,
        )
        sdpa = importlib.import_module("transformers.integrations.sdpa_attention")
        settings = {"dropout": dropout, "scaling": scaling, "is_causal": is_causal, **others}
        return sdpa.sdpa_attention_forward(module, query, key, value, attention_mask, **settings)

    key = _centred(key)
    widest = max(query.shape[3], value.shape[3])
    size = min([each for each in HEAD_SIZES if each >= widest] or [widest])
    padded = [
        x if x.shape[3] == size else F.pad(x, (0, size - x.shape[3])) for x in (query, key, value)
    ]
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    out = attention(*padded, is_causal=True, scale=scale, q_offset=shift)
    return out[..., : value.shape[3]].transpose(1, 2).contiguous(), None


@constant_when_compiled
def _is_context_parallel(sdpa: object) -> bool:
    """`context_parallel` shards the tokens, and puts a ring in the place of that function."""
    return str(sdpa.__module__).startswith("torch.distributed.")


def _centred(key: Tensor) -> Tensor:
    """Removes the keys' common offset, which softmax ignores but which can use up FP8's precision.

    The second key estimates it. The first is often unlike the rest, and a mean would let a token
    depend on later ones. The first query sees one key, and so does not depend on the second.
    """
    return key - key[:, :, 1:2].detach() if key.shape[2] > 1 else key


@never_compiled
def _shift_of(mask: Tensor, rows: int, keys: int) -> int | None:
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
