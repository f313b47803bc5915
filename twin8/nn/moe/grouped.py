"""`GroupedLinear`."""

from typing import Any

import torch

from twin8.nn.casts import check_recipe
from twin8.nn.functions import as_result
from twin8.nn.layer import Fp8Layer
from twin8.nn.moe.passes import Settings
from twin8.nn.moe.routed import project, routes_of
from twin8.nn.operands import result_dtype
from twin8.ops import checks
from twin8.ops.grouped.api import check_offsets, check_operands
from twin8.ops.routing.route import MOST_EXPERTS

Tensor = torch.Tensor


class GroupedLinear(Fp8Layer):
    """A `Linear` for each group of rows, whose fprop, dgrad and wgrad are grouped GEMMs in FP8.

    Its weight is `[groups, out_features, in_features]`, and its bias `[groups, out_features]`.
    Call it as `layer(x, offsets)`, with the arguments of `twin8.grouped_linear`.
    """

    __module__ = "twin8.nn"  # saved models name the class, so this must never change

    def __init__(
        self,
        groups: int,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = "rowwise",
    ) -> None:
        check_recipe(recipe)
        if type(groups) is not int or not 0 < groups <= MOST_EXPERTS:
            raise ValueError(f"groups must be an integer from 1 to {MOST_EXPERTS}, got {groups!r}")
        super().__init__()
        self.groups, self.in_features, self.out_features = groups, in_features, out_features

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.weight = parameter(groups, out_features, in_features)
        self.bias = parameter(groups, out_features) if bias else None
        self._set_up(recipe)
        self.reset_parameters()

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        checks.check_input("x", x)
        check_operands(x, weight.shape, weight, bias)
        check_offsets(offsets, len(weight), x.device)
        casts, _, *states = self._call(x, weight, result_dtype(x, weight))
        rows = torch.arange(len(x), dtype=torch.int32, device=x.device)
        # Each row is a token with one choice. Rows past the last group choose no group.
        choices = torch.searchsorted(offsets.cummax(0).values, rows, right=True)[:, None]
        has_wgrad = weight.requires_grad and torch.is_grad_enabled()
        routes = routes_of(choices, None, len(weight), has_wgrad)
        settings = Settings(casts, True, casts.dtype, None, (tuple(weight.shape),))
        stack = weight, as_result(bias, casts.dtype)
        return project(settings, x, None, routes, stack, (states[0], states[1]))

    def reset_parameters(self) -> None:
        """Each group starts as a `torch.nn.Linear` does."""
        bound = max(self.in_features, 1) ** -0.5
        for each in self.parameters(recurse=False):
            torch.nn.init.uniform_(each, -bound, bound)
        self._forget_scales()

    def extra_repr(self) -> str:
        sizes = torch.nn.Linear.extra_repr(self)  # type: ignore[arg-type]
        return f"groups={self.groups}, {sizes}, recipe={self.recipe!r}"
