"""`Linear` and `NormLinear`."""

import operator
from collections.abc import Iterator
from typing import Any

import torch

from twin8.common.torch_compat import parameters_of
from twin8.distributed.collectives import Ranks
from twin8.distributed.dtensor import is_distributed
from twin8.distributed.styles import postponing, split_by_wrapper
from twin8.nn import dtensor_linear, functions
from twin8.nn.casts import check_recipe
from twin8.nn.layer import Fp8Layer
from twin8.nn.operands import result_dtype
from twin8.nn.parallel import Sharding
from twin8.ops import checks

Tensor = torch.Tensor


class Linear(Fp8Layer, torch.nn.Linear):
    """`torch.nn.Linear` with ordinary parameters, whose fprop, dgrad and wgrad are in FP8.

    Args:
        recipe: "rowwise", "tensorwise", "blockwise", or "delayed", which needs
            `twin8.update_scales`.
    """

    __module__ = "twin8.nn"  # saved models name the class, so this must never change

    # How transformers has cut the weight. Its styles may unwrap the DTensors for a call.
    _unwrapped: Sharding | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = "rowwise",
    ) -> None:
        check_recipe(recipe)
        torch.nn.Linear.__init__(self, in_features, out_features, bias, device, dtype)
        self._set_up(recipe)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if is_distributed(weight):
            return dtensor_linear.linear(self, input)  # type: ignore[no-any-return]
        call = self._call(input, weight, result_dtype(input, weight))
        if self._unwrapped is not None and "forward" in self.__dict__:
            call = call._replace(casts=self._unwrapped.agreeing(call.casts))
        return functions.linear(input, weight, self.bias, call)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "forward":
            self._note_wrapper()

    def _set_up(self, recipe: str, *settings: int) -> None:
        super()._set_up(recipe, *settings)
        self._note_wrapper()

    def _note_wrapper(self) -> None:
        """Ahead of any call, since torch.compile cannot trace the reading of a style."""
        if style := split_by_wrapper(self):
            self._unwrapped = Sharding(Ranks.of(style.mesh), style.weight_dim)

    def register_forward_pre_hook(self, hook: Any, **options: Any) -> Any:
        return super().register_forward_pre_hook(postponing(hook), **options)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        """`parallelize_module` shards each module that this gives, and would fail on a state."""
        was_whole = not is_distributed(parameters_of(self).get("weight"))
        for each in super().named_modules(*args, **kwargs):
            yield each
            if was_whole and is_distributed(parameters_of(self).get("weight")):
                return

    def _gathers_tokens(self) -> bool:
        return is_distributed(self.weight)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._forget_scales()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe!r}"


class NormLinear(Fp8Layer):
    """An RMSNorm or a LayerNorm and then a `Linear`. The normalized input exists only in FP8.

    Its parameters are `weight`, `bias`, `norm_weight` and, for a LayerNorm, `norm_bias`. It is no
    `torch.nn.Linear`, so that an adapter cannot take it for one.

    Args:
        norm: "rms" or "layer".
    """

    __module__ = "twin8.nn"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = "rowwise",
        norm: str = "rms",
        eps: float = 1e-6,
    ) -> None:
        check_recipe(recipe)
        checks.check_norm(norm, eps)
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.norm, self.eps = norm, float(eps)

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.weight = parameter(out_features, in_features)
        self.bias = parameter(out_features) if bias else None
        self.norm_weight = parameter(in_features)
        self.norm_bias = parameter(in_features) if norm == "layer" else None
        self._set_up(recipe)
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        # This makes it a constant under torch.compile, where two calls cannot share a symbol.
        eps = operator.truediv(*float(self.eps).as_integer_ratio())
        weight, norm = self.weight, (self.norm_weight, self.norm_bias, self.norm, eps)
        call = self._call(input, weight, result_dtype(input, weight))
        return functions.norm_linear(input, weight, self.bias, norm, call)

    def reset_parameters(self) -> None:
        torch.nn.Linear.reset_parameters(self)  # type: ignore[arg-type]
        torch.nn.init.ones_(self.norm_weight)
        if self.norm_bias is not None:
            torch.nn.init.zeros_(self.norm_bias)
        self._forget_scales()

    def extra_repr(self) -> str:
        sizes = torch.nn.Linear.extra_repr(self)  # type: ignore[arg-type]
        return f"{sizes}, recipe={self.recipe!r}, norm={self.norm!r}, eps={self.eps}"
