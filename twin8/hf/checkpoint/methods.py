"""Finds and writes `quantization_config`. `formats` reads it."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.nn.frozen.stored import BLOCK, FP4_BLOCKS, Scheme

Json = dict[str, Any]

KEY = "quantization_config"
OURS = "compressed-tensors"
PLAIN_FLOATS = (*INPUT_KERNEL_NAMES, torch.float64)
VERSION_KEY, VERSION = "twin8_version", 2
# transformers would read experts without their g_idx. This value makes it refuse the checkpoint.
OUR_ACTORDER = "twin8_group"
_KEYS_OF_VERSION_1 = {"quant_method", "format", "quantization_status", "config_groups", "ignore"}
_OF_KV_CACHE = ("kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_quant_config")
_STRATEGIES = {"row": "token", "block": "group", "tensor": "tensor", "static": "tensor"}
_FP4_SCALES = {"mxfp4": "torch.uint8", "nvfp4": "torch.float8_e4m3fn"}
_IN_BLOCKS = Scheme("fp8", "block", inputs="block")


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
    return any(map((told_in(config) or {}).get, _OF_KV_CACHE))


def is_written_as_fp8(layers: Mapping[str, Scheme], experts: Mapping[str, Scheme]) -> bool:
    """transformers reads experts in blocks only under the `fp8` method, which has one scheme."""
    return bool(experts) and {*layers.values(), *experts.values()} == {_IN_BLOCKS}


def written(
    layers: Mapping[str, Scheme], experts: Mapping[str, Scheme], ignored: Sequence[str]
) -> Json:
    """For the frozen layers by name, the frozen experts by pattern, and all that is neither.

    Experts that are written as whole stacks come by key, and not by pattern.
    """
    left = {"modules_to_not_convert": [each for each in ignored if not each.startswith("re:")]}
    if is_written_as_fp8(layers, experts):
        told = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
        return told | {"weight_block_size": list(BLOCK), **left}
    if not all(each.startswith("re:") for each in experts):
        return {"quant_method": "mxfp4", **left}
    names, order = _by_scheme(layers), _actorder(layers, experts)
    groups = [
        _group(scheme, own if len(names) > 1 else ["Linear"], order)
        for scheme, own in names.items()
    ]
    if len(names) != 1 or {*experts.values()} - names.keys():  # or "Linear" covers them
        # Apart from the layers', since transformers knows the experts' group by its patterns.
        groups += [_group(scheme, own, order) for scheme, own in _by_scheme(experts).items()]
    formats = {group["format"] for group in groups}
    # transformers unpacks the experts that it stacks, ignored or not, unless the group that targets
    # them is FP8. Every other reader lets `ignore` win, so this group quantizes nothing.
    plain = [each for each in ignored if each.startswith("re:") and "experts" in each]
    if plain and not experts and formats != {"float-quantized"}:
        groups.append(_group(Scheme("fp8", "channel"), plain, None))
    return {
        "quant_method": OURS,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": list(ignored),
        VERSION_KEY: VERSION,
    }


def _actorder(layers: Mapping[str, Scheme], experts: Mapping[str, Scheme]) -> str | None:
    """What each reader either honours or refuses, for the weights that have a g_idx."""
    if any(each.is_reordered for each in experts.values()):
        return OUR_ACTORDER
    if not any(each.is_reordered for each in layers.values()):
        return None
    warnings.warn(
        'weights in activation order (g_idx) are saved with actorder="group". twin8.load reads '
        "that, but recent releases of compressed-tensors refuse it, and so transformers may too.",
        stacklevel=5,
    )
    return "group"


def _by_scheme(schemes: Mapping[str, Scheme]) -> dict[Scheme, list[str]]:
    targets = defaultdict(list)
    for target, scheme in schemes.items():
        targets[scheme].append(target)
    return targets


def _group(scheme: Scheme, targets: list[str], order: str | None) -> Json:
    def terms(bits: int, strategy: str, group: int, is_dynamic: bool) -> Json:
        kind = {"type": "int" if scheme.kind.startswith("int") else "float", "num_bits": bits}
        scales = {"strategy": strategy, "group_size": group or None, "dynamic": is_dynamic}
        return {**kind, "symmetric": True, **scales}

    weights = terms(scheme.bits, scheme.scaling, scheme.group, False)
    weights["symmetric"] = not scheme.has_zeros
    if scheme.scaling == "block":
        weights["block_structure"] = list(BLOCK)
    if scheme.is_reordered:
        weights["actorder"] = order
    inputs = None
    if how := scheme.inputs:
        inputs = terms(8, _STRATEGIES[how], BLOCK[1] * (how == "block"), how != "static")
    integers = "pack-quantized" if scheme.is_published_packed else "int-quantized"
    stored = "float-quantized" if scheme.kind == "fp8" else integers
    if scheme.kind in FP4_BLOCKS:
        stored = f"{scheme.kind}-pack-quantized"
        weights["scale_dtype"] = _FP4_SCALES[scheme.kind]
        weights["strategy"] = "tensor_group" if scheme.kind == "nvfp4" else "group"
    return {"targets": targets, "format": stored, "weights": weights, "input_activations": inputs}
