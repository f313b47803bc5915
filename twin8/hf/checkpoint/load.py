"""`load`."""

import ctypes
import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from twin8.common.errors import some_of
from twin8.common.tensor import checked_device
from twin8.common.tensor_files import Entry
from twin8.hf.checkpoint import limits, methods, names, skeleton, unread
from twin8.hf.checkpoint.experts import reading
from twin8.hf.checkpoint.formats import awq, gptq, settings
from twin8.hf.checkpoint.formats.matrix import OF_QUANTIZED, Format, Matrix
from twin8.hf.checkpoint.methods import PLAIN_FLOATS
from twin8.hf.checkpoint.names import Stored
from twin8.hf.checkpoint.source import ADAPTER_CONFIG, Source
from twin8.nn import extensions, fusing, replacement, selection
from twin8.nn.freeze import check_kv_cache
from twin8.nn.frozen import making

Tensor = torch.Tensor
Entries = Mapping[str, Stored]


def load(
    source: str | os.PathLike[str],
    device: torch.device | str | int = "cpu",
    *,
    dtype: torch.dtype | None = None,
    kv_cache: str | None = None,
) -> Any:
    """A transformers model in eval mode, whose quantized layers and experts are frozen ones.

    It reads compressed-tensors, GPTQ, AWQ, Quark, ModelOpt, MXFP4, `fbgemm_fp8` and `fp8`
    checkpoints, and plain ones, a tensor at a time. A scale or a setting that it cannot honour is a
    ValueError.

    Args:
        source: a folder, or a model's name on the Hugging Face hub.
        device: where the model goes, on either vendor.
        dtype: of the activations and of all that is not quantized. None takes the checkpoint's.
        kv_cache: as for `freeze`. A checkpoint does not record it.
    """
    check_kv_cache(kv_cache)
    if dtype is not None and dtype not in PLAIN_FLOATS:
        kind = ValueError if isinstance(dtype, torch.dtype) else TypeError
        raise kind(
            f"dtype must be torch.bfloat16, float16, float32, float64 or None, got {dtype!r}"
        )
    device = checked_device(device)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(
            f'device is {device}, but PyTorch finds {count} GPUs; use "cpu" or another'
        )
    skeleton.library()
    files = Source(source)
    with files.unchanged():
        told = config_of(files)
        model, passed_over = read_model(files, told, device, dtype)
    if kv_cache:
        extensions.kv_caches[kv_cache](model)()
    unread.warn(model, passed_over, told)
    return model


def config_of(files: Source) -> dict[str, Any]:
    if files.file(ADAPTER_CONFIG):
        raise ValueError(
            f"{files.name} holds a PEFT adapter ({ADAPTER_CONFIG}), which twin8 would not apply. "
            "Merge it into the weights; or keep it in a folder of its own, and give that to "
            "load_adapter() of the loaded model."
        )
    return settings.gathered(files.config(), files)


def read_model(
    files: Source, told: dict[str, Any], device: torch.device, dtype: torch.dtype | None = None
) -> tuple[Any, list[Stored]]:
    """The model, and the tensors that it has no place for but other programs may use."""
    form = settings.format_of(told)  # before the weights are fetched
    entries = files.entries(told)
    limits.check_counts(told, entries.values())
    model_class, config = skeleton.architecture(told)
    with torch.inference_mode(False), torch.no_grad():
        with limits.TensorBudget(len(entries)):
            model = skeleton.on_meta(model_class, config, dtype or _dtype(config, entries))
        skeleton.give_generation_config(model, files.generation_config(told))
        passed_over = _fill(model, *_by_key(model, told, entries, form), form, device)
    model.config.name_or_path = model.name_or_path = files.name
    return model.eval(), passed_over


def _dtype(config: Any, entries: Entries) -> torch.dtype:
    if config.dtype in PLAIN_FLOATS:
        return config.dtype  # type: ignore[no-any-return]
    weights = (entry.dtype for name, entry in entries.items() if name.endswith(".weight"))
    return next((dtype for dtype in weights if dtype in PLAIN_FLOATS), torch.float32)


def _by_key(
    model: Any, told: dict[str, Any], entries: Mapping[str, Entry], form: Format
) -> tuple[Entries, list[reading.StoredExperts]]:
    """The tensors by the model's keys, apart from those of quantized experts; and those experts."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if methods.may_be_version_1(told) and all(names.owner_of(key) in modules for key in entries):
        return entries, []  # that version has the model's own names and layouts
    reader = names.Reader(model)
    experts = reading.find(reader, entries, form)
    taken = {entry.name for each in experts for entry in each.entries()}
    taken.update(gptq.zero_biases(entries, reader.is_placeless))
    by_key = names.in_model(reader, {n: e for n, e in entries.items() if n not in taken})
    if form.method == "awq":
        awq.scale_activations(model, by_key)
    return by_key, experts


def _fill(
    model: Any,
    entries: Entries,
    experts: list[reading.StoredExperts],
    form: Format,
    device: torch.device,
) -> list[Stored]:
    """It matches all names first, so that most faults are found before anything large is read."""
    layers = _quantized_layers(model, entries)
    frozen = {f"{name}.weight" for name in layers} | {k for each in experts for k in each.stacks}
    slots = {key: t for key, t in model.state_dict(keep_vars=True).items() if key not in frozen}
    of_layers: dict[str, dict[str, Stored]] = {name: {} for name in layers}
    placeless = {}
    for key in sorted(entries.keys() - slots.keys()):
        owner, _, own_name = key.rpartition(".")
        if owner in layers:
            of_layers[owner][own_name] = entries[key]
        else:
            placeless[key] = entries[key]
    matrices = {name: Matrix(layers[name], own) for name, own in of_layers.items()}
    schemes = {name: form.scheme(matrix, name) for name, matrix in matrices.items()}
    passed_over = unread.worth_keeping(model, placeless)
    ties, unsaved = _ties(model, slots, entries)
    unsaved |= skeleton.unsaved_buffers(model)
    stored = [*entries.values(), *(entry for each in experts for entry in each.entries())]
    limits.check_unsaved(unsaved, sum(entry.size for entry in stored))
    skeleton.compute(model, unsaved)

    # Their temporaries come and go while most memory is still free.
    for each in experts:
        key = next(iter(each.stacks))
        dtype = _dtype_of(model, key, model.get_parameter(key))
        passed_over += unread.worth_keeping(model, each.install(model, form, dtype, device))
        _release_freed_memory()
    for name in sorted(schemes, key=lambda name: -sum(e.size for e in of_layers[name].values())):
        layer, scheme = model.get_submodule(name), schemes[name]
        read = form.read(matrices[name], scheme, selection.shape_of(layer), device)
        layer.to(_dtype_of(model, f"{name}.weight", layer.weight))
        making.install(layer, read.weight, scheme.inputs, scheme.bound, read.input_scale)
        placeless = {f"{name}.{own_name}": each for own_name, each in read.unread.items()}
        passed_over += unread.worth_keeping(model, placeless)
        _release_freed_memory()
    _fuse_each_layer(model)
    for keys in ties:
        _fill_plain(model, keys, slots[keys[0]], entries, device)
    model.to(device)
    if frozen:
        making.finish(model)
    return passed_over


def _fuse_each_layer(model: Any) -> None:
    """Fusing copies weights side by side, and the old ones must not pile up until it ends."""
    for layer in filter(fusing.has_attention, model.modules()):
        replacement.fuse_layers(layer)
        _release_freed_memory()


def _release_freed_memory() -> None:
    """glibc would keep the holes that temporaries leave between the weights."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _quantized_layers(model: Any, entries: Entries) -> dict[str, str]:
    """The layers whose tensors are those of a quantized one, and the files' name for each."""
    layers = {}
    for name, layer in model.named_modules():
        weight, own = entries.get(f"{name}.weight"), getattr(layer, "weight", None)
        signs = [entries[key] for each in OF_QUANTIZED if (key := f"{name}.{each}") in entries]
        if weight is not None and _would_drop_scale(weight, own):
            signs.append(weight)
        if not signs:
            continue
        # GPTQ's and AWQ's codes lie the same way whether or not the layer's weight is transposed.
        is_conv1d = extensions.is_transposed_linear(type(layer)) and f"{name}.scales" in entries
        if type(layer) is not torch.nn.Linear and not is_conv1d:
            raise ValueError(
                f"{name} is a quantized {type(layer).__name__}, and twin8 loads only nn.Linear so"
            )
        layers[name] = names.owner_of(signs[0].name)
    return layers


def _would_drop_scale(entry: Stored, slot: object) -> bool:
    return isinstance(slot, Tensor) and slot.is_floating_point() and entry.dtype not in PLAIN_FLOATS


def _ties(
    model: Any, slots: dict[str, Tensor], entries: Entries
) -> tuple[list[list[str]], dict[str, Tensor]]:
    """The keys of each tensor that the checkpoint has; and those that the model must work out."""
    keys_of = defaultdict(list)
    for key, slot in slots.items():
        keys_of[id(slot)].append(key)
        if key not in entries:
            continue
        if entries[key].shape != slot.shape:
            shapes = f"{list(entries[key].shape)}, but config.json makes it {list(slot.shape)}"
            raise ValueError(f"{key} has the shape {shapes}")
        if _would_drop_scale(entries[key], slot):
            raise ValueError(f"{key} is {entries[key].dtype}, and twin8 has no scale for it")
    stored = [keys for keys in keys_of.values() if not entries.keys().isdisjoint(keys)]
    absent = [key for keys in keys_of.values() if entries.keys().isdisjoint(keys) for key in keys]
    if missing := [key for key in absent if not skeleton.may_be_missing(model, key)]:
        raise ValueError(f"the checkpoint is missing {some_of(missing)}")
    return stored, {key: slots[key] for key in absent}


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
