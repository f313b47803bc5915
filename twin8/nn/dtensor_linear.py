"""A lone linear layer whose weight is a DTensor. It takes a DTensor and gives one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from twin8.common.tensor import ceil_div
from twin8.common.torch_compat import never_compiled
from twin8.distributed.collectives import Ranks
from twin8.distributed.dtensor import dtensors, from_local, is_distributed
from twin8.distributed.styles import ROWWISE, style_of
from twin8.nn import functions
from twin8.nn.operands import result_dtype
from twin8.nn.parallel import ParallelCasts, Sharding

Tensor = torch.Tensor


@never_compiled
def linear(layer: Any, x: Any) -> Any:
    """At most one axis of the mesh shards the weight. Each other one replicates it."""
    weight, api = layer.weight, dtensors()
    mesh = weight.device_mesh
    axis, dim = _sharded_axis(weight, x)
    others = [_of_tokens(each, x) for each in x.placements]
    of_weight = [api.Partial() if each.is_shard() else each for each in others]

    def placed(own: Any, rest: Sequence[Any] = others) -> list[Any]:
        return [own if i == axis else each for i, each in enumerate(rest)]

    features, whole, sharding = api.Shard(x.ndim - 1), api.Replicate(), None
    given = result = of_x = of_bias = whole
    if axis is not None:
        shared = _result_of(layer, x) if dim else others[axis]
        token_dim = shared.dim if shared.is_shard() else None
        sharding = Sharding(Ranks.of(mesh, axis), dim, token_dim, token_dim is not None)
        given, result = (features, shared) if dim else (shared, features)
        of_x = api.Partial() if given.is_replicate() else given
        of_bias = whole if dim else api.Shard(0)

    local = redistributed(x, placed(given)).to_local(grad_placements=placed(of_x))
    own_weight = weight.to_local(grad_placements=placed(api.Shard(dim), of_weight))
    if (bias := layer.bias) is not None:
        bias = redistributed(bias, placed(of_bias, [whole] * mesh.ndim))
        bias = bias.to_local(grad_placements=placed(of_bias, of_weight))

    def multiply(x: Tensor) -> Tensor:
        call = layer._call(x, own_weight, result_dtype(x, own_weight))
        call = call._replace(casts=ParallelCasts.of(call.casts, sharding))
        return functions.linear(x, own_weight, bias, call)

    y = _evenly(multiply, local, sharding, x.shape)
    return from_local(y, mesh, placed(result), (*x.shape[:-1], weight.shape[0]))


def redistributed(x: Any, placements: Sequence[Any]) -> Any:
    """To redistribute it as it is would also sum a partial gradient."""
    return x if x.placements == tuple(placements) else x.redistribute(placements=placements)


def padded(x: Tensor, dim: int, length: int) -> Tensor:
    """With tokens of zeros, since a collective needs as many from each rank."""
    missing = length - x.shape[dim]
    return F.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, missing)) if missing else x


def trimmed(x: Tensor, dim: int, length: int) -> Tensor:
    return x if x.shape[dim] == length else x.narrow(dim, 0, length)


def _evenly(
    multiply: Callable[[Tensor], Tensor], x: Tensor, sharding: Sharding | None, shape: Sequence[int]
) -> Tensor:
    if sharding is None or (dim := sharding.token_dim) is None:
        return multiply(x)
    ranks, length = sharding.ranks, shape[dim]
    most = ceil_div(length, ranks.size)
    if sharding.dim:
        return trimmed(multiply(padded(x, dim, most * ranks.size)), dim, len(ranks.share(length)))
    return trimmed(multiply(padded(x, dim, most)), dim, length)


def _sharded_axis(weight: Any, x: Any) -> tuple[int | None, int]:
    """Of the mesh, if there is one, and of the weight."""
    if not is_distributed(x) or x.device_mesh != weight.device_mesh:
        raise TypeError(
            "the weight is a DTensor during the call, so the input must be one on the same mesh. "
            "Under FSDP2, call the sharded module itself, and not its forward or a part of it."
        )
    sharded = [(i, each) for i, each in enumerate(weight.placements) if not each.is_replicate()]
    if len(sharded) > 1 or any(type(each) is not dtensors().Shard for _, each in sharded):
        raise NotImplementedError(
            f"twin8 does not support a weight with the placements {weight.placements}: it must be "
            "Shard(0) or Shard(1) along one axis of the mesh, and Replicate() along the others"
        )
    return (sharded[0][0], sharded[0][1].dim % 2) if sharded else (None, 0)


def _of_tokens(placement: Any, x: Any) -> Any:
    """Itself if it shares out tokens, and otherwise `Replicate`."""
    api = dtensors()
    is_of_tokens = type(placement) is api.Shard and placement.dim % x.ndim < x.ndim - 1
    return api.Shard(placement.dim % x.ndim) if is_of_tokens else api.Replicate()


def _result_of(layer: Any, x: Any) -> Any:
    """The layer sums its output itself, so that it can gather the gradient in FP8."""
    style = style_of(layer)
    return _of_tokens(style.result if style and style.kind == ROWWISE else None, x)
