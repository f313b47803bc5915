"""Lets PEFT merge its adapters into frozen layers, and take them off."""

import functools
import inspect
from typing import Any

import torch

from twin8.common.errors import some_of
from twin8.common.torch_compat import buffers_of, children_of
from twin8.nn.frozen import making
from twin8.nn.frozen.layer import FrozenLinear
from twin8.nn.frozen.updating import updated


def wrap(tuners: Any) -> None:
    tuner_class = tuners.BaseTuner
    unload, merge = tuner_class._unload_and_optionally_merge, tuner_class.merge_adapter

    @functools.wraps(unload)
    def _unload_and_optionally_merge(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if not (layers := _on_frozen_layers(tuner.model)):
            return unload(tuner, *args, **kwargs)
        given = inspect.signature(unload).bind(tuner, *args, **kwargs)
        given.apply_defaults()
        options = given.arguments
        if options["merge"]:
            tuner._check_merge_allowed()
            _check_present(layers)
        for name in tuners.tqdm(layers, "Frozen layers", disable=not options["progressbar"]):
            if options["merge"]:
                _merge(layers[name], options["adapter_names"])
            tuner.model.set_submodule(name, layers[name].base_layer)
        model = unload(tuner, *args, **kwargs)
        making.finish(model)
        return model

    @functools.wraps(merge)
    def merge_adapter(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if layers := _on_frozen_layers(tuner.model):
            raise TypeError(
                f"a merge into frozen layers, such as {next(iter(layers))}, rounds their weights, "
                "so unmerge_adapter() could not undo it; use merge_and_unload()"
            )
        return merge(tuner, *args, **kwargs)

    tuner_class._unload_and_optionally_merge = _unload_and_optionally_merge
    tuner_class.merge_adapter = merge_adapter


def _on_frozen_layers(model: torch.nn.Module) -> dict[str, Any]:
    """PEFT's layers that wrap one."""
    return {
        name: each
        for name, each in model.named_modules(remove_duplicate=False)
        if hasattr(type(each), "adapter_layer_names")
        and isinstance(children_of(each).get("base_layer"), FrozenLinear)
    }


def _check_present(layers: dict[str, Any]) -> None:
    if absent := [name for name, each in layers.items() if each.base_layer.weight.is_meta]:
        raise ValueError(
            f"the frozen weights of {some_of(absent)} are offloaded; load the model onto one "
            "device to merge it"
        )


@torch.inference_mode(False)
@torch.no_grad()
def _merge(layer: Any, adapter_names: list[str] | None) -> None:
    """PEFT merges into a stand-in in fp32, so each kind of adapter does its own arithmetic."""
    frozen, merged_before = layer.base_layer, list(layer.merged_adapters)
    is_flipped = getattr(layer, "fan_in_fan_out", False)  # a Conv1D that was frozen under it
    real = frozen.quantized_weight.dequantize()
    plain = torch.nn.Linear(frozen.in_features, frozen.out_features, False, "meta")
    plain.weight = torch.nn.Parameter(real.T if is_flipped else real, False)
    if frozen.bias is not None:
        plain.bias = torch.nn.Parameter(frozen.bias.to(torch.float32, copy=True), False)
    layer.base_layer = plain
    try:
        layer.merge(safe_merge=True, adapter_names=adapter_names)  # no code stands for a NaN
        real = plain.weight.T if is_flipped else plain.weight
        weight = updated(frozen.quantized_weight, real.float())
    except BaseException:
        layer.merged_adapters[:] = merged_before
        raise
    finally:
        layer.base_layer = frozen
    frozen._take(weight, buffers_of(frozen)["_input_scale"], in_place=True)
    if frozen.bias is not None:
        frozen.bias.copy_(plain.bias)
