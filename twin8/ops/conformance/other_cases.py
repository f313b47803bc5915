"""Cases for the kernels that are not casts."""

from typing import NamedTuple

import torch

from twin8.backends.launcher import Device
from twin8.common.target import Target
from twin8.common.tensor import Block, scale_shape
from twin8.ops.conformance.cast_cases import RAGGED, noise
from twin8.ops.conformance.compare import Outputs
from twin8.ops.dequantize_launch import PreparedDequantize
from twin8.ops.reference import cast as reference
from twin8.ops.reference.scaling import update_scales
from twin8.ops.scaling_launch import launch_updates
from twin8.ops.transpose_launch import PreparedTranspose


class DequantizeCase(NamedTuple):
    fp8: torch.dtype
    block: Block
    dtype: torch.dtype

    @property
    def family(self) -> str:
        return "dequantize"

    @property
    def exact(self) -> bool:
        return True

    def outputs(self, device: Device | None, target: Target, where: torch.device) -> Outputs:
        every_code = torch.arange(RAGGED[0] * RAGGED[1], device=where) % 256
        data = every_code.to(torch.uint8).view(RAGGED).view(self.fp8)
        scale = noise(*scale_shape(RAGGED, self.block), seed=8).abs().to(where)
        if device is None:
            return {"real": reference.dequantize(data, scale, self.block, self.dtype)}
        return {
            "real": PreparedDequantize(device, data, scale, self.block, self.dtype)(data, scale)
        }


class TransposeCase(NamedTuple):
    shape: tuple[int, int]

    @property
    def family(self) -> str:
        return "transpose"

    @property
    def exact(self) -> bool:
        return True

    def outputs(self, device: Device | None, target: Target, where: torch.device) -> Outputs:
        codes = noise(*self.shape, seed=8).to(where, torch.float8_e5m2)
        return {"qt": codes.T if device is None else PreparedTranspose(device, *self.shape)(codes)}


class UpdateCase(NamedTuple):
    states: int = 6

    @property
    def family(self) -> str:
        return "update_scales"

    @property
    def exact(self) -> bool:
        return True

    def outputs(self, device: Device | None, target: Target, where: torch.device) -> Outputs:
        numbers = noise(2, self.states, seed=8).abs()
        numbers[1, :3] = numbers.new_tensor([0, torch.inf, torch.nan])
        scales, amaxes = numbers.to(where)
        lengths = [(1, 700, 16)[i % 3] for i in range(self.states)]
        histories = noise(sum(lengths), seed=9).abs().to(where)
        divisors = [448.0 / 2 ** (i % 4) for i in range(self.states)]
        states = list(scales), list(amaxes), list(histories.split(lengths)), divisors, None
        if device is None:
            update_scales(*states)
        else:
            launch_updates(device, *states)
        return {"scale": scales, "amax": amaxes, "history": histories}
