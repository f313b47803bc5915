"""`load`."""

import ctypes
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import torch

from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.common.tensor import checked_device
from twin8.common.tensor_files import Entry
from twin8.nn.checkpoint import methods, skeleton
from twin8.nn.checkpoint.source import Source
from twin8.nn.frozen import making
from twin8.nn.frozen.stored import LayerReader, Scheme

Tensor = torch.Tensor
Entries = dict[str, Entry]

_PLAIN_FLOATS = (*INPUT_KERNEL_NAMES, torch.float64)
_OF_QUANTIZED = ("weight_packed", "weight_scale", "weight_scale_inv", "qweight")
# Older checkpoints hold these, which models now work out for themselves.
_OUTDATED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.attn\.(masked_)?bias$")
_MOST_NAMED = 4


def load(source: str | os.PathLike[str], device: torch.device | str | int = "cpu") -> Any:
    """A transformers model in eval mode, whose quantized layers are frozen ones.

    It reads compressed-tensors, `fbgemm_fp8` and `fp8` checkpoints, and plain ones, a tensor at a
    time. A scale or a setting that it cannot honour is a ValueError.

    Args:
        source: a folder, or a model's name on the Hugging Face hub.
        device: where the model goes, on either vendor.
    """
    device = checked_device(device)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(
            f'device is {device}, but PyTorch finds {count} GPUs; use "cpu" or another'
        )
    skeleton.library()
    files = Source(source)
    told = files.config()
    scheme_of = methods.read(told)  # before the weights are fetched
    if scheme_of is None and files.file("hf_quant_config.json"):
        raise ValueError("the checkpoint was quantized by ModelOpt, which twin8 does not read")
    entries = files.entries(told)
    model_class, config = skeleton.architecture(told, len(entries))
    with torch.inference_mode(False), torch.no_grad():
        model = skeleton.on_meta(model_class, config, _dtype(config, entries))
        skeleton.fill_unsaved_buffers(model)
        skeleton.give_generation_config(model, files)
        _fill(model, _renamed(model, entries), scheme_of, device)
    model.config.name_or_path = model.name_or_path = files.name
    return model.eval()


def _dtype(config: Any, entries: Entries) -> torch.dtype:
    if config.dtype in _PLAIN_FLOATS:
        return config.dtype  # type: ignore[no-any-return]
    weights = (entry.dtype for name, entry in entries.items() if name.endswith(".weight"))
    return next((dtype for dtype in weights if dtype in _PLAIN_FLOATS), torch.float32)


def _renamed(model: Any, entries: Entries) -> Entries:
    rename, renamed = skeleton.renamer(model), Entries()
    for name, entry in entries.items():
        if (other := renamed.setdefault(rename(name), entry)) is not entry:
            raise ValueError(f"the checkpoint has one tensor twice, as {name} and {other.name}")
    return renamed


def _fill(
    model: Any, entries: Entries, scheme_of: methods.SchemeOf | None, device: torch.device
) -> None:
    """It matches all names first, so that most faults are found before anything large is read."""
    schemes = _schemes(model, entries, scheme_of)
    slots = model.state_dict(keep_vars=True)
    slots = {key: t for key, t in slots.items() if key.removesuffix(".weight") not in schemes}
    of_layers: dict[str, Entries] = {name: {} for name in schemes}
    unused = []
    for key in entries.keys() - slots.keys():
        owner, _, own_name = key.rpartition(".")
        if owner in schemes:
            of_layers[owner][own_name] = entries[key]
        else:
            unused.append(key)
    _check_used(model, unused)
    ties = _ties(slots, entries)

    # Their temporaries come and go while most memory is still free.
    for name in sorted(schemes, key=lambda name: -sum(e.size for e in of_layers[name].values())):
        layer, scheme = model.get_submodule(name), schemes[name]
        reader = LayerReader(f"{name}.", {k: e.read for k, e in of_layers[name].items()}, device)
        weight = reader.weight(scheme, (layer.out_features, layer.in_features))
        layer.to(_dtype_of(model, f"{name}.weight", layer.weight))
        making.install(layer, weight, scheme.inputs, scheme.bound, reader.input_scale(scheme))
        _check_used(model, [f"{name}.{each}" for each in reader.unread])
        _release_freed_memory()
    for keys in ties:
        _fill_plain(model, keys, slots[keys[0]], entries, device)
    model.to(device)
    if schemes:
        making.finish(model)


def _release_freed_memory() -> None:
    """glibc would keep the holes that temporaries leave between the weights."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _schemes(model: Any, entries: Entries, scheme_of: methods.SchemeOf | None) -> dict[str, Scheme]:
    """Of the layers whose tensors are those of a quantized one."""
    schemes = {}
    for name, layer in model.named_modules():
        weight, own = entries.get(f"{name}.weight"), getattr(layer, "weight", None)
        has_codes = weight is not None and _would_drop_scale(weight, own)
        if not (has_codes or any(f"{name}.{each}" in entries for each in _OF_QUANTIZED)):
            continue
        if scheme_of is None:
            raise ValueError(f"{name} is quantized, but config.json has no {methods.KEY}")
        if type(layer) is not torch.nn.Linear:
            raise ValueError(
                f"{name} is a quantized {type(layer).__name__}, and twin8 loads only nn.Linear so"
            )
        if (scheme := scheme_of(name, layer)) is None:
            raise ValueError(f"{name} is quantized, but no group of {methods.KEY} targets it")
        schemes[name] = scheme
    return schemes


def _would_drop_scale(entry: Entry, slot: object) -> bool:
    return (
        isinstance(slot, Tensor) and slot.is_floating_point() and entry.dtype not in _PLAIN_FLOATS
    )


def _check_used(model: Any, keys: Iterable[str]) -> None:
    harmless = (*_OUTDATED, *(model._keys_to_ignore_on_load_unexpected or ()))
    unused = [key for key in keys if not any(re.search(each, key) for each in harmless)]
    if experts := sorted(key for key in unused if re.search(r"experts\.\d+\.", key)):
        raise ValueError(
            f"the checkpoint has tensors for each expert, such as {experts[0]}, which "
            f"{type(model).__name__} stacks into one; twin8 cannot load those"
        )
    if unused:
        unused.sort(key=lambda key: ("scale" not in key, key))
        raise ValueError(
            f"{_some(unused)} of the checkpoint would go unused: neither {type(model).__name__} "
            f"nor its {methods.KEY} has a place for that, and dropping a scale gives wrong results"
        )


def _ties(slots: dict[str, Tensor], entries: Entries) -> list[list[str]]:
    """The names of each of the model's tensors. The checkpoint must have one of them."""
    names = defaultdict(list)
    for key, slot in slots.items():
        names[id(slot)].append(key)
        if key not in entries:
            continue
        if entries[key].shape != slot.shape:
            shapes = f"{list(entries[key].shape)}, but config.json makes it {list(slot.shape)}"
            raise ValueError(f"{key} has the shape {shapes}")
        if _would_drop_scale(entries[key], slot):
            raise ValueError(f"{key} is {entries[key].dtype}, and twin8 has no scale for it")
    if missing := [keys[0] for keys in names.values() if entries.keys().isdisjoint(keys)]:
        raise ValueError(f"the checkpoint is missing {_some(missing)}")
    return list(names.values())


def _fill_plain(
    model: Any, keys: list[str], slot: Tensor, entries: Entries, device: torch.device
) -> None:
    """Tied names share a tensor, unless the checkpoint gives them different values."""

    def read(key: str) -> Tensor:
        tensor = entries[key].read().to(device, _dtype_of(model, key, slot))
        is_parameter = isinstance(slot, torch.nn.Parameter)
        return torch.nn.Parameter(tensor, slot.requires_grad) if is_parameter else tensor

    first = next(key for key in keys if key in entries)
    shared = read(first)
    for key in keys:
        own = read(key) if key != first and key in entries else shared
        owner, _, name = key.rpartition(".")
        is_tied = own is shared or torch.equal(own, shared)
        setattr(model.get_submodule(owner), name, shared if is_tied else own)


def _dtype_of(model: Any, key: str, slot: Tensor) -> torch.dtype:
    """Some models keep a few modules in fp32."""
    in_fp32 = [*(model._keep_in_fp32_modules_strict or ())]
    if slot.dtype == torch.float16:
        in_fp32 += model._keep_in_fp32_modules or ()
    is_kept = slot.is_floating_point() and any(f".{each}." in f".{key}." for each in in_fp32)
    return torch.float32 if is_kept else slot.dtype


def _some(names: Collection[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(list(names)[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
