"""Attention of one new token over a KV cache in 16 bits or FP8."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from twin8.common.formats import INPUT_KERNEL_NAMES, resolve_format
from twin8.common.target import Target, computes_in_fnuz
from twin8.common.tensor import ceil_div
from twin8.ops.kv_cache import MOST_KEYS, KvCache, check_counts, random_cache
from twin8.ops.views import aligned
from twin8.runtime.conformance import Case, noise
from twin8.runtime.op import Op
from twin8.runtime.plan import NothingToLaunchError, Steps, launch
from twin8.runtime.symbols import bucket

Tensor = torch.Tensor

_WAVES, _LEAST_KEYS_A_SPLIT = 4, 64
_MOST_ROWS, _MOST_SUMS = 16, 2048  # a block's query heads: an MMA's rows, and what fits in LDS
_MERGING_THREADS = 256


class Arguments(NamedTuple):
    q: Any  # [batch, heads, head size]
    k: Any  # from here to the length, a KvCache
    v: Any
    k_scale: Any
    v_scale: Any
    length: Any
    starts: Any  # int32 [batch]: each sequence's first key, after its left padding; or None
    scale: float
    window: int | None  # only that many of the last keys are seen
    softcap: float | None


def _checked(*arguments: Any) -> Arguments:
    given = Arguments(*arguments)
    q, k, *_ = given
    KvCache(*given[1:6]).check(q.dtype)
    batch, kv_heads, _, size = k.shape
    if q.ndim != 3 or q.shape[::2] != (batch, size) or not kv_heads or q.shape[1] % kv_heads:
        raise ValueError(f"a cache of shape {list(k.shape)} does not suit q of {list(q.shape)}")
    if given.starts is not None:
        check_counts("starts", given.starts, batch)
    for name, limit in ("window", given.window), ("softcap", given.softcap):
        if limit is not None and not limit > 0:
            raise ValueError(f"{name} must be positive or None, got {limit}")
    return given


def _plan(target: Target, out: Any, *arguments: Any) -> Steps:
    given = _checked(*arguments)
    (q, k, *_), window = given, min(given.window or MOST_KEYS, MOST_KEYS)
    if q.dtype == torch.float32 or not k.numel():
        raise NothingToLaunchError
    (batch, heads, size), kv_heads = map(int, q.shape), int(k.shape[1])
    group = heads // kv_heads
    rows = min(group, _MOST_ROWS, _MOST_SUMS // size)
    unsplit = batch * kv_heads * ceil_div(group, rows)
    most_splits = ceil_div(min(bucket(k.shape[2]), window), _LEAST_KEYS_A_SPLIT)
    # All blocks run at once. On NVIDIA, FP8 leaves the registers for a third on each SM.
    per_cu = 3 if k.itemsize == 1 and size <= 128 and not target.is_amd else 2
    splits = max(min(per_cu * target.multiprocessors // unsplit, most_splits), 1)
    partials = q.new_empty((batch, heads, splits, size + 4), dtype=torch.float32)  # StoredPartial

    d = {"partials": partials, "capacity": k.shape[2], "window": window, "splits": splits}
    d |= {"kv_heads": kv_heads, "gqa_group": group, "scale": given.scale, "softcap": given.softcap}
    for name, tensor in zip(given._fields, given[:7], strict=False):
        d[name] = tensor and (yield from aligned(tensor))
    dtype = INPUT_KERNEL_NAMES[q.dtype]
    defines = KvCache(*given[1:6]).encoding(target)
    defines |= {"INPUT": dtype, "HEAD": size, "ROWS": rows}
    defines |= {"SOFTCAP": given.softcap is not None, "WAVES_PER_SIMD": 2}
    blocks, threads = unsplit * splits, _WAVES * target.wave
    yield launch(target, "decode/decode_attention.cu", blocks, threads, defines, {"d": d})
    defines = {"OUTPUT": dtype, "HEAD": size, "BLOCKS_PER_SM": 4}  # registers for all its loads
    merged = {"partials": partials, "out": out, "splits": splits}
    yield launch(target, "decode/decode_merge.cu", batch * heads, _MERGING_THREADS, defines, merged)
    yield _Inputs(size, group, q.dtype, k.dtype, given.softcap is not None).case()


def _reference(*arguments: Any) -> Tensor:
    q, k, v, k_scale, v_scale, length, starts, scale, window, softcap = _checked(*arguments)
    keys, end = torch.arange(k.shape[2], device=q.device), length.flatten().clamp(max=k.shape[2])
    seen = (keys < end) & (keys >= end.long() - (window or MOST_KEYS))
    seen = (seen if starts is None else seen & (keys >= starts.view(-1, 1))).view(-1, 1, len(keys))
    k, v = (
        (x.float() if its_scale is None else x.float() * its_scale).where(seen[..., None], 0)
        for x, its_scale in ((k, k_scale), (v, v_scale))
    )
    scores = q.float().unflatten(1, (k.shape[1], -1)) @ k.mT * scale
    scores = scores if softcap is None else softcap * (scores / softcap).tanh()
    weights = scores.where(seen[:, None], -torch.inf).softmax(3).where(seen[:, None], 0)
    return (weights @ v).flatten(1, 2).to(q.dtype)  # type: ignore[no-any-return]


class _Inputs(NamedTuple):
    """One sequence starts after its padding, and the other where its window does."""

    head_size: int
    gqa_group: int
    dtype: torch.dtype
    cache_dtype: torch.dtype
    has_softcap: bool

    def case(self) -> Case:
        return Case(self, _of_16_bit_weights)

    def __call__(self) -> Arguments:
        q = noise(2, self.gqa_group, self.head_size).asinh().to(self.dtype)
        cache = random_cache((2, 1, 300, self.head_size), self.cache_dtype, 291)
        starts = q.new_tensor([3, 190], dtype=torch.int32)
        softcap = 3.0 if self.has_softcap else None
        return Arguments(q, *cache, starts, self.head_size**-0.5, 270, softcap)


def _of_16_bit_weights(got: Tensor, want: Tensor) -> Tensor:
    """Weights are rounded to 16 bits, so an error follows the size of its row."""
    typical = want.float().square().mean(-1, keepdim=True).sqrt()
    return ~((got.float() - want).abs() <= 0.01 * (typical + want.abs()))


def _cases(target: Target) -> Iterator[Case]:
    bf16, f16 = torch.bfloat16, torch.float16
    fp8 = resolve_format("e4m3", computes_in_fnuz(target.arch)).dtype
    yield _Inputs(128, 4, bf16, bf16, False).case()
    yield _Inputs(128, 4, bf16, fp8, False).case()
    yield _Inputs(64, 19, f16, fp8, True).case()
    yield _Inputs(256, 2, f16, f16, True).case()


# A sequence that sees no key gives zeros. What it does not see has no effect, even if it is NaN.
decode_attention = Op(
    "decode_attention(Tensor q, Tensor k, Tensor v, Tensor? k_scale, Tensor? v_scale, "
    "Tensor length, Tensor? starts, float scale, int? window, float? softcap) -> Tensor",
    results=lambda q, *_: q.new_empty(q.shape),
    plan=_plan,
    reference=_reference,
    cases=_cases,
)
