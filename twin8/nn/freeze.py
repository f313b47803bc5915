"""`freeze`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from twin8.common.tensor import describe
from twin8.common.torch_compat import parameters_of
from twin8.distributed.dtensor import is_distributed
from twin8.distributed.experts import is_split
from twin8.distributed.styles import COLWISE, ROWWISE, style_of
from twin8.nn import autotune as autotuning
from twin8.nn import extensions, selection
from twin8.nn.calibration import Weights, calibrate
from twin8.nn.calibration.batches import read_batches
from twin8.nn.frozen import making
from twin8.nn.frozen.sharding import FrozenShard
from twin8.nn.joined import joined_sets
from twin8.nn.moe.finding import follows_interface
from twin8.nn.replacement import Unit
from twin8.nn.report import Report, Times, shown
from twin8.ops.int_gemm.weight import GROUP_SIZES

Module = torch.nn.Module


def freeze(
    model: Module,
    scheme: str = "fp8",
    *,
    skip: selection.Skip = None,
    min_features: int = 0,
    autotune: tuple[Any, ...] | Mapping[str, Any] | torch.Tensor | None = None,
    kv_cache: str | None = None,
    group_size: int | None = None,
    calibration: Iterable[Any] | None = None,
) -> Report:
    """Quantizes the weights of a plain or converted model's layers and experts once, in place.

    Each original is freed as its layer is done. The output head, tied weights, routers and adapters
    are left alone. Layers that serving engines join, as q, k and v, are frozen or left as one,
    unless `skip` splits them. A wrong argument or a weight that is not finite changes nothing.

    Args:
        scheme: "fp8", by row and with inputs rounded likewise; "int8", by channel; or "int4", with
            zero points in the largest group of 128, 64 or 32 that divides a layer's width.
            Experts get no zero points.
        skip: more to leave: globs of module names, or `f(name, module) -> bool`.
        min_features: leaves a layer unless both of its sides are this large.
        autotune: example arguments of the model. Only layers that they show to be faster, in eager
            inference, are frozen. Experts are not timed, and are always frozen.
        kv_cache: "fp8" makes a transformers model keep its KV cache in e4m3, with no calibration.
        group_size: 32, 64 or 128 elements of a row share a scale, in int4 or int8. A layer whose
            width it does not divide is left.
        calibration: batches of the model's inputs, for int4 or int8: tensors, tuples of arguments,
            or mappings of them by name. The weights are then chosen by GPTQ, a decoder layer at a
            time, on the GPU if there is one. If a batch fails, the model is unchanged.
    """
    fates = fates_of(model, scheme, skip, min_features, group_size)
    check_kv_cache(kv_cache)
    check_scheme(scheme, group_size, calibration)
    if calibration is not None:  # before autotuning, which takes long
        calibration = read_batches(model, calibration)
    attach_cache = extensions.kv_caches[kv_cache](model) if kv_cache else None
    times: dict[str, Times] = {}
    if autotune is not None:
        with _in_eval_mode(model):
            losers, times = autotuning.compare(
                model,
                autotune,
                _units(model, dict.fromkeys(selection.chosen(model, fates)[0])),
                scheme,
                lambda units: _apply(model, units, scheme, group_size, {}),
                joined_sets(model),
            )
        fates |= losers
    report = freeze_chosen(
        model, scheme, fates, times, group_size=group_size, calibration=calibration
    )
    if attach_cache:
        attach_cache()
    return report


def check_kv_cache(kv_cache: object) -> None:
    if not (kv_cache is None or (isinstance(kv_cache, str) and kv_cache in extensions.kv_caches)):
        raise ValueError(f'kv_cache must be "fp8" or None, got {kv_cache!r}')


def check_scheme(scheme: object, group_size: object = None, calibration: object = None) -> None:
    if not isinstance(scheme, str) or scheme not in making.SCHEMES:
        raise ValueError(f'scheme must be "fp8", "int8" or "int4", got {scheme!r}')
    if scheme == "fp8" and calibration is not None:
        raise ValueError(
            'calibration is for "int4" and "int8"; "fp8" needs none, since it scales its inputs as '
            "it runs"
        )
    if group_size is None:
        return
    if type(group_size) is not int or group_size not in GROUP_SIZES:
        raise ValueError(f"group_size must be 32, 64, 128 or None, got {group_size!r}")
    if scheme == "fp8":
        raise ValueError('group_size is for "int4" and "int8"; "fp8" has a scale for each row')


def fates_of(
    model: Module,
    scheme: str,
    skip: selection.Skip,
    min_features: int,
    group_size: int | None = None,
) -> dict[str, str | None]:
    """For each linear layer and module of experts, by name: None, or the reason to leave it."""
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {describe(model)}")
    check_scheme(scheme, group_size)
    fates = selection.fates(
        model, skip, min_features, lambda layer: _obstacle(layer, scheme, group_size)
    )
    selection.check_any(fates, "freeze")
    for unit in _units(model, fates):
        _check_finite(unit)
    return fates


def freeze_chosen(
    model: Module,
    scheme: str,
    fates: Mapping[str, str | None],
    times: Mapping[str, Times],
    progress: Callable[[Sequence[Unit]], Iterable[Unit]] = iter,
    *,
    group_size: int | None = None,
    calibration: Iterable[Any] | None = None,
) -> Report:
    units, weights, notes = _units(model, fates), Weights(), dict[str, str]()
    if calibration is not None and units:
        check_scheme(scheme, group_size, calibration)
        layers = {unit.module: unit.name for unit in units}
        batches = read_batches(model, calibration)
        weights, notes = calibrate(model, layers, scheme, group_size, batches)
    mlps, decoder_layers = (
        _apply(model, progress(units), scheme, group_size, weights) if units else ([], {})
    )
    return Report(model, scheme, fates, mlps, notes, times, decoder_layers)


def _apply(
    model: Module, units: Iterable[Unit], scheme: str, group_size: int | None, calibrated: Weights
) -> tuple[list[str], dict[str, Any]]:
    for layer in (unit.module for unit in units):
        if layer in calibrated:
            device = selection.weights_of(layer)[0].device
            making.install_weights(layer, [each.to(device) for each in calibrated.pop(layer)])
        else:
            making.freeze_layer(layer, scheme, group_size)
    return making.finish(model)


def _units(model: Module, fates: Mapping[str, str | None]) -> list[Unit]:
    layers = {name: model.get_submodule(name) for name, reason in fates.items() if reason is None}
    return [Unit(name, layer, {name: layer}) for name, layer in layers.items()]


def _obstacle(layer: Any, scheme: str, group_size: int | None) -> str | None:
    for weight in map(parameters_of(layer).get, selection.weight_names(layer)):
        if weight is None:
            return "its weight is not a parameter"
        if is_distributed(weight) and (why := _obstacle_of_sharding(layer, scheme, group_size)):
            return why
        if weight.is_meta and hasattr(layer, "_hf_hook"):
            return "its weight is offloaded"
        if not weight.numel():
            return "its weight is empty"
    for width in (each.shape[-1] for each in selection.weights_of(layer)):
        if group_size and width % group_size:
            return f"group_size={group_size} does not divide its width of {width}"
        if scheme == "int4" and making.int4_group(width) is None:
            return f"no group of 128, 64 or 32 divides its width of {width}"
    return None


def _obstacle_of_sharding(layer: Any, scheme: str, group_size: int | None) -> str | None:
    if follows_interface(layer):
        return None if is_split(layer) else "its weight is sharded"
    style = style_of(layer)
    if not (style and style.kind in (COLWISE, ROWWISE) and style.mesh == layer.weight.device_mesh):
        return "its weight is sharded"
    shard = FrozenShard.of(style, layer.weight.shape)
    has_groups = shard.dim and (scheme == "int4" or group_size)
    return shard.fault(min(GROUP_SIZES) if has_groups else 1)


def _check_finite(unit: Unit) -> None:
    for weight in selection.weights_of(unit.module):
        if not (weight.is_meta or _is_finite(weight)):
            raise ValueError(
                f"the weight of {shown(unit.name)} has a NaN or an Inf; mend or skip it"
            )


def _is_finite(weight: Any) -> bool:
    if is_distributed(weight):  # so that every rank has the same answer
        return not (weight * 0).sum().full_tensor().isnan()
    return bool(torch.stack(weight.aminmax()).isfinite().all())


@contextlib.contextmanager
def _in_eval_mode(model: Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
