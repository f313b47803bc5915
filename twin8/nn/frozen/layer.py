"""`FrozenLinear`."""

from typing import Any

import torch

from twin8.common.torch_compat import buffers_of, local_part, never_compiled
from twin8.distributed.dtensor import is_distributed
from twin8.distributed.styles import style_of, wrapped_forward
from twin8.nn.frozen import gemm
from twin8.nn.frozen.sharding import FrozenShard
from twin8.nn.frozen.stored import Quantized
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

    _shard: FrozenShard | None = None  # under tensor parallelism, the part that it holds

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("make frozen layers by twin8.freeze() or twin8.load()")

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The real values in the model's dtype, read-only. Each op on it dequantizes again."""
        if torch.compiler.is_compiling():
            real = self.quantized_weight.dequantize(self._dtype)
        else:
            real = WeightView(self.quantized_weight, self._dtype)
        return self._shard.distributed(real) if self._shard else real

    @property
    def _shape(self) -> tuple[int, int]:
        """Of what this rank holds."""
        return self._shard.own_shape() if self._shard else (self.out_features, self.in_features)

    def forward(self, input: Tensor) -> Tensor:
        if self._shard and (is_distributed(input) or not self._shard.takes_local):
            return self._distributed(input)  # type: ignore[no-any-return]
        return self._multiply(input, self.bias)

    @never_compiled
    def _distributed(self, x: Tensor) -> Any:
        assert self._shard is not None
        return self._shard.linear(self._multiply, x, self.bias)

    def _multiply(self, input: Tensor, bias: Tensor | None) -> Tensor:
        """The usual cases check their operands as part of a plan, and so only once."""
        buffers = buffers_of(self)
        is_rare = self._bound is not None or (self._layout is None) == (self._inputs is None)
        if is_rare or not isinstance(input, Tensor):
            gemm.check(self._shape, input, bias, buffers["_codes"])
        if self._bound is not None:
            input = input.clamp(-self._bound, self._bound)
        if self._layout is None and self._inputs is not None:
            return self._in_fp8(input, None, None, bias)
        if (dtype := autocast_dtype(input)) is not None:
            checks.check_input("the input", input)
            input = input.to(dtype)
        if self._layout is None:
            weight = self.quantized_weight.dequantize(input.dtype)
            return gemm.dequantized_gemm(input, weight, bias)
        if self._inputs is not None:
            input = gemm.rounded_to_int8(input, buffers["_input_scale"])
        weights = buffers["_codes"], buffers["_scale"]
        return gemm.int_gemm(self._layout, input, bias, *weights)  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        return f"{torch.nn.Linear.extra_repr(self)}, {super().extra_repr()}"

    def _method(self) -> gemm.Method:
        method, shard = super()._method(), self._shard
        return method._replace(group=shard.ranks.group) if shard and shard.dim else method

    def _can_gate(self) -> bool:
        return self._layout is None and self._inputs is not None and self._bound is None

    def _can_fuse(self) -> bool:
        """Whether its `forward` does no more than `_method` says."""
        return self._bound is None and (self._layout is None) != (self._inputs is None)

    def _gated(self, gate: Tensor, up: Tensor, act: str | None) -> Tensor:
        """`self(act(gate) * up)`, with the gating fused into the cast to FP8."""
        checks.check_beside("up_proj's output", up, gate.shape, gate)
        return self._in_fp8(gate, up.to(gate.dtype), act, self.bias)

    def _in_fp8(self, x: Tensor, up: Tensor | None, act: str | None, bias: Tensor | None) -> Tensor:
        held = buffers_of(self)
        options = self._method(), autocast_dtype(x), act
        parts = bias, held["_codes"], held["_scale"], held["_input_scale"]
        return gemm.fp8_gemm(options, x, up, *parts)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            refuse_write()
        super().__setattr__(name, value)
        if name == "forward" and wrapped_forward(self):
            self._follow_style()

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        """RowwiseParallel offers a shard of the real values. The layer cuts its codes instead."""
        if not (name == "weight" and is_distributed(param)):
            super().register_parameter(name, param)

    def register_forward_hook(self, hook: Any, **options: Any) -> Any:
        """This is the last step of `parallelize_module`, which has replicated the buffers."""
        handle, buffers = super().register_forward_hook(hook, **options), buffers_of(self)
        if is_distributed(buffers["_codes"]):
            buffers.update({name: local_part(each) for name, each in buffers.items()})
            self._follow_style()
        return handle

    def _follow_style(self) -> None:
        """Keeps only this rank's part of the weight."""
        if self._is_split() or self._packing:
            raise NotImplementedError("this frozen layer is already sharded")
        shard = FrozenShard.of(style_of(self), self._shape)
        part, self._shard = shard.part(self.quantized_weight), shard
        self._hold(part, buffers_of(self)["_input_scale"])

    def _is_split(self) -> bool:
        return self._shard is not None

    def _hold(self, weight: Quantized, input_scale: Tensor | None) -> None:
        """`in_features` and `out_features` stay those of the whole, as in a sharded Linear."""
        if self._shard and weight.shape == self._shard.shape:
            weight = self._shard.part(weight)
        super()._hold(weight, input_scale)
        if self._shard:
            self.out_features, self.in_features = self._shard.shape

    def _stored(self) -> dict[str, Tensor]:
        if self._shard:
            raise NotImplementedError(
                "a frozen layer has no state_dict under tensor parallelism, since it holds only "
                "this rank's part; save the model before it is sharded"
            )
        return super()._stored()
