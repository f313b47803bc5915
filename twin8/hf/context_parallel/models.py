"""Which models may run on a share of their tokens: those in which only attention mixes them."""

import inspect
import sys
from typing import Any, NamedTuple

from torch import nn

Module = nn.Module

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_MIXING = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.AvgPool1d, nn.MaxPool1d),
    *(nn.RNNBase, nn.MultiheadAttention, nn.BatchNorm1d, nn.GroupNorm),
)
_SETTINGS = {
    "is_encoder_decoder": "an encoder and a decoder",
    "add_cross_attention": "cross-attention",
    "attn_temperature_tuning": "a temperature that ignores position_ids",
    "layerdrop": "layers that each rank would drop at random",
}


class Parts(NamedTuple):
    model: Any  # the decoder itself, or a language model around it
    decoder: Any
    attentions: list[Module]


def parts_of(root: Module) -> Parts:
    """It raises for a model that the ring cannot serve."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    models: list[Any] = [each for each in root.modules() if isinstance(each, base)]
    if not models:
        raise ValueError(
            f"context_parallel needs a model of transformers, got {type(root).__name__}; in a "
            "model of your own, call twin8.attention with group="
        )
    attentions = [each for each in root.modules() if _uses_interface(each)]
    parts = Parts(models[0], models[-1], attentions)
    if obstacle := _obstacle(root, models, parts):
        raise ValueError(
            f"context_parallel does not support {type(parts.model).__name__}: it has {obstacle}"
        )
    return parts


def _uses_interface(module: Module) -> bool:
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def _obstacle(root: Module, models: list[Any], parts: Parts) -> str | None:
    model, decoder, attentions = parts
    config = decoder.config
    for setting, what in _SETTINGS.items():
        if getattr(config, setting, None):
            return f"{what} ({setting})"
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        return f"layers of the type {min(others)}, which mix tokens outside the ring"
    for name, module in root.named_modules():
        if isinstance(module, _MIXING):
            return f"a {type(module).__name__} at {name}, which mixes tokens outside the ring"
        if hasattr(module, "create_position_ids_from_input_ids"):
            return "positions that depend on its earlier tokens"
    if any(decoder not in each.modules() or each.config is not config for each in models):
        return "several models in it; convert its language model alone"
    if len(attentions) < max(getattr(config, "num_hidden_layers", 1), 1):
        return "layers whose attention does not go through transformers' AttentionInterface"
    if any(getattr(each, "config", None) is not config for each in attentions):
        return "attention layers with a config of their own"
    if not all(getattr(each, "is_causal", True) for each in (config, *attentions)):
        return "attention that is not causal"
    if "position_ids" not in inspect.signature(decoder.forward).parameters:
        return "no position_ids argument"
    if model is not model.base_model and not model.can_generate():
        return "a head that is not a causal language model's; convert its base_model alone"
    return None


def has_dynamic_rope(module: Module) -> bool:
    """Whether it is a rotary embedding whose angles depend on the largest of its positions."""
    settings = str(getattr(getattr(module, "config", None), "rope_parameters", None))
    is_dynamic = any(word in settings for word in ("dynamic", "longrope", "short_mscale"))
    return is_dynamic and hasattr(module, "rope_type")
