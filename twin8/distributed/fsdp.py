"""Weights that FSDP2 gathers as FP8 bytes, through its extension hooks for tensor subclasses."""

from collections.abc import Sequence
from typing import Any, cast

import torch

from twin8.common.tensor import Block, ceil_div, scaling_of, unchecked
from twin8.common.torch_compat import (
    COPY_OPS,
    disabled_torch_function,
    is_fsdp_managed,
    local_part,
    make_wrapper_subclass,
    parameters_of,
    ranks_after_forward,
    tree_map_only,
    written_arguments,
)
from twin8.distributed.shard_cast import cast_shard

Tensor = torch.Tensor
aten = torch.ops.aten

BY_COLUMN: Block = (0, 1)

# What FSDP2 and nn.Module do to a parameter while they shard, move or copy it.
KEEP_THE_WRAPPER = {
    *(aten.detach, aten.alias, aten.view, aten.as_strided, aten.slice, aten.narrow),
    *(aten.split, aten.split_with_sizes, aten.chunk),
    *(aten.clone, aten.to, *COPY_OPS, aten.empty_like, aten.new_zeros),
}


def wrapper(cls: Any, inner: Tensor, dtype: torch.dtype) -> Any:
    layout = inner.shape, inner.stride(), inner.storage_offset()
    # PyTorch ties a view to its base's version counter, which an inference tensor lacks.
    with torch.inference_mode(inner.is_inference()):
        return make_wrapper_subclass(cls, *layout, dtype=dtype, device=inner.device)


class ShardedWeight(Tensor):
    """A weight, or a rank's part of it, in full precision. Every op sees the plain tensor."""

    plain: Tensor
    __torch_function__ = disabled_torch_function

    def __new__(cls, plain: Tensor) -> "ShardedWeight":
        self: ShardedWeight = wrapper(cls, plain, plain.dtype)
        self.plain = plain
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda weight: weight.plain, (args, kwargs or {}))
        results = func(*args, **kwargs)
        if func.overloadpacket in KEEP_THE_WRAPPER:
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
    ) -> tuple[tuple[Tensor], tuple[Any, ...]]:
        """The bytes are those that the layer would get by quantizing the gathered weight.

        They are the only input, since FSDP2 takes no second one from an uneven or a lone shard.
        """
        group = mesh.get_group(mesh.ndim - 1)
        check_resharding(ranks_after_forward(), group.size(), "fp8_all_gather")
        shard, block = self.plain.to(policy.param_dtype or self.dtype), module._stored_block()
        if block == BY_COLUMN:
            codes, scale = map(torch.t, cast_shard(shard.t(), whole[::-1], block[::-1], group))
        else:
            codes, scale = cast_shard(shard, whole, block, group)
        sent = padded_shard(codes.view(torch.uint8), whole, group.size())  # gloo takes no FP8
        return (sent,), (scale, codes.dtype, block, whole)

    def fsdp_post_all_gather(
        self,
        gathered: Sequence[Tensor],
        metadata: tuple[Any, ...],
        dtype: torch.dtype,
        *,
        out: Tensor | None = None,
    ) -> "tuple[Tensor, Sequence[Tensor]] | None":
        scale, fp8, block, whole = metadata
        if scale.is_cuda:  # it was made on FSDP's own stream
            scale.record_stream(torch.cuda.current_stream(scale.device))
        if out is None:
            codes = gathered[0].view(-1)[: whole.numel()].view(whole).view(fp8)
            return GatheredWeight(codes, scale, dtype, block), gathered
        cast(GatheredWeight, local_part(out)).scale = scale  # its bytes have arrived in place
        return None


class GatheredWeight(Tensor):
    """A whole weight in FP8. A layer takes its bytes, and any other op sees its real values."""

    codes: Tensor
    scale: Tensor
    block: Block
    __torch_function__ = disabled_torch_function

    def __new__(
        cls, codes: Tensor, scale: Tensor, dtype: torch.dtype, block: Block = ()
    ) -> "GatheredWeight":
        self: GatheredWeight = wrapper(cls, codes, dtype)
        self.codes, self.scale, self.block = codes, scale, block
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is aten.t.default:
            (weight,) = args
            return cls(weight.codes.t(), weight.scale.t(), weight.dtype, weight.block[::-1])
        if func.overloadpacket in (aten.detach, aten.alias, aten.as_strided, aten.view):
            weight, *rest = args
            codes = func(weight.codes, *rest, **kwargs or {})
            if _layout(codes) == _layout(weight.codes):
                return cls(codes, weight.scale, weight.dtype, weight.block)
        if any(isinstance(each, cls) for each in written_arguments(func, args, kwargs or {})):
            raise RuntimeError("a weight gathered in FP8 is read-only; reshard the model first")
        args, kwargs = tree_map_only(cls, cls._real, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _real(self) -> Tensor:
        if self.block == BY_COLUMN:
            return unchecked(self.codes.t(), self.scale.t(), "row").dequantize(self.dtype).t()
        return unchecked(self.codes, self.scale, scaling_of(self.block)).dequantize(self.dtype)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[torch.dtype, Block]]:
        return ["codes", "scale"], (self.dtype, self.block)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], rest: tuple[torch.dtype, Block], *_: object
    ) -> "GatheredWeight":
        return GatheredWeight(inner["codes"], inner["scale"], *rest)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight({list(self.shape)}, {self.dtype})"


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    """The stride of a dimension of one element has no meaning."""
    strides = [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return tensor.shape, strides, tensor.storage_offset(), tensor.dtype


def padded_shard(shard: Tensor, whole: torch.Size, ranks: int) -> Tensor:
    """As FSDP2 gathers it. Only a shard of the first dimension can be short."""
    missing = ceil_div(whole[0], ranks) - len(shard)
    if missing <= 0:
        return shard.contiguous()
    return torch.cat([shard, shard.new_zeros(missing, *shard.shape[1:])])


def check_resharding(after_forward: int | None, ranks: int, what: str) -> None:
    if after_forward not in (None, ranks):
        raise NotImplementedError(
            f"{what} cannot be combined with reshard_after_forward={after_forward}, since FSDP2 "
            "gathers no custom format from a smaller group; pass True or False, or use HSDP"
        )


def check_fp8_all_gather(model: torch.nn.Module, names: Sequence[str]) -> None:
    for name in names:
        if parameters_of(layer := model.get_submodule(name)).get("weight") is None:
            raise ValueError(f"fp8_all_gather needs the weight of {name} to be a parameter")
        if is_fsdp_managed(layer):
            raise ValueError(f"fp8_all_gather must come before fully_shard, but {name} is sharded")


def is_wrapped(weight: Tensor) -> bool:
    return isinstance(local_part(weight), ShardedWeight)


def wrapped(weight: Tensor) -> Tensor:
    local = local_part(weight)
    return weight if is_wrapped(weight) else with_local_part(weight, ShardedWeight(local.detach()))


def unwrapped(weight: Tensor) -> Tensor:
    """It shares the weight's memory, as the entries of a state_dict do."""
    local = local_part(weight)
    return with_local_part(weight, local.plain) if isinstance(local, ShardedWeight) else weight


def with_local_part(weight: Any, local: Tensor) -> Tensor:
    if local_part(weight) is weight:
        return local
    whole = {"shape": weight.shape, "stride": weight.stride()}
    return cast(Tensor, weight.from_local(local, weight.device_mesh, weight.placements, **whole))
