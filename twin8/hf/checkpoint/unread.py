"""Decides about the tensors of a checkpoint that its model has no place for."""

import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch

from twin8.common.errors import some_of
from twin8.common.torch_compat import children_of, parameters_of
from twin8.hf.checkpoint import methods
from twin8.hf.checkpoint.names import Stored, existing_part

# Buffers that models now work out for themselves, and the delayed recipe's state.
_NEEDLESS = re.compile(
    r"(rotary_emb\.inv_freq|(^|\.)position_ids"
    r"|\.(input|grad)_scaling\.(scale|history|amax))$"
)
_CAUSAL_MASK = re.compile(r"(.*\.(attn|attention))\.(masked_)?bias")
_OF_KV_CACHE = re.compile(
    r"\.((q|k|v|kv|prob|(prob_|([qkv]|qkv)_proj\.|query_key_value\.)output)_(scale|zero_point)"
    r"|[kv]_proj\.[kv]_bias)$"
)


def worth_keeping(model: Any, unread: Mapping[str, Stored]) -> list[Stored]:
    """Returns those that other programs may use. Raises if one may change this model's results."""
    modules = dict(model.named_modules(remove_duplicate=False))
    declared = model._keys_to_ignore_on_load_unexpected or ()
    kept = {key: each for key, each in unread.items() if not _is_needless(key, modules)}
    unknown = [
        each.name
        for key, each in kept.items()
        if _is_inside_layer(key, modules)
        and not _OF_KV_CACHE.search(key)
        and not any(re.search(pattern, key) for pattern in declared)
    ]
    if unknown:
        unknown.sort(key=lambda name: ("scale" not in name, name))
        raise ValueError(
            f"{some_of(unknown)} of the checkpoint would go unused: neither {type(model).__name__} "
            f"nor its {methods.KEY} has a place for that, and dropping a scale gives wrong results"
        )
    return list(kept.values())


def _is_needless(key: str, modules: Mapping[str, torch.nn.Module]) -> bool:
    if mask := _CAUSAL_MASK.fullmatch(key):  # unless it is the bias of a layer with such a name
        return not hasattr(modules.get(mask[1]), "weight")
    return bool(_NEEDLESS.search(key))


def _is_inside_layer(key: str, modules: Mapping[str, torch.nn.Module]) -> bool:
    """As opposed to being part of a whole module that the model lacks, such as `mtp`."""
    name = existing_part(key, modules)
    module = modules[name]
    is_in_block = any(part.isdigit() for part in name.split("."))
    is_leaf = not children_of(module) or parameters_of(module).get("weight") is not None
    return is_in_block or is_leaf


def warn(model: Any, passed_over: Collection[Stored], config: dict[str, Any]) -> None:
    names = sorted(each.name for each in passed_over)
    if methods.has_kv_cache_scheme(config) or any(map(_OF_KV_CACHE.search, names)):
        warnings.warn(
            "the checkpoint's KV-cache scales are unused: twin8 keeps the cache in the model's own "
            'dtype, or with kv_cache="fp8" measures a scale for each key and value.',
            stacklevel=3,
        )
    if others := [name for name in names if not _OF_KV_CACHE.search(name)]:
        warnings.warn(
            f"twin8.load passed over {some_of(others)}, which {type(model).__name__} does not "
            "read. A later twin8.save will not write them.",
            stacklevel=3,
        )
