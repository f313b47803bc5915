"""A frozen module's buffers as one vector of bytes, which is the parameter that FSDP2 shards."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from twin8.common.torch_compat import local_part
from twin8.distributed.packed import Elsewhere, ShardedBytes

Tensor = torch.Tensor

PACKED = "_packed"  # the parameter's name. No state_dict holds it, since its layout is private

_ALIGNMENT = 16  # in bytes, which kernels need of their operands


class _Field(NamedTuple):
    name: str
    shape: torch.Size
    dtype: torch.dtype
    start: int


class Packing(NamedTuple):
    meaning: object  # all that the bytes depend on, besides their shapes and dtypes
    fields: tuple[_Field, ...]

    def buffers(self, packed: Tensor) -> dict[str, Tensor]:
        """Views of the whole parameter or, for a sharded one, tensors that refuse to be read."""
        if local_part(packed) is not packed:
            return {f.name: Elsewhere(f.shape, f.dtype, packed.device) for f in self.fields}
        whole = packed.plain if isinstance(packed, ShardedBytes) else packed.detach()
        return {
            name: whole.narrow(0, start, shape.numel() * dtype.itemsize).view(dtype).view(shape)
            for name, shape, dtype, start in self.fields
        }


def pack(buffers: Mapping[str, Tensor], meaning: object) -> tuple[Packing, Tensor]:
    fields, parts = list[_Field](), list[Tensor]()
    for name, each in buffers.items():
        fields.append(_Field(name, each.shape, each.dtype, sum(map(len, parts))))
        parts.append(each.reshape(-1).view(torch.uint8))
        parts.append(parts[-1].new_zeros(-each.nbytes % _ALIGNMENT))
    return Packing(meaning, tuple(fields)), torch.cat(parts)
