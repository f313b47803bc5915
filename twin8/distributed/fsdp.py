"""Weights that FSDP2 gathers as FP8 bytes, through its extension hooks for tensor subclasses."""

from collections.abc import Sequence
from typing import Any, cast

import torch

from twin8.common.formats import LEAST_AMAX, resolve_format
from twin8.common.tensor import ceil_div, unchecked
from twin8.common.torch_compat import (
    COPY_OPS,
    disabled_torch_function,
    local_part,
    make_wrapper_subclass,
    tree_map_only,
    written_arguments,
)
from twin8.distributed.ranks import reduce_amaxes
from twin8.ops.cast.api import quantize

Tensor = torch.Tensor
aten = torch.ops.aten

# What FSDP2 and nn.Module do to a parameter while they shard, move or copy it.
_KEEP_THE_WRAPPER = {
    *(aten.detach, aten.alias, aten.view, aten.as_strided, aten.slice, aten.narrow),
    *(aten.split, aten.split_with_sizes, aten.chunk),
    *(aten.clone, aten.to, *COPY_OPS, aten.empty_like, aten.new_zeros),
}


def _wrapper(cls: Any, inner: Tensor, dtype: torch.dtype) -> Any:
    layout = inner.shape, inner.stride(), inner.storage_offset()
    return make_wrapper_subclass(cls, *layout, dtype=dtype, device=inner.device)


class ShardedWeight(Tensor):
    """A weight, or a rank's part of it, in full precision. Every op sees the plain tensor."""

    plain: Tensor
    __torch_function__ = disabled_torch_function

    def __new__(cls, plain: Tensor) -> "ShardedWeight":
        self: ShardedWeight = _wrapper(cls, plain, plain.dtype)
        self.plain = plain
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda weight: weight.plain, (args, kwargs or {}))
        results = func(*args, **kwargs)
        if func.overloadpacket in _KEEP_THE_WRAPPER:
            return tree_map_only(Tensor, cls, results)
        return results

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["plain"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: object) -> "ShardedWeight":
        return ShardedWeight(inner["plain"])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedWeight({self.plain})"

    def fsdp_pre_all_gather(
        self, mesh: Any, whole: torch.Size, strides: Any, module: Any, policy: Any
    ) -> tuple[tuple[Tensor], tuple[Tensor, torch.dtype]]:
        """The bytes are those that the layer would get by quantizing the gathered weight."""
        shard = self.plain.to(policy.param_dtype or self.dtype)
        amax = shard.new_zeros(1, dtype=torch.float32)
        if shard.numel():
            amax.copy_(torch.linalg.vector_norm(shard, torch.inf))
        reduce_amaxes(amax, mesh.get_group(mesh.ndim - 1))
        largest = amax.new_full((), resolve_format("e4m3", False).max)
        q = quantize(shard, scale=amax.clamp(min=LEAST_AMAX) / largest)
        codes = q.data.view(torch.uint8)  # gloo takes no FP8 dtype
        missing_rows = ceil_div(whole[0], mesh.size(mesh.ndim - 1)) - len(codes)
        if missing_rows > 0:
            codes = torch.nn.functional.pad(codes, (0, 0, 0, missing_rows))
        return (codes,), (q.scale, q.dtype)

    def fsdp_post_all_gather(
        self,
        gathered: Sequence[Tensor],
        metadata: tuple[Tensor, torch.dtype],
        dtype: torch.dtype,
        *,
        out: "GatheredWeight | None" = None,
    ) -> "tuple[GatheredWeight, Sequence[Tensor]] | None":
        scale, fp8 = metadata
        if scale.is_cuda:  # it was made on FSDP's own stream
            scale.record_stream(torch.cuda.current_stream(scale.device))
        if out is None:
            return GatheredWeight(gathered[0].view(fp8), scale, dtype), gathered
        out.scale = scale  # its bytes have arrived in place
        return None


class GatheredWeight(Tensor):
    """A whole weight in FP8. A layer takes its bytes, and any other op sees its real values."""

    codes: Tensor
    scale: Tensor
    __torch_function__ = disabled_torch_function

    def __new__(cls, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> "GatheredWeight":
        self: GatheredWeight = _wrapper(cls, codes, dtype)
        self.codes, self.scale = codes, scale
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func.overloadpacket in (aten.detach, aten.alias, aten.as_strided, aten.t):
            weight, *rest = args
            return cls(func(weight.codes, *rest, **kwargs or {}), weight.scale, weight.dtype)
        if any(isinstance(each, cls) for each in written_arguments(func, args, kwargs or {})):
            raise RuntimeError("a weight gathered in FP8 is read-only; reshard the model first")
        args, kwargs = tree_map_only(cls, cls._real, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _real(self) -> Tensor:
        return unchecked(self.codes, self.scale, "tensor").dequantize(self.dtype)

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["codes", "scale"], self.dtype

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], dtype: torch.dtype, *_: object
    ) -> "GatheredWeight":
        return GatheredWeight(inner["codes"], inner["scale"], dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight({list(self.shape)}, {self.dtype})"


def is_wrapped(weight: Tensor) -> bool:
    return isinstance(local_part(weight), ShardedWeight)


def wrapped(weight: Tensor) -> Tensor:
    local = local_part(weight)
    return weight if is_wrapped(weight) else _with_local_part(weight, ShardedWeight(local.detach()))


def unwrapped(weight: Tensor) -> Tensor:
    """It shares the weight's memory, as the entries of a state_dict do."""
    local = local_part(weight)
    return _with_local_part(weight, local.plain) if isinstance(local, ShardedWeight) else weight


def _with_local_part(weight: Any, local: Tensor) -> Tensor:
    if local_part(weight) is weight:
        return local
    whole = {"shape": weight.shape, "stride": weight.stride()}
    return cast(Tensor, weight.from_local(local, weight.device_mesh, weight.placements, **whole))
