"""Puts the weights of frozen layers side by side in memory, so that one GEMM reads them all.

Each layer then holds a view of its own rows, and there is no second copy. Nothing else records the
join, so a layer may move or take another weight at any time. It is joined again when next used.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from twin8.common.tensor import BY_ROW
from twin8.common.torch_compat import buffers_of, is_capturing
from twin8.nn.frozen.gemm import Method
from twin8.ops.int_gemm.packing import BLOCK_CHANNELS
from twin8.ops.int_gemm.weight import IntWeight

Tensor = torch.Tensor
Gemm = tuple[Method, Any, Any, Any]  # with the codes, their scale, and a static scale of the input

_PARTS = "_codes", "_scale"
_joining = threading.Lock()


def gemms_of(layers: Sequence[Any]) -> list[Gemm]:
    """One for all the layers or, where their schemes do not allow that, one for each."""
    methods, held = [each._method() for each in layers], [*map(buffers_of, layers)]
    if len(layers) > 1 and (method := _joined_method(layers, methods)):
        # Layers in activation order have one order, which lies in the place of a scale.
        names = _PARTS[:1] if method.layout and method.layout.is_reordered else _PARTS
        if not (parts := _spanned(held, names)) and _may_move(layers):
            parts = _join(held, names)
        if parts:
            codes, scale, *_ = *parts, held[0]["_scale"]
            return [(method, codes, scale, None)]
    pairs = zip(methods, held, strict=True)
    return [(method, own["_codes"], own["_scale"], own["_input_scale"]) for method, own in pairs]


def order_hash(weight: IntWeight) -> int:
    """Found once, since to compare two orders on a GPU would be a sync."""
    order = weight._order
    return 0 if order is None or order.is_meta or order.ndim > 1 else hash(tuple(order.tolist()))


def _joined_method(layers: Sequence[Any], methods: list[Method]) -> Method | None:
    """Every layer but the last must end with a whole block of rows."""
    first, widths = methods[0], [each._shape[0] for each in layers]
    if first.layout is None:
        is_alike = len(set(methods)) == 1 and first.w_block and first.inputs != "static"
        block = 1 if first.w_block in ((), BY_ROW) else first.w_block[0]
    else:
        is_alike = all(each.layout and each.layout[1:] == first.layout[1:] for each in methods)
        is_alike = is_alike and all(each._order_hash == layers[0]._order_hash for each in layers)
        block, first = BLOCK_CHANNELS, Method(first.layout._replace(channels=sum(widths)))
    is_whole = not any(width % block for width in widths[:-1])
    return first if is_alike and is_whole else None


def _may_move(layers: Sequence[Any]) -> bool:
    """FSDP2 owns the memory of a layer that it shards."""
    is_sharded = any(each._packing for each in layers)
    return not (is_sharded or is_capturing(buffers_of(layers[0])["_codes"].device))


def _spanned(held: list[dict[str, Any]], names: Sequence[str]) -> list[Any] | None:
    """The codes and the scales of all the layers, if each layer's follow the last one's."""
    wholes = list[Any]()
    for name in names:
        if (first := held[0][name]) is None:
            wholes.append(None)
            continue
        storage, end, rows = first.untyped_storage(), first.storage_offset(), 0
        for own in held:
            part = own[name]
            if part.untyped_storage() is not storage or part.storage_offset() != end:
                return None
            end, rows = end + part.numel(), rows + part.shape[0]
        wholes.append(first.as_strided((rows, *first.shape[1:]), first.stride()))
    return wholes


@torch.inference_mode(False)  # or no backward pass could save them
def _join(held: list[dict[str, Any]], names: Sequence[str]) -> list[Any] | None:
    kinds = {(own["_codes"].device, own["_codes"].shape[1:]) for own in held}
    is_shared = held[0]["_codes"].is_cpu and held[0]["_codes"].is_shared()  # among processes
    if is_shared or len(kinds) > 1 or len({*map(id, held)}) < len(held):
        return None
    with _joining:
        for name in () if _spanned(held, names) else names:
            if (parts := [own[name] for own in held])[0] is not None:
                whole = torch.cat(parts).contiguous()
                if whole.is_cuda:  # another thread's stream may read either copy next
                    torch.cuda.current_stream(whole.device).synchronize()
                for own, rows in zip(held, whole.split([*map(len, parts)]), strict=True):
                    own[name] = rows
        return _spanned(held, names)


def on_own_storage(tensor: Tensor) -> Tensor:
    """The same memory. safetensors and Accelerate take tensors that share a storage for tied."""
    storage, start = tensor.untyped_storage(), tensor.storage_offset() * tensor.itemsize
    if tensor.is_meta or not tensor.is_contiguous() or storage.nbytes() == tensor.nbytes:
        return tensor
    own = storage[start : start + tensor.nbytes]
    return tensor.new_empty(0).set_(own, 0, tensor.shape, tensor.stride())
