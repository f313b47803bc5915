"""`FrozenLinear`."""

from typing import Any

import torch

from twin8.common.torch_compat import (
    buffers_of,
)
from twin8.nn.frozen import gemm
from twin8.nn.frozen.view import WeightView, refuse_write
from twin8.nn.frozen.weight import FrozenWeight
from twin8.nn.operands import autocast_dtype
from twin8.ops import checks

Tensor = torch.Tensor


class FrozenLinear(FrozenWeight, torch.nn.Linear):
    """A linear layer that holds its weight only in FP8, int8 or int4.

    `twin8.freeze` and `twin8.load` make them. Its state_dict is the same on every device.
    """

    __module__ = "twin8.nn"  # saved models name the class, so this must never change

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("make frozen layers by twin8.freeze() or twin8.load()")

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The real values in the model's dtype, read-only. Each op on it dequantizes again."""
        if torch.compiler.is_compiling():
            return self.quantized_weight.dequantize(self._dtype)
        return WeightView(self.quantized_weight, self._dtype)

    def forward(self, input: Tensor) -> Tensor:
        """The usual cases check their operands as part of a plan, and so only once."""
        buffers = buffers_of(self)
        is_rare = self._bound is not None or (self._layout is None) == (self._inputs is None)
        if is_rare or not isinstance(input, Tensor):
            features = self.out_features, self.in_features
            gemm.check(features, input, self.bias, buffers["_codes"])
        if self._bound is not None:
            input = input.clamp(-self._bound, self._bound)
        if self._layout is None and self._inputs is not None:
            return self._in_fp8(input, None, None)
        if (dtype := autocast_dtype(input)) is not None:
            checks.check_input("the input", input)
            input = input.to(dtype)
        if self._layout is None:
            weight = self.quantized_weight.dequantize(input.dtype)
            return gemm.dequantized_gemm(input, weight, self.bias)
        if self._inputs is not None:
            input = gemm.rounded_to_int8(input, buffers["_input_scale"])
        weights = buffers["_codes"], buffers["_scale"]
        return gemm.int_gemm(self._layout, input, self.bias, *weights)  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        return f"{torch.nn.Linear.extra_repr(self)}, {super().extra_repr()}"

    def _can_gate(self) -> bool:
        return self._layout is None and self._inputs is not None and self._bound is None

    def _can_fuse(self) -> bool:
        """Whether its `forward` does no more than `_method` says."""
        return self._bound is None and (self._layout is None) != (self._inputs is None)

    def _gated(self, gate: Tensor, up: Tensor, act: str | None) -> Tensor:
        """`self(act(gate) * up)`, with the gating fused into the cast to FP8."""
        checks.check_beside("up_proj's output", up, gate.shape, gate)
        return self._in_fp8(gate, up.to(gate.dtype), act)

    def _in_fp8(self, x: Tensor, up: Tensor | None, act: str | None) -> Tensor:
        held = buffers_of(self)
        options = self._method(), autocast_dtype(x), act
        parts = self.bias, held["_codes"], held["_scale"], held["_input_scale"]
        return gemm.fp8_gemm(options, x, up, *parts)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            refuse_write()
        super().__setattr__(name, value)
