"""What every FP8 layer shares: its recipe, its scaling states and its state_dict."""

import math
from typing import Any, NamedTuple

import torch

from twin8.common.tensor import Block
from twin8.common.torch_compat import children_of, is_fsdp_managed
from twin8.distributed import fsdp
from twin8.nn.casts import CASTS, MEASURED, RECIPES, State, check_recipe
from twin8.nn.functions import Call
from twin8.nn.scaling import DelayedScaling

Tensor = torch.Tensor

# Up to here, casting a weight again in the backward pass would take 7% or more of a layer's time.
FEW_TOKENS = 2048


class Recipe(NamedTuple):
    name: str
    history: int = 1024  # of a delayed scale, as is the margin
    margin: int = 0


class LayerScaling(DelayedScaling):
    """A state that a checkpoint may lack. Until its first update, its layer measures the scale."""

    def tensors(self, records: bool) -> State:
        scale, history, amax = self._tensors()
        return State(scale, history, amax if records else None)

    def is_in(self, state_dict: dict[str, Any], prefix: str) -> bool:
        return any(prefix + name in state_dict for name in ("scale", "history", "amax"))

    def _load_from_state_dict(self, *arguments: Any) -> None:
        if self.is_in(*arguments[:2]):
            super()._load_from_state_dict(*arguments)


class Fp8Layer(torch.nn.Module):
    """It has no `__init__`, so that an existing module can take on a class built on it."""

    weight: Any
    bias: Any
    input_scaling: LayerScaling
    grad_scaling: LayerScaling
    _recipe: str

    @property
    def recipe(self) -> str:
        return self._recipe

    def _set_up(self, recipe: str, *settings: int) -> None:
        """It takes the fields of a `Recipe`."""
        check_recipe(recipe)
        self._recipe = recipe
        if recipe == "delayed":
            device, grad_fmt = self.weight.device, RECIPES[recipe][1]
            self.input_scaling = LayerScaling("e4m3", *settings, device=device).train(self.training)
            self.grad_scaling = LayerScaling(grad_fmt, *settings, device=device).train(
                self.training
            )

    def _stored_block(self) -> Block:
        """The elements that share a scale, of the weight as the parameter holds it."""
        return CASTS[self._recipe][torch.float32].weight_block()

    def _states(self) -> dict[str, LayerScaling]:
        return {name: m for name, m in children_of(self).items() if isinstance(m, LayerScaling)}

    def _forget_scales(self) -> None:
        for state in self._states().values():
            if state.scale.is_meta:
                state.to_empty(device=self.weight.device)
            state.reset_parameters()

    def _call(self, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Call:
        # An FP8 copy is small beside the gradient and optimizer state, unless those are sharded.
        is_sharded = is_fsdp_managed(self) or isinstance(weight, fsdp.GatheredWeight)
        may_keep = weight.requires_grad and not is_sharded
        keeps_weight = may_keep and math.prod(x.shape[:-1]) <= FEW_TOKENS
        casts = CASTS[self._recipe][dtype]
        if self._recipe != "delayed":
            return Call(casts, keeps_weight, MEASURED, MEASURED)
        # Validation records no amax. Activation checkpointing records the same one twice: harmless.
        states = children_of(self)
        of_input = states["input_scaling"].tensors(self.training or torch.is_grad_enabled())
        return Call(casts, keeps_weight, of_input, states["grad_scaling"].tensors(True))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars and f"{prefix}weight" in destination:
            destination[f"{prefix}weight"] = fsdp.unwrapped(destination[f"{prefix}weight"])

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        weight = state_dict.get(f"{prefix}weight")
        assigns = metadata.get("assign_to_params_buffers") and isinstance(weight, Tensor)
        if assigns and fsdp.is_wrapped(self.weight):
            state_dict = {**state_dict, f"{prefix}weight": fsdp.wrapped(weight)}  # type: ignore[arg-type]
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
        states = self._states().items()
        if weight is not None and not any(s.is_in(state_dict, f"{prefix}{n}.") for n, s in states):
            self._forget_scales()  # they were for other weights
