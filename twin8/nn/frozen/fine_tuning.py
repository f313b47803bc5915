"""Warns of a full fine-tune of a frozen model, which would train only what was not frozen."""

import functools
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from twin8.nn.frozen.layer import FrozenLinear
from twin8.nn.frozen.packing import PACKED
from twin8.nn.frozen.weight import FrozenWeight
from twin8.nn.selection import adapters_in

Module = torch.nn.Module


def watch(model: Module) -> None:
    if not isinstance(model, FrozenLinear):  # a layer's pickle names no other class of ours
        vars(model)["_twin8_watch"] = Watch(model, model.parameters())


def frozen_parameters(model: Module) -> int:
    """The elements of its frozen weights, which `parameters()` leaves out."""
    layers = [each for each in model.modules() if isinstance(each, FrozenWeight)]
    packed = (getattr(each, PACKED) for each in layers if each._packing)
    # Under FSDP2 it has their bytes, which a caller adds to this number.
    return sum(each._numel() for each in layers) - sum(map(len, packed))


class Watch:
    """Waits for the first gradient of a parameter, and so costs a forward pass nothing.

    Pickled models name this class, so it must stay here.
    """

    def __init__(self, model: Module | None, parameters: Iterable[torch.Tensor]) -> None:
        self._model = None if model is None else weakref.ref(model)
        hook = functools.partial(_on_gradient, weakref.ref(self))
        self._handles = []
        for each in parameters:
            if torch.nn.parameter.is_lazy(each) or each.is_inference():
                continue
            if each.is_floating_point():
                learns = each.requires_grad  # if not, it may later; a hook needs it on
                self._handles.append(each.requires_grad_().register_post_accumulate_grad_hook(hook))
                each.requires_grad_(learns)

    def end(self) -> Module | None:
        """Removes the hooks. Only the first call returns the model."""
        model, self._model = self._watched(), None
        for handle in self._handles:
            handle.remove()
        return model

    def _watched(self) -> Module | None:
        return None if self._model is None else self._model()

    def __del__(self) -> None:
        self.end()

    def __reduce__(self) -> Any:
        """A copy of a parameter has no hooks, so a copy of the model needs a new watch."""
        model = self._watched()
        return Watch, (model, [] if model is None else list(model.parameters()))


def _on_gradient(reference: "weakref.ref[Watch]", _: torch.Tensor) -> None:
    waiting = reference()
    model = None if waiting is None else waiting.end()
    if model is None or not _is_full_fine_tune(model):
        return
    layers = [each for each in model.modules() if isinstance(each, FrozenWeight)]
    frozen = frozen_parameters(model)
    share = frozen / (frozen + sum(each.numel() for each in model.parameters()))
    warnings.warn(
        f"this model has {len(layers)} frozen layers, {share:.0%} of its parameters, whose weights "
        "get no gradient, so a full fine-tune trains only the rest, such as embeddings, norms and "
        "the head. Add LoRA adapters, or use twin8.convert in place of twin8.freeze.",
        stacklevel=1,
    )


def _is_full_fine_tune(model: Module) -> bool:
    """Whoever trains an adapter, a prompt or a head turns the norms' gradients off."""
    modules = dict(model.named_modules())
    if any(adapters_in(name, module) for name, module in modules.items()):
        return False
    norms = [each for each in modules.values() if "Norm" in type(each).__name__]
    telling = [each for norm in norms for each in norm.parameters()] or model.parameters()
    return all(each.requires_grad for each in telling)
