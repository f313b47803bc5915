"""Bytes that FSDP2 shards and gathers as they are, and what stands in for them in between."""

from collections.abc import Sequence
from typing import Any

import torch

from twin8.common.torch_compat import (
    COPY_OPS,
    disabled_torch_function,
    local_part,
    make_wrapper_subclass,
    ranks_after_forward,
    tree_map_only,
)
from twin8.distributed.dtensor import dtensors
from twin8.distributed.fsdp import (
    KEEP_THE_WRAPPER,
    check_resharding,
    padded_shard,
    with_local_part,
    wrapper,
)

Tensor = torch.Tensor
aten = torch.ops.aten


class ShardedBytes(Tensor):
    """A vector of bytes that gives itself out as floats. A cast changes only that label.

    PyTorch 2.11 shards no integer parameter, and a mixed-precision policy would round real floats.
    """

    plain: Tensor
    __torch_function__ = disabled_torch_function

    def __new__(cls, plain: Tensor, dtype: torch.dtype) -> "ShardedBytes":
        self: ShardedBytes = wrapper(cls, plain, dtype)
        self.plain = plain
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func.overloadpacket is aten.to:  # only inference mode leaves it whole
            return func.decompose(*args, **kwargs or {})
        own = args[0]
        args, kwargs = tree_map_only(cls, lambda each: each.plain, (args, kwargs or {}))
        if func.overloadpacket not in KEEP_THE_WRAPPER:
            return func(*args, **kwargs)
        dtype = kwargs.pop("dtype", None) or own.dtype
        return tree_map_only(Tensor, lambda plain: cls(plain, dtype), func(*args, **kwargs))

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["plain"], self.dtype

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], dtype: torch.dtype, *_: object
    ) -> "ShardedBytes":
        return ShardedBytes(inner["plain"], dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedBytes({self.plain})"

    def fsdp_pre_all_gather(
        self, mesh: Any, whole: torch.Size, strides: Any, module: Any, policy: Any
    ) -> tuple[tuple[Tensor], None]:
        ranks = mesh.size(mesh.ndim - 1)
        check_resharding(ranks_after_forward(), ranks, "a frozen layer")
        return (padded_shard(self.plain, whole, ranks),), None

    def fsdp_post_all_gather(
        self, gathered: Sequence[Tensor], metadata: None, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, Sequence[Tensor]] | None:
        return (gathered[0], gathered) if out is None else None


def gathered_bytes(parameter: Any) -> Tensor:
    """Of a sharded parameter. Every rank must make the call."""
    own: Any = with_local_part(parameter, local_part(parameter).plain)  # type: ignore[attr-defined]
    return own.full_tensor()  # type: ignore[no-any-return]


def sharded_like(parameter: Any, whole: Tensor) -> Tensor:
    """From bytes that every rank has."""
    layout = parameter.device_mesh, parameter.placements
    own = dtensors().distribute_tensor(whole, *layout, src_data_rank=None).to_local()
    return with_local_part(parameter, ShardedBytes(own.clone(), parameter.dtype))


class Elsewhere(Tensor):
    """A tensor that is not gathered now. It has a shape and a device, and reading it raises."""

    __torch_function__ = disabled_torch_function

    def __new__(cls, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> "Elsewhere":
        with torch.inference_mode(False):  # or it could be no other's view
            self: Elsewhere = make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        own, kwargs = args[0], kwargs or {}
        if func in (aten.detach.default, aten.alias.default):
            return cls(own.shape, own.dtype, own.device)
        if func is aten.view.dtype and args[1].itemsize == own.itemsize:
            return cls(own.shape, args[1], own.device)
        if func.overloadpacket in COPY_OPS:
            device = kwargs.get("device") or own.device
            return cls(own.shape, kwargs.get("dtype") or own.dtype, device)
        raise sharded_error()

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise sharded_error()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Elsewhere({list(self.shape)}, {self.dtype})"


def sharded_error() -> RuntimeError:
    return RuntimeError(
        "this frozen weight is sharded by fully_shard, and is whole only while the module that was "
        "sharded runs; pickle or merge frozen weights in a model that is not sharded"
    )
