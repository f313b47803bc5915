"""Lets PEFT adapt frozen experts and count frozen weights, which it finds only as parameters."""

import functools
import warnings
from typing import Any

import torch

from twin8.common.errors import some_of
from twin8.hf import merging
from twin8.hf.imports import when_imported
from twin8.nn.frozen import making
from twin8.nn.frozen.fine_tuning import frozen_parameters
from twin8.nn.moe.experts import Experts
from twin8.nn.moe.finding import projections_of
from twin8.nn.selection import adapted_modules

_STACKS = "_twin8_stacks"  # a copy of the module, as for `modules_to_save`, gets them too


@functools.cache
def install() -> None:
    when_imported("peft.tuners.tuners_utils", _wrap)
    when_imported("peft.peft_model", _wrap_count)


def _wrap_count(models: Any) -> None:
    count = models.PeftModel.get_nb_trainable_parameters

    @functools.wraps(count)
    def get_nb_trainable_parameters(model: torch.nn.Module) -> tuple[int, int]:
        trainable, total = count(model)
        return trainable, total + frozen_parameters(model)

    models.PeftModel.get_nb_trainable_parameters = get_nb_trainable_parameters


def _wrap(tuners: Any) -> None:
    inject = tuners.BaseTuner.inject_adapter

    @functools.wraps(inject)
    def inject_adapter(tuner: Any, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        for each in [*model.modules()]:
            if isinstance(each, Experts) and each._is_frozen():
                vars(each)[_STACKS] = each._thaw()
        try:
            return inject(tuner, model, *args, **kwargs)
        finally:
            _settle(model)

    tuners.BaseTuner.inject_adapter = inject_adapter
    merging.wrap(tuners)


def _settle(model: torch.nn.Module) -> None:
    """The experts that PEFT took get their real values, and the others are frozen again."""
    adapted, names = adapted_modules(model), []
    for name, module in [*model.named_modules()]:
        if (stacks := vars(module).pop(_STACKS, None)) is None:
            continue
        if module not in adapted:
            making.install_experts(module, stacks)
            continue
        if stacks[0]._share is not None:
            raise ValueError(f"PEFT cannot adapt {name}, which is frozen and split among ranks")
        names.append(name)
        for weight, stack in zip(projections_of(module), stacks, strict=True):
            real = stack.quantized_weight.dequantize(stack._dtype)
            getattr(module, weight).data = (real.mT if module.is_transposed else real).contiguous()
    if names:
        warnings.warn(
            f"PEFT adapts the experts in {some_of(names)}, so they are dequantized and no longer "
            "frozen. To keep them frozen, target only the attention's layers.",
            stacklevel=1,
        )
