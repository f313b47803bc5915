"""compressed-tensors, which llm-compressor and twin8 write."""

import itertools
from collections.abc import Sequence
from typing import Any

from twin8.hf.checkpoint.formats import fields
from twin8.hf.checkpoint.formats.fields import json_object, unsupported
from twin8.hf.checkpoint.formats.matrix import Format, Matrix
from twin8.hf.checkpoint.methods import OUR_ACTORDER, OURS, VERSION, VERSION_KEY, Json
from twin8.nn.frozen.stored import BLOCK, FP4_BLOCKS, Scheme

_PACKINGS = ("float", "int", "naive", "pack", "mxfp4-pack", "nvfp4-pack")
_FORMATS = [f"{each}-quantized" for each in _PACKINGS]


def read(told: Json) -> Format:
    if (version := told.get(VERSION_KEY, VERSION)) != VERSION:
        raise ValueError(
            f"this checkpoint was saved in version {version!r:.80}, and this twin8 reads up to "
            f"version {VERSION}; update twin8"
        )
    fields.refuse_any(told, "transform_config", "moe_sparsity_config")
    sparsity = json_object("sparsity_config", told.get("sparsity_config") or {})
    if sparsity.get("format", "dense") != "dense":
        raise unsupported("sparsity format", sparsity["format"], "dense weights")
    targets: dict[str, Scheme] = {}
    for name, group in json_object("config_groups", told.get("config_groups")).items():
        scheme = _group_scheme(json_object(f"config group {name}", group), told.get("format"))
        targets |= {text: scheme for text in _names(group.get("targets")) if text not in targets}
    schemes = {*targets.values()}
    patterns = {text: fields.pattern(text[3:]) for text in targets if text.startswith("re:")}

    def scheme_of(names: Sequence[str], _: Matrix) -> Scheme | None:
        """A name comes before a pattern, and that before a class."""
        if len(schemes) <= 1:  # then the tensors say which layers have it
            return next(iter(schemes), None)
        matching = (text for text, pattern in patterns.items() if any(map(pattern.match, names)))
        ranked = itertools.chain(names, matching, ("Linear", "Module"))
        return next((targets[text] for text in ranked if text in targets), None)

    return Format(OURS, scheme_of)


def _names(texts: Any) -> list[str]:
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise unsupported("list of targets", texts, "a list of names")
    return texts


def _group_scheme(group: Json, common_format: object) -> Scheme:
    if (stored := group.get("format") or common_format) not in _FORMATS:
        raise unsupported("format", stored, ", ".join(_FORMATS))
    if group.get("output_activations"):
        raise ValueError("the checkpoint quantizes output_activations, which twin8 cannot honour")
    scheme = _weights(json_object("scheme of weights", group.get("weights")))
    return scheme._replace(inputs=_inputs(group.get("input_activations"), scheme.kind))


def _weights(told: Json) -> Scheme:
    kind, size, block = _kind(told), told.get("group_size"), told.get("block_structure")
    if kind == "fp4":
        for name, width in FP4_BLOCKS.items():
            if size == width:
                return fields.fp4_scheme(name)
        raise unsupported("group_size for fp4", size, "16 (NVFP4) and 32 (MXFP4)")
    if kind not in ("fp8", "int8", "int4"):
        raise unsupported("type of weights", kind, "fp8, fp4, int8 and int4")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    scaling = told.get("strategy") or implied
    allowed = ("tensor", "channel", "block" if kind == "fp8" else "group")
    if scaling not in allowed:
        raise unsupported(f"strategy for {kind}", scaling, ", ".join(allowed))
    if scaling == "block" and block not in (list(BLOCK), "128x128"):
        raise unsupported("block_structure", block, "128x128 blocks")
    has_zeros = kind != "fp8" and not told.get("symmetric", True)
    if scaling != "group":
        return Scheme(kind, scaling, 0, has_zeros)
    is_reordered = told.get("actorder") in (True, "group", "dynamic", OUR_ACTORDER)
    return Scheme(kind, scaling, fields.integer_group(size), has_zeros, is_reordered=is_reordered)


def _inputs(told: Any, weights: str) -> str | None:
    if not told:
        return None
    kind, strategy = _kind(json_object("input_activations", told)), told.get("strategy") or "tensor"
    is_static = told.get("dynamic") is not True
    if weights in FP4_BLOCKS or (weights != "fp8" and not is_static):
        fields.warn_of_inputs(kind, weights)
        return None
    if kind == ("fp8" if weights == "fp8" else "int8") and told.get("symmetric", True):
        if strategy == "tensor":
            return "static" if is_static else "tensor"
        if not is_static and strategy == "token":
            return "row"
        if not is_static and strategy == "group" and told.get("group_size") == BLOCK[1]:
            return "block"
    shown = {key: told.get(key) for key in ("type", "num_bits", "strategy", "dynamic", "symmetric")}
    raise ValueError(f"twin8 cannot honour input_activations of {shown} beside {weights} weights")


def _kind(told: Json) -> str:
    family = str(told.get("type", "int")).lower()
    return f"{'fp' if family == 'float' else family}{told.get('num_bits', 8)}"
