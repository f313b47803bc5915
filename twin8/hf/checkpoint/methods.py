"""Reads and writes `quantization_config`. What twin8 cannot honour is an error."""

import itertools
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.nn.frozen.stored import BLOCK, Scheme
from twin8.ops.int_gemm.weight import GROUP_SIZES

Json = dict[str, Any]
# For a linear layer's names: a config may give the model's own, or the one that is published.
SchemeOf = Callable[[Sequence[str]], Scheme | None]

KEY = "quantization_config"
OURS = "compressed-tensors"
PLAIN_FLOATS = (*INPUT_KERNEL_NAMES, torch.float64)
OF_QUANTIZED = ("weight_packed", "weight_scale", "weight_scale_inv", "qweight")
_VERSION_KEY, _VERSION = "twin8_version", 2
_KEYS_OF_VERSION_1 = {"quant_method", "format", "quantization_status", "config_groups", "ignore"}
_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")
_STRATEGIES = {"row": "token", "block": "group", "tensor": "tensor", "static": "tensor"}
_GROUP_SIZES = range(GROUP_SIZES[0], 2**31, GROUP_SIZES[0])
_IN_BLOCKS = Scheme("fp8", "block", inputs="block")
_FBGEMM_BOUND = 1200.0  # where a config gives none


def told_in(config: Json) -> Any:
    text = config.get("text_config")
    told = config.get(KEY) or config.get("compression_config")
    return told or (text.get(KEY) if isinstance(text, dict) else None)


def is_ours(config: Json) -> bool:
    return isinstance(told := told_in(config), dict) and told.get("quant_method") == OURS


def may_be_version_1(config: Json) -> bool:
    """It had no mark of its own, but fewer keys than the compressed-tensors package writes."""
    return is_ours(config) and told_in(config).keys() == _KEYS_OF_VERSION_1


def has_kv_cache_scheme(config: Json) -> bool:
    return bool((told_in(config) or {}).get("kv_cache_scheme"))


def read(config: Json) -> SchemeOf | None:
    """None if the checkpoint is not quantized."""
    if not (told := told_in(config)):
        return None
    told = _object(KEY, told)
    method = told.get("quant_method") or _object("producer", told.get("producer", {})).get("name")
    readers = {OURS: _compressed_tensors, "fbgemm_fp8": _fbgemm, "fp8": _fp8}
    if not isinstance(method, str) or method.lower() not in readers:
        raise ValueError(
            f"the checkpoint's quant_method is {method!r:.80}, and twin8 reads only "
            f"{', '.join(readers)}; quantize the original model with `twin8 quantize`"
        )
    return readers[method.lower()](told)


def required(scheme_of: SchemeOf | None, names: Sequence[str]) -> Scheme:
    """The scheme of a layer whose tensors are quantized."""
    if scheme_of is None:
        raise ValueError(f"{names[0]} is quantized, but config.json has no {KEY}")
    if (scheme := scheme_of(names)) is None:
        raise ValueError(f"{names[0]} is quantized, but no group of {KEY} targets it")
    return scheme


def _fbgemm(told: Json) -> SchemeOf:
    bound = told.get("activation_scale_ub", _FBGEMM_BOUND)
    if bound is not None and (type(bound) not in (int, float) or not bound > 0):
        raise _unsupported("activation_scale_ub", bound, "a positive number")
    bound = None if bound in (None, math.inf) else float(bound)
    return lambda *_: Scheme("fp8", "channel", inputs="row", bound=bound)


def _fp8(told: Json) -> SchemeOf:
    activations, block = told.get("activation_scheme", "dynamic"), told.get("weight_block_size")
    if str(activations).lower() not in ("static", "dynamic"):
        raise _unsupported("activation_scheme", activations, "static or dynamic")
    if block not in (None, list(BLOCK)):
        raise _unsupported("weight_block_size", block, "128x128 blocks")
    inputs = "static" if activations.lower() == "static" else "block" if block else "row"
    return lambda *_: Scheme("fp8", "block" if block else "tensor", inputs=inputs)


def _compressed_tensors(told: Json) -> SchemeOf:
    if (version := told.get(_VERSION_KEY, _VERSION)) != _VERSION:
        raise ValueError(
            f"this checkpoint was saved in version {version!r:.80}, and this twin8 reads up to "
            f"version {_VERSION}; update twin8"
        )
    for key in ("transform_config", "moe_sparsity_config"):
        if told.get(key):
            raise ValueError(f"the checkpoint has a {key}, which twin8 cannot honour")
    sparsity = _object("sparsity_config", told.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise _unsupported("sparsity format", sparsity, "dense weights")
    targets: dict[str, Scheme] = {}
    for name, group in _object("config_groups", told.get("config_groups")).items():
        scheme = _group_scheme(_object(f"config group {name}", group), told.get("format"))
        targets |= {text: scheme for text in _patterns(group.get("targets")) if text not in targets}
    schemes, patterns = {*targets.values()}, [text for text in targets if text.startswith("re:")]

    def scheme_of(names: Sequence[str]) -> Scheme | None:
        """A name comes before a pattern, and that before a class."""
        if len(schemes) <= 1:  # then the tensors say which layers have it
            return next(iter(schemes), None)
        matching = (text for text in patterns if any(re.match(text[3:], name) for name in names))
        ranked = itertools.chain(names, matching, ("Linear", "Module"))
        return next((targets[text] for text in ranked if text in targets), None)

    return scheme_of


def _patterns(texts: Any) -> list[str]:
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise _unsupported("list of targets", texts, "a list of names")
    for text in texts:
        try:
            re.compile(text[3:] if text.startswith("re:") else "")
        except re.error as error:
            raise ValueError(
                f"the checkpoint's target {text!r:.80} is no pattern: {error}"
            ) from None
    return texts


def _group_scheme(group: Json, common_format: object) -> Scheme:
    if (stored := group.get("format") or common_format) not in _FORMATS:
        raise _unsupported("format", stored, ", ".join(_FORMATS))
    if group.get("output_activations"):
        raise ValueError("the checkpoint quantizes output_activations, which twin8 cannot honour")
    weights = _object("scheme of weights", group.get("weights"))
    kind, size, block = _kind(weights), weights.get("group_size"), weights.get("block_structure")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    scaling = weights.get("strategy") or implied
    allowed = {"fp8": ("tensor", "channel", "block")}.get(kind, ("tensor", "channel", "group"))
    if kind not in ("fp8", "int8", "int4"):
        raise _unsupported("type of weights", kind, "fp8, int8 and int4")
    if scaling not in allowed:
        raise _unsupported(f"strategy for {kind}", scaling, ", ".join(allowed))
    if scaling == "block" and block not in (list(BLOCK), "128x128"):
        raise _unsupported("block_structure", block, "128x128 blocks")
    if scaling == "group" and (type(size) is not int or size not in _GROUP_SIZES):
        raise _unsupported("group_size", size, "multiples of 32 below 2^31")
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise _unsupported("actorder", weights["actorder"], "groups of neighbouring columns")
    has_zeros = kind != "fp8" and not weights.get("symmetric", True)
    inputs = _inputs(group.get("input_activations"), kind)
    return Scheme(kind, scaling, size if scaling == "group" else 0, has_zeros, inputs)  # type: ignore[arg-type]


def _inputs(told: Any, weights: str) -> str | None:
    if not told:
        return None
    kind, strategy = _kind(_object("input_activations", told)), told.get("strategy") or "tensor"
    is_static = told.get("dynamic") is not True
    if weights != "fp8" and not is_static:
        warnings.warn(
            f"twin8 does not round inputs to {kind} beside {weights} weights, as this checkpoint "
            "asks; they keep their own precision, which is more accurate.",
            stacklevel=1,
        )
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


def _object(name: str, value: object) -> Json:
    if not isinstance(value, dict):
        raise ValueError(f"the checkpoint's {name} must be a JSON object, but is {value!r:.80}")
    return value


def _unsupported(name: str, value: object, allowed: str) -> ValueError:
    return ValueError(f"the checkpoint's {name} is {value!r:.80}, and twin8 reads only {allowed}")


def is_written_as_fp8(layers: Mapping[str, Scheme], experts: Mapping[str, Scheme]) -> bool:
    """transformers reads experts in blocks only under the `fp8` method, which has one scheme."""
    return bool(experts) and {*layers.values(), *experts.values()} == {_IN_BLOCKS}


def written(
    layers: Mapping[str, Scheme], experts: Mapping[str, Scheme], ignored: Sequence[str]
) -> Json:
    """For the frozen layers by name, the frozen experts by pattern, and all that is neither."""
    if is_written_as_fp8(layers, experts):
        told = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
        plain = [each for each in ignored if not each.startswith("re:")]
        return told | {"weight_block_size": list(BLOCK), "modules_to_not_convert": plain}
    names = _by_scheme(layers)
    groups = [
        _group(scheme, own if len(names) > 1 else ["Linear"]) for scheme, own in names.items()
    ]
    if len(names) != 1 or {*experts.values()} - names.keys():  # or "Linear" covers them
        # Apart from the layers', since transformers knows the experts' group by its patterns.
        groups += [_group(scheme, own) for scheme, own in _by_scheme(experts).items()]
    formats = {group["format"] for group in groups}
    # transformers unpacks the experts that it stacks, ignored or not, unless the group that targets
    # them is FP8. Every other reader lets `ignore` win, so this group quantizes nothing.
    plain = [each for each in ignored if each.startswith("re:") and "experts" in each]
    if plain and not experts and formats != {"float-quantized"}:
        groups.append(_group(Scheme("fp8", "channel"), plain))
    return {
        "quant_method": OURS,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": list(ignored),
        _VERSION_KEY: _VERSION,
    }


def _by_scheme(schemes: Mapping[str, Scheme]) -> dict[Scheme, list[str]]:
    targets = defaultdict(list)
    for target, scheme in schemes.items():
        targets[scheme].append(target)
    return targets


def _group(scheme: Scheme, targets: list[str]) -> Json:
    def terms(bits: int, strategy: str, group: int, is_dynamic: bool) -> Json:
        kind = {"type": "float" if scheme.kind == "fp8" else "int", "num_bits": bits}
        scales = {"strategy": strategy, "group_size": group or None, "dynamic": is_dynamic}
        return {**kind, "symmetric": True, **scales}

    weights = terms(scheme.bits, scheme.scaling, scheme.group, False)
    weights["symmetric"] = not scheme.has_zeros
    if scheme.scaling == "block":
        weights["block_structure"] = list(BLOCK)
    inputs = None
    if how := scheme.inputs:
        inputs = terms(8, _STRATEGIES[how], BLOCK[1] * (how == "block"), how != "static")
    integers = "pack-quantized" if scheme.is_published_packed else "int-quantized"
    stored = "float-quantized" if scheme.kind == "fp8" else integers
    return {"targets": targets, "format": stored, "weights": weights, "input_activations": inputs}
