"""Cases for integer weights."""

from typing import NamedTuple

import torch

from twin8.backends.launcher import Device
from twin8.common.target import Target
from twin8.ops.conformance.cast_cases import noise
from twin8.ops.conformance.compare import Outputs
from twin8.ops.gemm import launch
from twin8.ops.gemm.kernel import Kernel
from twin8.ops.gemm.problem import Tensors, int_options, problem_of
from twin8.ops.ints import packing
from twin8.ops.ints.dequantize_launch import PreparedDequantize
from twin8.ops.reference import ints, linear

_ROWS, _CHANNELS, _DEPTH = 69, 200, 584  # five steps: unsplit, Hopper takes four at a time


class IntCase(NamedTuple):
    """A product or, without a kernel, the real values."""

    bits: int
    group: int
    has_zeros: int
    kernel: Kernel | None = None
    dtype: torch.dtype = torch.bfloat16
    out_dtype: torch.dtype = torch.bfloat16
    act: str | None = None
    bias_dtype: torch.dtype | None = None

    @classmethod
    def like(cls, layout: packing.Layout) -> "IntCase":
        return cls(layout.bits, layout.group, layout.has_zeros)

    @property
    def family(self) -> str:
        return f"integer linear, {self.kernel.family}" if self.kernel else "integer dequantize"

    @property
    def exact(self) -> bool:
        return self.kernel is None

    def outputs(self, device: Device | None, target: Target, where: torch.device) -> Outputs:
        layout = packing.Layout(_CHANNELS, _DEPTH, *self[:3], target.wave)
        blocks, scales = (each.to(where) for each in _weight(layout))
        scale = None if self.group else scales[:, 0].contiguous()
        if self.kernel is None:
            if device is None:
                return {"real": ints.dequantize(blocks, scale, layout).to(self.out_dtype)}
            return {"real": PreparedDequantize(device, layout, self.out_dtype)(blocks, scale)}

        x = noise(_ROWS, _DEPTH, seed=1).to(where, self.dtype)
        bias = noise(_CHANNELS, seed=3).to(where, self.bias_dtype) if self.bias_dtype else None
        tensors = Tensors(x, None, blocks, scale, bias)  # type: ignore[arg-type]
        options = int_options(layout, self.act, self.out_dtype)
        if device is None:
            return {"product": linear.linear(tensors, options)}
        gemm = launch.prepare(device, problem_of(tensors, options), self.kernel, (_ROWS, _CHANNELS))
        return {"product": gemm(tensors)}


def _weight(layout: packing.Layout) -> tuple[torch.Tensor, torch.Tensor]:
    seeded = torch.Generator().manual_seed(2)

    def codes(cols: int) -> torch.Tensor:
        extent = -layout.bias, layout.bias, (_CHANNELS, cols)
        return torch.randint(*extent, generator=seeded, dtype=torch.int8, device="cpu")

    scale = (0.2 + noise(_CHANNELS, layout.groups, seed=4).abs()) / layout.bias / 16
    blocks, zero = scale.new_empty(layout.shape, dtype=torch.uint8), codes(layout.groups)
    packing.pack(codes(_DEPTH), scale, zero if layout.has_zeros else None, layout, blocks)
    return blocks, scale
