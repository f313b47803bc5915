"""Cases for attention."""

from typing import NamedTuple

import torch

from twin8.backends.launcher import Device
from twin8.common.target import Target
from twin8.ops.attention import launch, tiles
from twin8.ops.attention.problem import Operands, Options, Result
from twin8.ops.conformance.cast_cases import noise
from twin8.ops.conformance.compare import Outputs
from twin8.ops.reference import attention as reference

_ROWS, _KEYS = 150, 600  # five steps: more than Hopper has stages


class TilesCase(NamedTuple):
    """To FP8 and back. k has a delayed scale, and v one that has seen no maximum."""

    head_size: int
    dtype: torch.dtype

    @property
    def family(self) -> str:
        return "attention's casts"

    @property
    def exact(self) -> bool:
        return True

    def outputs(self, device: Device | None, target: Target, where: torch.device) -> Outputs:
        shapes = (2, _ROWS, 2, self.head_size), *[(2, 131, 1, self.head_size)] * 2
        real = [
            noise(*s, seed=i).to(where, self.dtype).transpose(1, 2) for i, s in enumerate(shapes)
        ]
        scale, seen, unseen = torch.tensor([[0.3], [1.0], [0.0]], dtype=torch.float32, device=where)
        states = None, None, scale, seen, scale, unseen
        if device is None:
            operands = reference.rounded(real, launch.encoding_of(target), states)
        else:
            operands = Operands.of(launch.PreparedRound(device, real)(real, states))
        outputs: dict[str, torch.Tensor] = {}
        for name, x, rounded in zip("qkv", real, operands, strict=True):
            if device is None:
                values = reference.values(rounded, name == "v", x.shape[2], self.dtype)
            else:
                values = launch.PreparedValues(device, x.shape, x.dtype, True, name == "v")(rounded)
            outputs |= {name: rounded.codes, f"{name}'s terms": rounded.terms}
            outputs[f"{name}'s values"] = values
        return outputs


class AttentionCase(NamedTuple):
    kernels: str
    head_size: int
    dtype: torch.dtype
    shift: int = _KEYS
    merges: bool = False

    @property
    def family(self) -> str:
        return f"attention, {self.kernels}"

    @property
    def exact(self) -> bool:
        return False

    def outputs(self, device: Device | None, target: Target, where: torch.device) -> Outputs:
        seeded = torch.Generator().manual_seed(0)

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=seeded, dtype=torch.float32, device="cpu")

        q, (k, v) = normal(1, 2, _ROWS, self.head_size), normal(2, 1, 1, _KEYS, self.head_size)
        ramp = torch.linspace(0.5, 1.5, _KEYS, dtype=torch.float32, device="cpu")[:, None]
        rounded = reference.rounded((q, k * ramp, v / ramp), launch.encoding_of(target), [None] * 6)
        operands = Operands.of([each.to(where) for each in rounded.tensors()])
        options = Options(_ROWS, _KEYS, self.shift, self.head_size**-0.5, self.dtype, True)
        earlier = None
        if self.merges:
            out = tiles.laid_out(normal(*q.shape).to(where), torch.float32, True)
            earlier = Result(out, (4 + normal(*q.shape[:3])).to(where))
        if device is None:
            out, lse = reference.attend(operands, options, earlier)
        else:
            attend = launch.PreparedAttention(device, self.kernels, operands, options)
            out, lse = attend(operands, earlier)
        return {"attention": out.to(self.dtype), "lse": lse}
