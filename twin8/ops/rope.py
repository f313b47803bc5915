"""From the joined projection [q | k | v] to the heads that attention takes, and back.

On the way, q and k get an RMSNorm of each head, if they have weights, and then RoPE. It turns each
element of a head's first half together with the same one of its second half, as Llama's does.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.common.target import Target
from twin8.common.tensor import ceil_div
from twin8.ops import norm
from twin8.ops.cast.launches import sum_columns
from twin8.ops.cast.problem import Fusion, Operands
from twin8.ops.cast.reference import fused_value
from twin8.ops.views import WIDEST_LOAD, aligned
from twin8.runtime.conformance import Case, noise, rounded
from twin8.runtime.op import Op
from twin8.runtime.plan import Steps, launch

Tensor = torch.Tensor

LARGEST_HEAD = 512  # the backward pass sums a norm's gradients in shared memory
THREADS, _BLOCKS_PER_SM, _WIDEST_VECTOR = 256, 4, 8
ROTATION_SCHEMA = (
    "Tensor cos, Tensor sin, Tensor? q_weight, Tensor? k_weight, float? eps, bool zero_centred"
)


class Rotation(NamedTuple):
    cos: Any  # [batch or 1, length, head_dim], as is sin
    sin: Any
    q_weight: Any
    k_weight: Any
    eps: Any
    zero_centred: bool

    @property
    def weight_dtype(self) -> torch.dtype:
        """In which kernels read both weights, and give their gradients."""
        are_alike = self.q_weight is not None and self.q_weight.dtype == self.k_weight.dtype
        return self.q_weight.dtype if are_alike else torch.float32


def head_arguments(target: Target, parts: list[Any], rotation: Rotation) -> Steps:
    """Gives head.cuh's constants and `Rope`, the blocks for all heads, and `example`'s settings."""
    (batch, _, length, _), head_dim = parts[0].shape, int(parts[0].shape[3])
    # On AMD, a norm's backward pass would need too many registers for _BLOCKS_PER_SM.
    widest = _WIDEST_VECTOR // (2 if target.is_amd and rotation.q_weight else 1)
    heads, vector = [int(each.shape[1]) for each in parts], math.gcd(head_dim // 2, widest)
    lanes = min(1 << (head_dim // 2 // vector - 1).bit_length(), target.wave)
    cos, sin, q_weight, k_weight, eps, zero_centred = rotation
    weight_dtype = rotation.weight_dtype
    dtypes = {"INPUT": parts[0].dtype, "ANGLE": cos.dtype, "WEIGHT": weight_dtype}
    defines = {
        **{name: INPUT_KERNEL_NAMES[dtype] for name, dtype in dtypes.items()},
        **dict(zip(("Q_HEADS", "K_HEADS", "V_HEADS"), heads, strict=True)),
        **{"HEAD_DIM": head_dim, "LANES": lanes, "VECTOR": vector},
        "CHUNKS": ceil_div(head_dim // 2, lanes * vector),
        **{"NORM": q_weight is not None, "ZERO_CENTRED": zero_centred},
    }
    fields = "data", "batch_stride", "head_stride", "token_stride"
    apart = (dict(zip(fields, (each, *each.stride()[:3]), strict=True)) for each in parts)
    p = {
        **dict(zip("qkv", apart, strict=True)),
        **{"cos": (yield from aligned(cos)), "sin": (yield from aligned(sin))},
        "q_weight": q_weight and (yield from aligned(q_weight, weight_dtype)),
        "k_weight": k_weight and (yield from aligned(k_weight, weight_dtype)),
        "angle_batch_stride": 0 if cos.shape[0] == 1 else length * head_dim,
        **{"head_count": batch * length * sum(heads), "length": length, "eps": eps},
    }
    settings = *dtypes.values(), tuple(heads), head_dim, bool(q_weight), zero_centred
    return defines, p, ceil_div(p["head_count"], THREADS // lanes), settings


def _shared(target: Target, parts: list[Any], rotation: Rotation) -> Steps:
    *arguments, settings = yield from head_arguments(target, parts, rotation)
    yield from _cases_of(*settings)
    return arguments


def _empty_heads(joined: Any, heads: Any, cos: Any, *_: Any) -> tuple[Any, ...]:
    """Tokens lie outside heads in memory, as they do in a transposed view of a projection."""
    (batch, length, _), size = joined.shape, cos.shape[-1]
    return tuple(
        joined.new_empty_strided((batch, n, length, size), (length * n * size, size, n * size, 1))
        for n in heads
    )


def _plan(target: Target, parts: Any, joined: Any, _: Any, *rest: Any) -> Steps:
    defines, p, blocks = yield from _shared(target, parts, Rotation(*rest))
    arguments = {"joined": (yield from aligned(joined)), "p": p}
    yield launch(target, "rope/rope.cu", blocks, THREADS, defines, arguments)


def _split(joined: Tensor, heads: Any, size: int) -> tuple[Tensor, ...]:
    return joined.unflatten(-1, (sum(heads), size)).transpose(1, 2).split(list(heads), 1)  # type: ignore[no-any-return]


def _turned(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def _reference(joined: Tensor, heads: Any, *rest: Any) -> tuple[Tensor, ...]:
    cos, sin, *weights, eps, zero_centred = rest
    *rotated, v = _split(joined, heads, cos.shape[-1])
    for i, (x, weight) in enumerate(zip(rotated, weights, strict=True)):
        fusion = Fusion("rms", eps=eps, zero_centred=zero_centred)
        x = x.float() if weight is None else fused_value(fusion, Operands(x, weight=weight))
        rotated[i] = x * cos[:, None] + _turned(x) * sin[:, None]
    return tuple(map(Tensor.copy_, _empty_heads(joined, heads, cos), (*rotated, v)))


def _empty_gradients(*arguments: Any) -> tuple[Any, Any]:
    (q, k, v, _, of_weights), dtype = arguments[:5], Rotation(*arguments[5:]).weight_dtype
    batch, heads, length, size = q.shape
    of_joined = q.new_empty((batch, length, (heads + k.shape[1] + v.shape[1]) * size))
    return of_joined, q.new_empty((2 * size,), dtype=dtype) if of_weights else None


def _readable(grad: Any) -> Steps:
    """Attention's kernels give gradients in several layouts, all with whole heads."""
    *steps, last = (step * grad.itemsize for step in grad.stride())
    starts = (grad.data_ptr(), *steps)
    if last == grad.itemsize and all(each % WIDEST_LOAD == 0 for each in starts):
        return grad
    return (yield from aligned(grad))


def _plan_gradients(target: Target, results: Any, *arguments: Any) -> Steps:
    (of_joined, of_weights), joined, parts = results, arguments[3], []
    for grad in arguments[:3]:
        parts.append((yield from _readable(grad)))
    defines, p, blocks = yield from _shared(target, parts, Rotation(*arguments[5:]))
    partials = None
    if of_weights:
        blocks = min(blocks, target.multiprocessors * _BLOCKS_PER_SM)
        partials = of_joined.new_empty((blocks, *of_weights.shape), dtype=torch.float32)
    given = {"joined": joined and (yield from aligned(joined)), "grad_joined": of_joined}
    given |= {"weight_sums": partials, "p": p, "blocks": blocks}
    yield launch(target, "rope/rope_gradients.cu", blocks, THREADS, defines, given)
    if of_weights:
        yield sum_columns(partials, of_weights, target)


def _reference_gradients(*arguments: Any) -> tuple[Any, Any]:
    *grads, joined, of_weights = arguments[:5]
    cos, sin, *weights, eps, zero_centred = arguments[5:]
    heads, (of_joined, sums) = [each.shape[1] for each in grads], _empty_gradients(*arguments)
    for i, weight in enumerate(weights):
        grads[i] = grads[i].float() * cos[:, None] - _turned(grads[i].float() * sin[:, None])
        if weight is not None:
            x = _split(joined, heads, len(weight))[i]
            grads[i], of_weight, _ = norm.in_fp32(grads[i], x, weight, eps, zero_centred)
            if of_weights:
                sums.view(2, -1)[i] = of_weight
    for place, grad in zip(_split(of_joined, heads, cos.shape[-1]), grads, strict=True):
        place.copy_(grad)
    return of_joined, sums


def example(backward: bool, *settings: Any) -> tuple[Any, ...]:
    dtype, angle_dtype, weight_dtype, heads, size, has_norm, zero_centred = settings
    joined, grad = (noise(2, 5, sum(heads) * size, seed=seed).asinh().to(dtype) for seed in (1, 2))
    angles = noise(2, 1 + has_norm, 5, size, seed=3).sin().to(angle_dtype)
    weights = noise(2, size, seed=4).asinh().to(weight_dtype) if has_norm else (None, None)
    rotation = *angles, *weights, 1e-2, zero_centred
    if backward:
        return *_split(grad, heads, size), joined if has_norm else None, has_norm, *rotation
    return joined, heads, *rotation


@functools.cache  # a partial equals only itself, and an equal case is not checked again
def _cases_of(*settings: Any) -> tuple[Case, ...]:
    return tuple(
        Case(functools.partial(example, op != "rope", *settings), rounded, "rope", op)
        for op in ("rope", "rope_gradients")
    )


def _cases(target: Target) -> Iterator[Case]:
    bf16, f16, f32 = torch.bfloat16, torch.float16, torch.float32
    yield from _cases_of(bf16, bf16, f32, (4, 1, 1), 128, False, False)
    yield from _cases_of(bf16, f32, f32, (3, 2, 2), 96, True, False)
    yield from _cases_of(f16, f16, f16, (2, 1, 3), 134, True, True)


rope = Op(
    f"rope(Tensor joined, int[] heads, {ROTATION_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    results=_empty_heads,
    plan=_plan,
    reference=_reference,
    cases=lambda target: (case for case in _cases(target) if case.op == "rope"),
)

# It takes the gradients of q, k and v. Its second result is [q_weight's gradient | k_weight's].
rope_gradients = Op(
    "rope_gradients(Tensor q, Tensor k, Tensor v, Tensor? joined, bool of_weights, "
    f"{ROTATION_SCHEMA}) -> (Tensor, Tensor)",
    results=_empty_gradients,
    plan=_plan_gradients,
    reference=_reference_gradients,
    cases=lambda target: (case for case in _cases(target) if case.op != "rope"),
)
