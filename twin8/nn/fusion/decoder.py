"""One call of a fused decoder layer."""

from collections.abc import Mapping
from typing import Any

import torch

from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.common.torch_compat import local_part
from twin8.nn.dtensor_linear import trimmed
from twin8.nn.frozen.layer import FrozenLinear
from twin8.nn.fusion import blocks
from twin8.nn.fusion.decoding import DecodeCache, DecodeStep
from twin8.nn.fusion.patterns import Argument, DecoderLayer
from twin8.nn.fusion.stream import Stream
from twin8.nn.operands import autocast_dtype, result_dtype

Tensor = torch.Tensor


def infers(layers: list[Any], x: Any) -> bool:
    """Whether they are all frozen in ways that can be fused, and no gradient is wanted.

    Reentrant checkpointing's first pass has no gradients, but must equal its second. Its x tells.
    """
    if torch.is_grad_enabled() or not _is_plain(x) or x.requires_grad:
        return False
    is_wide = x.is_cuda and (autocast_dtype(x) or x.dtype) == torch.float32
    for layer in layers:
        if type(layer) is not FrozenLinear or not layer._can_fuse() or (is_wide and layer._layout):
            return False  # no integer kernel takes fp32
    return True


def run_layer(layer: DecoderLayer, objects: Mapping[int, Any], arguments: list[Any]) -> Any:
    """It gives None, and has done nothing, if the arguments are not as the stages need them."""
    x, angles = arguments[layer.x], [_given(each, arguments) for each in layer.angles]
    sharding = layer.after.out.sharding or (layer.after.mlp and layer.after.mlp.down.sharding)
    if not sharding:
        return _run(layer, objects, arguments, angles, None)
    _check_heads(layer, objects)
    length = angles[0].shape[1] if _is_plain(angles[0]) and angles[0].ndim == 3 else None
    if (stream := Stream.of(sharding, x, length)) is None:
        return None
    y = _run(layer, objects, arguments, angles, stream)
    return None if y is None else stream.left(y, getattr(x, "device_mesh", None))


def _check_heads(layer: DecoderLayer, objects: Mapping[int, Any]) -> None:
    (slots, _, sharding), size = layer.before.qkv, layer.before.head_dim
    for heads in (objects[slot].out_features // size for slot in slots):
        if sharding and heads % sharding.ranks.size:
            raise ValueError(
                f"tensor parallelism cannot share {heads} heads among {sharding.ranks.size} ranks"
            )


def _run(
    layer: DecoderLayer,
    objects: Mapping[int, Any],
    arguments: list[Any],
    angles: list[Any],
    stream: Stream | None,
) -> Any:
    x = whole = stream.entered() if stream else arguments[layer.x]
    if not (_is_plain(x) and x.ndim == 3):
        return None
    if stream and stream.sharding.token_dim:  # attention reads only the sizes of its input
        whole = x.new_empty(()).expand(x.shape[0], stream.length, x.shape[2])
    if not _suit(angles, whole, layer.before.head_dim):
        return None
    first = objects[layer.before.qkv.layers[0]]
    is_frozen = type(first) is FrozenLinear
    own_dtype, autocast = first._dtype if is_frozen else first.weight.dtype, autocast_dtype(x)
    if x.dtype != own_dtype and autocast is None:
        return None  # the model's own norm may cast to the weights' dtype
    dtype = (
        (autocast or x.dtype)
        if is_frozen
        else result_dtype(x, local_part(first.weight) if stream else first.weight)
    )
    last_norms = layer.after.after_out, layer.after.norm if layer.moe else layer.after.after_mlp
    branches = dtype, *(norm.weight(objects).dtype for norm in last_norms if norm)
    if x.dtype != torch.float32 and any(each != x.dtype for each in branches):
        return None  # the residual stream might change its dtype
    if layer.cached and isinstance(cache := arguments[layer.cached.cache], DecodeCache):
        scores, tensors = cache.operands(layer.cached.call(arguments, objects), dtype)
        step = DecodeStep(layer.before, scores, layer.after)
        return _ended(layer, objects, *blocks.apply(step, objects, dtype, x, *angles, *tensors))
    if stream:
        arguments = [whole if i == layer.x else each for i, each in enumerate(arguments)]
        angles = [*map(stream.padded_whole, angles)]
    x, *heads = blocks.apply(layer.before, objects, dtype, x, *angles)
    heads = [trimmed(each, 2, whole.shape[1]) for each in heads] if stream else heads
    attended = layer.attention.run([*arguments, *heads], objects)
    attended = stream.padded_whole(attended) if stream else attended
    attended = attended.to(dtype) if is_frozen else attended  # an integer GEMM has no cast
    return _ended(layer, objects, *blocks.apply(layer.after, objects, dtype, x, attended))


def _ended(layer: DecoderLayer, objects: Mapping[int, Any], stream: Tensor, *normed: Tensor) -> Any:
    if layer.moe is None:
        return stream
    branch = objects[layer.moe.module](*normed)
    return stream + (branch if layer.moe.item is None else branch[layer.moe.item])


def _given(argument: Argument, arguments: list[Any]) -> Any:
    value = arguments[argument.place]
    if argument.item is None:
        return value
    return value[argument.item] if type(value) in (tuple, list) and len(value) == 2 else None


def _is_plain(x: Any) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.dtype in INPUT_KERNEL_NAMES


def _suit(angles: list[Any], x: Tensor, head_dim: int) -> bool:
    """The backward pass gives the angles no gradient."""
    cos, sin = angles
    if not (_is_plain(cos) and _is_plain(sin)) or cos.requires_grad or sin.requires_grad:
        return False
    batch, length, _ = x.shape
    fits = cos.shape == sin.shape and cos.shape in (
        (1, length, head_dim),
        (batch, length, head_dim),
    )
    return fits and cos.dtype == sin.dtype and cos.device == sin.device == x.device
