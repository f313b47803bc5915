"""The KV cache that a decode step uses, and the op that writes a new token into it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from twin8.common.formats import ENCODINGS, Format, resolve_format
from twin8.common.target import Target, computes_in_fnuz
from twin8.common.tensor import BY_ROW, describe
from twin8.ops import rope
from twin8.ops.cast.launches import encoding
from twin8.ops.cast.reference import quantize
from twin8.ops.views import aligned, is_dense
from twin8.runtime.conformance import Case, noise, rounded
from twin8.runtime.op import Op
from twin8.runtime.plan import Steps, launch

Tensor = torch.Tensor

HEAD_SIZES = (64, 128, 256)
MOST_KEYS = 2**30  # positions and their sums are 32-bit in the kernels


class KvCache(NamedTuple):
    k: Any  # [batch, KV heads, capacity, head size], in the queries' dtype or in FP8
    v: Any
    k_scale: Any  # with FP8, fp32 [batch, KV heads, capacity, 1]
    v_scale: Any
    length: Any  # int32, one element: how much of the capacity is filled, with the new token

    def check(self, dtype: torch.dtype) -> None:
        """`dtype` is the queries'."""
        k, v, *scales, length = self
        if k.ndim != 4 or (k.shape, k.dtype) != (v.shape, v.dtype):
            found = f"{describe(k)} and {describe(v)}"
            raise ValueError(f"k and v must be alike, with 4 dimensions; got {found}")
        if k.shape[3] not in HEAD_SIZES or k.shape[2] > MOST_KEYS:
            raise ValueError(
                f"a cache has heads of {HEAD_SIZES} and at most 2**30 keys: {describe(k)}"
            )
        if k.dtype != dtype and k.dtype not in ENCODINGS:
            raise TypeError(f"the cache must be FP8 or have q's dtype, {dtype}; got {k.dtype}")
        wanted = (torch.float32, (*k.shape[:3], 1)) if k.dtype in ENCODINGS else None
        for name, scale in zip(("k_scale", "v_scale"), scales, strict=True):
            if (None if scale is None else (scale.dtype, tuple(scale.shape))) != wanted:
                raise ValueError(f"{name} must be {wanted} for this cache, got {describe(scale)}")
        check_counts("length", length, 1)

    def encoding(self, target: Target) -> dict[str, Any]:
        is_fp8 = self.k.dtype in ENCODINGS
        codes = self.k.dtype if is_fp8 else torch.float8_e4m3fn
        return encoding(codes, target) | {"IS_FP8": is_fp8}


def check_counts(name: str, counts: Any, size: int) -> None:
    if counts.dtype != torch.int32 or counts.numel() != size:
        raise ValueError(f"{name} must be int32 with {size} elements, got {describe(counts)}")


def format_of(codes: torch.dtype) -> Format:
    """Portable e4m3, so that a cache has the same real values on either vendor."""
    return resolve_format("e4m3", ENCODINGS[codes].fnuz)


def random_cache(shape: tuple[int, ...], dtype: torch.dtype, length: int) -> KvCache:
    """For the cases of an op."""
    k, v = (noise(*shape, seed=seed).asinh() for seed in (1, 2))
    filled = k.new_tensor(length, dtype=torch.int32)
    if dtype not in ENCODINGS:
        return KvCache(k.to(dtype), v.to(dtype), None, None, filled)
    (k, k_scale), (v, v_scale) = (quantize(x, format_of(dtype), block=BY_ROW) for x in (k, v))
    return KvCache(k, v, k_scale, v_scale, filled)


def _parse(joined: Any, *rest: Any) -> tuple[KvCache, rope.Rotation, tuple[int, int, int]]:
    """It also gives the heads of q, k and v."""
    cache, rotation = KvCache(*rest[:5]), rope.Rotation(*rest[5:])
    cache.check(joined.dtype)
    batch, kv_heads, _, size = cache.k.shape
    heads = joined.shape[-1] // size - 2 * kv_heads
    if heads < 1 or joined.shape != (batch, 1, (heads + 2 * kv_heads) * size):
        raise ValueError(f"{describe(joined)} is not one token for a cache of {describe(cache.k)}")
    return cache, rotation, (heads, kv_heads, kv_heads)


def _empty_queries(joined: Any, k: Any, *_: Any) -> Any:
    batch, kv_heads, _, size = k.shape
    return joined.new_empty((batch, joined.shape[-1] // size - 2 * kv_heads, size))


def _plan(target: Target, q: Any, joined: Any, *rest: Any) -> Steps:
    cache, rotation, _ = _parse(joined, *rest)
    if not all(each is None or is_dense(each) for each in cache[:4]):
        raise ValueError("a cache is written in place, so it must be contiguous and aligned")
    (batch, heads, size), kv_heads = q.shape, cache.k.shape[1]
    # The kernel takes only the number of heads from its views of k and v.
    counts, strides = (heads, kv_heads, kv_heads), (heads * size, size, 0, 1)
    parts = [q.as_strided((batch, count, 1, size), strides) for count in counts]
    defines, p, blocks, settings = yield from rope.head_arguments(target, parts, rotation)
    largest = format_of(cache.k.dtype).max if cache.k_scale else None
    into = cache._asdict() | {"capacity": cache.k.shape[2], "largest_code": largest}
    arguments = {"joined": (yield from aligned(joined)), "p": p, "cache": into}
    defines |= cache.encoding(target)
    yield launch(target, "rope/rope_into_cache.cu", blocks, rope.THREADS, defines, arguments)
    yield Case(_Inputs(cache.k.dtype, settings), rounded)


def _reference(joined: Tensor, *rest: Any) -> Tensor:
    cache, rotation, heads = _parse(joined, *rest)
    q, *new = rope.rope.reference(joined.float(), heads, *rotation)
    slots = torch.arange(1, cache.k.shape[2] + 1, device=q.device)
    is_new = (slots == cache.length.flatten())[:, None]
    for real, rows, scales in zip(new, cache[:2], cache[2:4], strict=True):
        if scales is not None:
            real, scale = quantize(real, format_of(rows.dtype), block=BY_ROW)
            real, rows = real.view(torch.uint8), rows.view(torch.uint8)
            scales.copy_(scale.where(is_new, scales))
        rows.copy_(real.to(rows.dtype).where(is_new, rows))
    return q[:, :, 0].to(joined.dtype, copy=True).contiguous()  # type: ignore[no-any-return]


class _Inputs(NamedTuple):
    cache_dtype: torch.dtype
    settings: tuple[Any, ...]  # of `rope.example`

    def __call__(self) -> tuple[Any, ...]:
        joined, heads, cos, sin, *norms = rope.example(False, *self.settings)
        cache = random_cache((len(joined), heads[1], 3, cos.shape[2]), self.cache_dtype, 2)
        return joined[:, :1], *cache, cos[:, :1], sin[:, :1], *norms


def _cases(target: Target) -> Iterator[Case]:
    bf16, f16, f32 = torch.bfloat16, torch.float16, torch.float32
    fp8 = resolve_format("e4m3", computes_in_fnuz(target.arch)).dtype
    yield Case(_Inputs(bf16, (bf16, bf16, f32, (4, 1, 1), 128, False, False)), rounded)
    yield Case(_Inputs(fp8, (bf16, bf16, f32, (4, 1, 1), 128, False, False)), rounded)
    yield Case(_Inputs(fp8, (f16, f32, f16, (9, 3, 3), 64, True, False)), rounded)
    yield Case(_Inputs(f16, (f16, f16, f16, (2, 2, 2), 256, True, True)), rounded)


# As `rope` for one token, but k and v go to the last filled slot of a cache. It gives q as [batch,
# heads, head size]. With a length outside the capacity, it writes nothing to the cache.
rope_into_cache = Op(
    "rope_into_cache(Tensor joined, Tensor(a!) k, Tensor(b!) v, Tensor(c!)? k_scale, "
    f"Tensor(d!)? v_scale, Tensor length, {rope.ROTATION_SCHEMA}) -> Tensor",
    results=_empty_queries,
    plan=_plan,
    reference=_reference,
    cases=_cases,
)
