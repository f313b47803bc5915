"""`save`."""

import copy
import importlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from twin8.common.formats import dtype_name
from twin8.common.tensor import describe
from twin8.distributed import fsdp
from twin8.nn.checkpoint import methods, skeleton
from twin8.nn.checkpoint.folder import write_checkpoint
from twin8.nn.checkpoint.source import GENERATION_CONFIG
from twin8.nn.frozen.layer import FrozenLinear
from twin8.nn.layer import LayerScaling

Tensor = torch.Tensor

_MOST_NAMED = 4


def save(model: torch.nn.Module, directory: str | os.PathLike[str]) -> None:
    """Writes a frozen transformers model as a folder in the compressed-tensors format.

    The files are the same whichever vendor holds the model. A layer that the format cannot express
    is an error before anything is written. However a save ends, the folder holds a whole
    checkpoint if it did before; its other files stay.
    """
    if not isinstance(model, skeleton.library().PreTrainedModel):
        raise TypeError(
            f"model must be a transformers model, got {describe(model)}. Of a compiled model, give "
            "the original; PEFT saves adapters; any other model's state_dict() is portable too."
        )
    if not isinstance(directory, (str, os.PathLike)) or not os.fspath(directory):
        raise TypeError(f"directory must be the path of a folder, got {describe(directory)}")
    modules = dict(model.named_modules(remove_duplicate=False))
    schemes = {name: m._scheme() for name, m in modules.items() if isinstance(m, FrozenLinear)}
    if not schemes:
        raise ValueError("the model has no frozen layer; call twin8.freeze(model) first")
    check_expressible(model, list(schemes), "Its state_dict() can, and is portable too.")

    linear = [n for n, m in modules.items() if isinstance(m, torch.nn.Linear) and n not in schemes]
    config = skeleton.without_storage(json.loads(model.config.to_json_string()))
    config["architectures"], config["dtype"] = [_architecture(model)], dtype_name(_dtype(model))
    config[methods.KEY] = methods.written(schemes, linear)
    others = {}
    if generation := copy.copy(getattr(model, "generation_config", None)):
        generation.compile_config = None  # no reader takes one
        others[GENERATION_CONFIG] = generation.to_json_string().encode()
    write_checkpoint(Path(os.path.expanduser(directory)), config, _tensors(model), others)


def _architecture(model: Any) -> str:
    """Readers know only the classes of transformers, and not a program's subclass of one."""
    known = (
        kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models.")
    )
    kind = next(known, type(model))
    return (type(model) if kind.__name__.endswith("PreTrainedModel") else kind).__name__


def check_expressible(model: Any, frozen: list[str], remedy: str) -> None:
    """Readers build the model from its config, and quantize only its `nn.Linear`s."""
    built = skeleton.on_meta(type(model), copy.deepcopy(model.config), _dtype(model))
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
        elif isinstance(layer, FrozenLinear) and (fault := _scheme_fault(layer)):
            faults[name] = fault
    expected = {key: tuple(slot.shape) for key, slot in built.state_dict().items()}
    own = dict(_slots(model))
    for key in dict.fromkeys([*own, *expected]):
        if fault := _slot_fault(own.get(key), expected.get(key)):
            faults.setdefault(key.removesuffix(".weight"), fault)
    if faults:
        told = [f"{name} {fault}" for name, fault in faults.items()]
        more = f"; and {len(told) - _MOST_NAMED} more" * (len(told) > _MOST_NAMED)
        raise ValueError(
            "the compressed-tensors format cannot express this model: "
            f"{'; '.join(told[:_MOST_NAMED])}{more}. {remedy}"
        )


def _rebuilt_by_readers() -> set[str]:
    """The classes that transformers swaps for ones with other tensors, on seeing this format."""
    quantizers = importlib.import_module("transformers.quantizers.base")
    swaps = getattr(quantizers, "MODULES_TO_PATCH_FOR_QUANTIZATION", {})
    return {kind for kind, swap in swaps.items() if methods.OURS in swap["quantization_methods"]}


def _scheme_fault(layer: FrozenLinear) -> str | None:
    scheme = layer._scheme()
    if scheme.bound is not None:
        return "bounds its input, as only fbgemm_fp8 can say"
    if scheme.group and layer.in_features % scheme.group:
        return f"has {layer.in_features} columns, which groups of {scheme.group} do not divide"
    return None


def _slot_fault(own: Tensor | None, expected: tuple[int, ...] | None) -> str | None:
    if own is None or expected is None:
        return "is missing" if own is None else "is not in the model that its config describes"
    if own.shape != expected:
        return f"has the shape {list(own.shape)}, but its config makes it {list(expected)}"
    if own.is_meta:
        return "is on the meta device"
    return "is sharded" if fsdp.local_part(own) is not own else None


def _slots(model: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The state_dict that it would have had it never been converted or frozen."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, LayerScaling):
            continue
        unsaved = module._non_persistent_buffers_set
        own = {
            **module._parameters,
            **{k: t for k, t in module._buffers.items() if k not in unsaved},
        }
        if isinstance(module, FrozenLinear):
            own["weight"] = module.weight
        yield from ((f"{prefix}.{k}".lstrip("."), t) for k, t in own.items() if t is not None)


def _tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    """One layer at a time, on the CPU. A tie that readers make for themselves is written once."""
    slots, ties = dict(_slots(model)), model.get_expanded_tied_weights_keys(all_submodels=True)
    for key, slot in slots.items():
        owner, _, name = key.rpartition(".")
        if name == "weight" and isinstance(layer := model.get_submodule(owner), FrozenLinear):
            yield from ((f"{owner}.{k}", _own_copy(t)) for k, t in layer._stored().items())
        elif slots.get(ties.get(key)) is not slot:
            yield key, _own_copy(fsdp.unwrapped(slot))


def _own_copy(tensor: Tensor) -> Tensor:
    """safetensors refuses tensors that share memory."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _dtype(model: Any) -> torch.dtype:
    frozen = (module._dtype for module in model.modules() if isinstance(module, FrozenLinear))
    return next(frozen, None) or model.dtype
