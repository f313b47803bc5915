"""The stage of frozen linear layers. It has no backward pass."""

import math
from typing import Any

import torch

from twin8.nn.casts import PLAIN, Prologue
from twin8.nn.frozen import gemm, joining
from twin8.nn.fusion.context import Forward, Gathered
from twin8.nn.fusion.stages import Projection, joined_bias
from twin8.ops import checks
from twin8.ops.concatenate import concatenate
from twin8.ops.residual import add_residual

Tensor = torch.Tensor

# Up to here a GEMM's epilogue adds the residual stream. Its loads are not pipelined, so with more
# tokens they would take longer than a launch.
_FEW_TOKENS = 32


class FrozenProjection(Projection):
    def gather(self, into: Gathered) -> None:
        """Its operands are each GEMM's codes, scale, input scale and bias, then the adapters'."""
        layers = [into.modules[slot] for slot in self.layers]
        gemms, widths = joining.gemms_of(layers), tuple([each._shape[0] for each in layers])
        into.methods.append(tuple([each[0] for each in gemms]))
        into.widths.append(widths)
        for i, (_, *weight) in enumerate(gemms):
            own = slice(None) if len(gemms) == 1 else slice(i, i + 1)
            into.tensors += [*weight, joined_bias(layers[own], widths[own], into)]
        self._gather_adapters(into)

    def forward(self, f: Forward, x: Tensor, prologue: Prologue = PLAIN) -> tuple[Tensor, Any]:
        return self._multiply(f, x, prologue, None)

    def added_to(self, stream: Tensor, f: Forward, x: Tensor, prologue: Prologue) -> Any:
        return self._multiply(f, x, prologue, stream)[0]

    def _multiply(self, f: Forward, x: Tensor, prologue: Prologue, stream: Any) -> tuple[Any, Any]:
        (methods, widths), outputs = f.take_frozen(), []
        if stream is not None:
            checks.check_beside("the residual stream", stream, (*x.shape[:-1], sum(widths)), x)
        x, prologue, total = self._for_adapters(f, x, prologue)
        for method in methods:
            codes, scale, input_scale, bias = f.take(4)
            operand, its_total = method.operand(x, prologue, input_scale, f.dtype)
            total = its_total if total is None else total
            gemm.check_weight(method.layout or codes.shape, operand[0], bias, codes)
            if self.sharding:
                bias = self.sharding.own_bias(bias)
            elif bias is None and not self.adapters and _suits_epilogue(stream, f.dtype):
                bias, stream = stream, None
            outputs.append(method.multiply(operand, codes, scale, bias, f.dtype))
        y = outputs[0] if len(outputs) == 1 else concatenate(outputs)
        y = self.sharding.summed(y) if self.sharding and self.sharding.dim else y
        self._add_adapters(f, y, x, widths)
        return y if stream is None else add_residual(stream, y), total


def _suits_epilogue(stream: Any, dtype: torch.dtype) -> bool:
    if stream is None or stream.dtype != dtype:
        return False
    return bool(math.prod(stream.shape[:-1]) <= _FEW_TOKENS)
