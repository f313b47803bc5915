"""Corrects the methods of transformers' models that take every weight for a parameter."""

import functools
import importlib
import inspect
import os
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from twin8.common.errors import some_of
from twin8.common.tensor import describe
from twin8.hf.checkpoint import destination
from twin8.hf.checkpoint.save import check_unsharded, write_model
from twin8.hf.imports import when_imported
from twin8.nn.frozen.fine_tuning import frozen_parameters
from twin8.nn.frozen.weight import FrozenWeight

Tensor = torch.Tensor

# Each argument of `save_pretrained` that a frozen model cannot honour, its default, and the remedy.
_REFUSED = {
    "variant": (None, "give it a folder of its own"),
    "push_to_hub": (False, "call model.push_to_hub(name)"),
    "save_original_format": (True, "its tensors always have their published names"),
    "distributed_checkpoint": (False, "save it from one rank"),
}


def refuse(*_: object, **__: object) -> NoReturn:
    """Older pickles of frozen models hold this function as their `save_pretrained`."""
    raise TypeError(
        "this model was pickled with its save_pretrained disabled; use twin8.save(model, directory)"
    )


refuse.__module__ = "twin8.nn.frozen.save_guard"  # as those pickles name it


@functools.cache
def install() -> None:
    """Wraps the methods of the base class, since a layer cannot tell which models hold it."""
    when_imported("transformers.modeling_utils", _wrap)


def _frozen_in(model: torch.nn.Module) -> dict[str, FrozenWeight]:
    return {name: each for name, each in model.named_modules() if isinstance(each, FrozenWeight)}


def _wrap(modeling: Any) -> None:
    base = modeling.PreTrainedModel
    save, count, measure = base.save_pretrained, base.num_parameters, base.get_memory_footprint

    @functools.wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        frozen = _frozen_in(self)
        if frozen and not getattr(self, "_hf_peft_config_loaded", False):
            return _save(self, inspect.signature(save).bind(self, *args, **kwargs).arguments)
        if copies := [name for name in frozen if "modules_to_save" in name.split(".")]:
            raise TypeError(
                f"an adapter's file cannot hold frozen layers, as {some_of(copies)} are; skip "
                "the adapter's modules_to_save when freezing"
            )
        return save(self, *args, **kwargs)

    @functools.wraps(count)
    def num_parameters(self: Any, only_trainable: bool = False, *args: Any, **kwargs: Any) -> Any:
        frozen = 0 if only_trainable else frozen_parameters(self)
        return count(self, only_trainable, *args, **kwargs) + frozen

    @functools.wraps(measure)
    def get_memory_footprint(self: Any, return_buffers: bool = True) -> Any:
        """Codes and scales are held as buffers, but count as the weights that they are."""
        layers = () if return_buffers else _frozen_in(self).values()
        frozen = sum(each.nbytes for layer in layers for each in layer.buffers(recurse=False))
        return measure(self, return_buffers) + frozen

    base.save_pretrained, base.num_parameters = save_pretrained, num_parameters
    base.get_memory_footprint = get_memory_footprint


def _save(model: Any, arguments: Mapping[str, Any]) -> None:
    for name, (default, remedy) in _REFUSED.items():
        if arguments.get(name, default) != default:
            raise ValueError(
                f"a frozen model cannot be saved with {name}={arguments[name]!r}; {remedy}"
            )
    directory, size = arguments["save_directory"], arguments.get("max_shard_size")
    if not isinstance(directory, (str, os.PathLike)) or not os.fspath(directory):
        raise TypeError(f"save_directory must be the path of a folder, got {describe(directory)}")
    if size is not None:
        size = importlib.import_module("transformers.utils.hub").convert_file_size_to_int(size)
    check_unsharded(model)  # also on ranks that write nothing, which would go on alone
    if not model.should_save_on_this_rank(arguments.get("is_main_process", True)):
        return
    if (state := arguments.get("state_dict")) is not None:
        _check_is_own(state, model.state_dict())
    write_model(model, destination.resolved(directory), {}, None, shard_bytes=size)


def _check_is_own(given: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> None:
    """Trainer passes the model's own, which is what gets written."""
    if others := [key for key in {**own, **given} if not _is_same(given.get(key), own.get(key))]:
        raise ValueError(
            f"a frozen model saves only its own tensors, but state_dict differs in "
            f"{some_of(others)}; give it to model.load_state_dict() first"
        )


def _is_same(first: Tensor | None, second: Tensor | None) -> bool:
    if (
        first is None
        or second is None
        or (first.shape, first.dtype) != (second.shape, second.dtype)
    ):
        return False
    pair = first.to(second.device), second
    return torch.equal(*(each.contiguous().view(-1).view(torch.uint8) for each in pair))
