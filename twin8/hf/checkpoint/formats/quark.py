"""AMD Quark's FP8 and MXFP4."""

import fnmatch
import re
from collections.abc import Sequence
from typing import Any

from twin8.hf.checkpoint.formats import fields
from twin8.hf.checkpoint.formats.fields import json_object, unsupported
from twin8.hf.checkpoint.formats.matrix import Format, Matrix, with_fp4_codes_in_weight
from twin8.hf.checkpoint.methods import Json
from twin8.nn.frozen.stored import BLOCK, Scheme

_OF_ATTENTION = re.compile(r"(q|k|v|qkv)_proj$|query_key_value$")


def read(told: Json) -> Format:
    export = json_object("export", told.get("export") or {})
    if (stored := export.get("weight_format", "real_quantized")) != "real_quantized":
        raise unsupported("weight_format", stored, "real_quantized")
    algorithms = told.get("algo_config") or []
    for each in algorithms if isinstance(algorithms, list) else [algorithms]:
        # These rotate activations at run time.
        fields.refuse_any(json_object("algo_config", each), "online_r1_rotation", "r3", "r4")
    by_name = json_object("layer_quant_config", told.get("layer_quant_config") or {})
    by_type = json_object("layer_type_quant_config", told.get("layer_type_quant_config") or {})
    usual = json_object("global_quant_config", told.get("global_quant_config"))
    rules = {**by_name, "*": by_name.get("*", by_type.get("Linear", usual))}
    schemes = {glob: _scheme(json_object(f"config of {glob}", own)) for glob, own in rules.items()}

    def scheme_of(names: Sequence[str], _: Matrix) -> Scheme | None:
        glob = next(each for each in rules if fnmatch.filter(names, each))
        # The outputs of attention's projections are quantized for the KV cache's sake.
        if rules[glob].get("output_tensors") and not _OF_ATTENTION.search(names[0]):
            raise ValueError(f"{names[0]} has quantized output_tensors, which twin8 cannot honour")
        return schemes[glob]

    return Format("quark", scheme_of, with_fp4_codes_in_weight)


def _scheme(layer: Json) -> Scheme | None:
    if layer.get("bias"):
        raise ValueError("the checkpoint quantizes each bias, which twin8 cannot honour")
    if not layer.get("weight"):
        return None
    if isinstance(layer["weight"], list):
        raise ValueError("Quark quantized these weights in stages, which twin8 does not read")
    weight, inputs = json_object("weight", layer["weight"]), layer.get("input_tensors")
    dtype, scaling = weight.get("dtype"), weight.get("qscheme")
    if dtype == "fp4":
        terms = scaling, weight.get("group_size"), weight.get("scale_format")
        if terms != ("per_group", 32, "e8m0"):
            raise unsupported("scaling of fp4", terms, "MXFP4: groups of 32, with e8m0 scales")
        if inputs:
            fields.warn_of_inputs(str(json_object("input_tensors", inputs).get("dtype")), "mxfp4")
        return fields.fp4_scheme("mxfp4")
    if dtype != "fp8_e4m3":
        raise unsupported("dtype of weights", dtype, "Quark's fp8_e4m3 and fp4")
    if scaling == "per_tensor":
        return Scheme("fp8", "tensor", inputs=_inputs(inputs))
    if scaling == "per_channel" and weight.get("ch_axis") in (0, -2):
        return Scheme("fp8", "channel", inputs=_inputs(inputs))
    if scaling == "per_block" and weight.get("block_size") == list(BLOCK):
        return Scheme("fp8", "block", inputs=_inputs(inputs))
    shown = {key: weight.get(key) for key in ("qscheme", "ch_axis", "block_size")}
    raise unsupported("scaling of fp8", shown, "tensors, output channels and 128x128 blocks")


def _inputs(told: Any) -> str | None:
    if not told:
        return None
    scaling, is_dynamic = json_object("input_tensors", told).get("qscheme"), told.get("is_dynamic")
    if told.get("dtype") == "fp8_e4m3":
        if scaling == "per_tensor":
            return "tensor" if is_dynamic else "static"
        if is_dynamic and scaling == "per_channel" and told.get("ch_axis") != -1:
            return "row"
        if is_dynamic and scaling == "per_group" and told.get("group_size") == BLOCK[1]:
            return "block"
    shown = {key: told.get(key) for key in ("dtype", "qscheme", "ch_axis", "is_dynamic")}
    raise ValueError(f"twin8 cannot honour input_tensors of {shown} beside fp8 weights")
