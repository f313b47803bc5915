"""`save`."""

import copy
import importlib
import json
import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from twin8.common.errors import some_of
from twin8.common.formats import dtype_name
from twin8.common.tensor import describe
from twin8.common.torch_compat import (
    buffers_of,
    local_part,
    non_persistent_buffers_of,
    parameters_of,
)
from twin8.hf.checkpoint import destination, ignored, methods, skeleton
from twin8.hf.checkpoint.experts.writing import FrozenExperts
from twin8.hf.checkpoint.folder import write_checkpoint
from twin8.hf.checkpoint.names import Published, owner_of
from twin8.hf.checkpoint.source import GENERATION_CONFIG
from twin8.hf.checkpoint.weights import Weights, oriented
from twin8.nn.frozen.layer import FrozenLinear
from twin8.nn.frozen.stack import FrozenStack
from twin8.nn.frozen.stored import Scheme, tensors_of
from twin8.nn.frozen.weight import FrozenWeight
from twin8.nn.joined import joined_sets
from twin8.nn.layer import LayerScaling

Tensor = torch.Tensor


def save(model: torch.nn.Module, directory: str | os.PathLike[str]) -> None:
    """Writes a frozen transformers model as a folder in the compressed-tensors format.

    A mixture of experts that is all in block FP8 is written in the `fp8` format instead, and
    gpt-oss's MXFP4 experts in `mxfp4`. The files are the same whichever vendor holds the model. A
    layer that the format cannot express is an error before anything is written, and so is a file in
    the way that belongs to no checkpoint. However a save ends, the folder holds a whole checkpoint
    if it did before.
    """
    if not isinstance(model, skeleton.library().PreTrainedModel):
        raise TypeError(
            f"model must be a transformers model, got {describe(model)}. Of a compiled model, give "
            "the original; PEFT saves adapters; any other model's state_dict() is portable too."
        )
    if not isinstance(directory, (str, os.PathLike)) or not os.fspath(directory):
        raise TypeError(f"directory must be the path of a folder, got {describe(directory)}")
    write_model(model, destination.resolved(directory), {}, None)


def check_unsharded(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, FrozenWeight) and (module._is_split() or module._packing):
            raise ValueError(f"{name} is sharded; save the model before sharding it")


def write_model(
    model: Any,
    folder: Path,
    carried: Mapping[str, Tensor],
    companions: Mapping[str, bytes] | None,
    *,
    shard_bytes: int | None = None,
    weights: Weights | None = None,
) -> None:
    """With `carried` tensors, which the model does not read, and its tokenizer's files if given.

    If `weights` gives the values, the model and the carried tensors may be on the meta device.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    schemes = {name: m._scheme() for name, m in modules.items() if isinstance(m, FrozenLinear)}
    if not (frozen := [name for name, m in modules.items() if isinstance(m, FrozenWeight)]):
        raise ValueError("the model has no frozen layer; call twin8.freeze(model) first")
    check_unsharded(model)
    remedy = "Its state_dict() can, and is portable too."
    rebuilt = check_expressible(model, frozen, remedy, needs_values=weights is None)
    experts = FrozenExperts(model, rebuilt)
    if not (schemes or experts.layouts):
        raise ValueError(
            "nothing would be saved quantized: only experts are frozen, and "
            f"{experts.why_dequantized}. The model's state_dict() can hold them, and is portable."
        )
    slots = {key: slot for key, slot in _slots(model) if key not in experts.layouts}
    published = Published(model, rebuilt, slots, schemes)
    as_fp8 = methods.is_written_as_fp8(schemes, experts.schemes)
    _warn_of_serving(model, schemes, published)
    experts.warn(is_compressed_tensors=not as_fp8)

    # transformers looks a layer up by the model's name for it, and vLLM by the published one.
    targets = schemes | {owner_of(published.renamed[f"{n}.weight"]): s for n, s in schemes.items()}
    quantized = targets | experts.schemes
    plain = ignored.names_of(model, slots, published, carried, quantized, experts.plain)
    config = skeleton.without_storage(json.loads(model.config.to_json_string()))
    config["architectures"], config["dtype"] = [_architecture(model)], dtype_name(_dtype(model))
    config[methods.KEY] = methods.written(targets, experts.targets(targets), plain)

    def tensors(weights: Weights) -> Iterator[tuple[str, Tensor]]:
        with weights.reading():
            yield from _plain(weights, slots, schemes, published)
            yield from _named(_layers(weights, schemes, published), as_fp8)
            yield from _named(weights.of_experts(experts), as_fp8)
            yield from ((name, weights.carried(name, slot)) for name, slot in carried.items())

    others = {**_generation_file(model), **(companions or {})}
    made = tensors(weights or Weights(model))
    write_checkpoint(folder, config, made, others, companions is not None, shard_bytes)


def _generation_file(model: Any) -> dict[str, bytes]:
    if not (generation := copy.copy(getattr(model, "generation_config", None))):
        return {}
    generation.compile_config = None  # no reader takes one
    return {GENERATION_CONFIG: generation.to_json_string().encode()}


def _warn_of_serving(model: Any, schemes: Mapping[str, Scheme], published: Published) -> None:
    sets = joined_sets(model)
    if split := [" + ".join(each) for each in sets if len({*map(schemes.get, each)}) > 1]:
        warnings.warn(
            "serving engines such as vLLM join these layers into one, and will refuse them because "
            f"their schemes differ: {some_of(split, '; ')}. Freeze or skip each set as a whole.",
            stacklevel=4,
        )
    if published.kept:
        warnings.warn(
            f"{some_of(published.kept)} keep the names that they have in memory, because no reader "
            "could find their codes and scales under the names of save_pretrained. transformers "
            "and twin8.load read that, but serving engines may not.",
            stacklevel=4,
        )


def _architecture(model: Any) -> str:
    """Readers know only the classes of transformers, and not a program's subclass of one."""
    known = (
        kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models.")
    )
    kind = next(known, type(model))
    return (type(model) if kind.__name__.endswith("PreTrainedModel") else kind).__name__


def check_expressible(model: Any, frozen: list[str], remedy: str, needs_values: bool = True) -> Any:
    """Gives the model that readers build from its config. They quantize only its `nn.Linear`s."""
    config = copy.deepcopy(model.config)
    config.model_type = config.to_dict()["model_type"]  # as it is saved, not as it was loaded
    built = skeleton.on_meta(type(model), config, _dtype(model))
    theirs, rebuilt = dict(built.named_modules(remove_duplicate=False)), _rebuilt_by_readers()
    faults = {
        name: f"is a {kind}, which readers replace with other layers"
        for name, module in theirs.items()
        if (kind := type(module).__name__) in rebuilt
    }
    for name in frozen:
        layer = model.get_submodule(name)
        if name in theirs and not isinstance(theirs[name], torch.nn.Linear):
            faults[name] = f"is a {type(theirs[name]).__name__}, which readers would misread"
        elif isinstance(layer, FrozenWeight) and (fault := _scheme_fault(layer)):
            faults[name] = fault
    expected = {key: tuple(slot.shape) for key, slot in built.state_dict().items()}
    own = dict(_slots(model))
    for key in dict.fromkeys([*own, *expected]):
        if fault := _slot_fault(own.get(key), expected.get(key), needs_values):
            faults.setdefault(key.removesuffix(".weight"), fault)
    if faults:
        told = [f"{name} {fault}" for name, fault in faults.items()]
        raise ValueError(
            "the compressed-tensors format cannot express this model: "
            f"{some_of(told, '; ')}. {remedy}"
        )
    return built


def _rebuilt_by_readers() -> set[str]:
    """The classes that transformers swaps for ones with other tensors, on seeing this format."""
    quantizers = importlib.import_module("transformers.quantizers.base")
    swaps = getattr(quantizers, "MODULES_TO_PATCH_FOR_QUANTIZATION", {})
    return {kind for kind, swap in swaps.items() if methods.OURS in swap["quantization_methods"]}


def _scheme_fault(layer: FrozenWeight) -> str | None:
    scheme = layer._scheme()
    if scheme.bound is not None:
        return "bounds its input, as only fbgemm_fp8 can say"
    if scheme.group and layer.in_features % scheme.group:
        return f"has {layer.in_features} columns, which groups of {scheme.group} do not divide"
    return None


def _slot_fault(
    own: Tensor | None, expected: tuple[int, ...] | None, needs_values: bool
) -> str | None:
    if own is not None and local_part(own) is not own:
        return "is sharded"
    if own is None or expected is None:
        return "is missing" if own is None else "is not in the model that its config describes"
    if own.shape != expected:
        return f"has the shape {list(own.shape)}, but its config makes it {list(expected)}"
    return "is on the meta device" if own.is_meta and needs_values else None


def _slots(model: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The state_dict that it would have had it never been converted or frozen."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, LayerScaling):
            continue
        unsaved = non_persistent_buffers_of(module)
        own = {
            **parameters_of(module),
            **{k: t for k, t in buffers_of(module).items() if k not in unsaved},
        }
        if isinstance(module, FrozenLinear):
            own["weight"] = module.weight
        for name, stack in module.named_children():
            if isinstance(stack, FrozenStack):  # it takes no memory, and `Weights` gives the values
                own[name] = oriented(
                    module, buffers_of(stack)["_codes"].new_empty(()).expand(stack.shape)
                )
        yield from ((f"{prefix}.{k}".lstrip("."), t) for k, t in own.items() if t is not None)


def _plain(
    weights: Weights, slots: Mapping[str, Tensor], frozen: Collection[str], published: Published
) -> Iterator[tuple[str, Tensor]]:
    """One at a time. A tie that readers make for themselves is written once."""
    ties = weights.model.get_expanded_tied_weights_keys(all_submodels=True)
    group_of = {key: keys for keys in published.groups for key in keys}
    for key, slot in slots.items():
        if key.removesuffix(".weight") in frozen or slots.get(ties.get(key)) is slot:
            continue
        if key not in group_of:
            yield published.renamed[key], weights.plain(key, slot)
        elif key == group_of[key][0]:
            yield from weights.rearranged({each: slots[each] for each in group_of[key]}, published)


def _layers(
    weights: Weights, schemes: Mapping[str, Scheme], published: Published
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """The published name and the tensors of each frozen layer."""
    for name, scheme in schemes.items():
        input_scale = buffers_of(weights.model.get_submodule(name))["_input_scale"]
        own = tensors_of(weights.of_layer(name), input_scale, scheme.is_published_packed)
        yield owner_of(published.renamed[f"{name}.weight"]), own


def _named(
    matrices: Iterable[tuple[str, dict[str, Tensor]]], as_fp8: bool
) -> Iterator[tuple[str, Tensor]]:
    """It empties each dict, so that no tensor outlives its turn."""
    for prefix, tensors in matrices:
        for name in [*tensors]:
            suffix = "_inv" * (as_fp8 and name == "weight_scale")
            yield f"{prefix}.{name}{suffix}", tensors.pop(name)


def _dtype(model: Any) -> torch.dtype:
    frozen = (module._dtype for module in model.modules() if isinstance(module, FrozenWeight))
    return next(frozen, None) or model.dtype
