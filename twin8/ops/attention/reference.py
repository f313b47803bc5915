"""The definition of attention's ops. It takes a few queries at a time, so memory stays linear."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from twin8.common.tensor import ceil_div
from twin8.ops.attention import rounding
from twin8.ops.attention.problem import Gradients, Operands, Options, Result
from twin8.ops.attention.tiles import TOKENS

Tensor = torch.Tensor

_SCORES_AT_ONCE = 2**22
_LARGEST_WEIGHT, _ITS_CODE = 256, 0x78
_CODE_OFFSET = 0.458  # which makes the codes right on average


class _Run(NamedTuple):
    """Some queries of one sequence, with the whole tiles of keys that they see. All is fp32."""

    rows: slice
    keys: slice  # without the last tile's padding
    q: Tensor
    k: Tensor
    v: Tensor
    scores: Tensor  # -Inf where hidden
    is_hidden: Tensor  # [rows, keys]
    is_spoiled: Tensor  # whether a row sees a key or a value that is not finite


def attend(operands: Operands, options: Options, earlier: Result | None) -> Result:
    """In fp32. Each tile of keys has its probabilities rounded relative to its largest."""
    q = operands.q
    out = q.new_zeros((*q.shape[:3], options.value_size), dtype=torch.float32)
    result = Result(out, out.new_full(q.shape[:3], -torch.inf))
    with torch.autocast(q.device.type, enabled=False):
        for run in _runs(operands, options):
            by_tile = run.scores.unflatten(3, (-1, TOKENS))
            tops = by_tile.amax(4, keepdim=True).clamp(min=torch.finfo(out.dtype).min)
            top = tops.amax(3, keepdim=True)
            weights = (_rounded_exp(by_tile - tops) * (tops - top).exp()).flatten(3)
            total = weights.sum(3, keepdim=True).masked_fill_(run.is_spoiled, torch.nan)
            out[:, :, run.rows] = _by_group(weights / total.where(total != 0, 1), run.v)
            result.lse[:, :, run.rows] = (total.log() + top.squeeze(3)).squeeze(3)
    if earlier is not None:
        result = merged(result, earlier)
    if operands.sinks is not None:
        sinks = operands.sinks[:, None].expand_as(result.lse)
        result = merged(result, Result(out.new_zeros(()), sinks))
    return Result(rounding.within_range(result.out, options.dtype), result.lse)


def _rounded_exp(exponents: Tensor) -> Tensor:
    """In e4m3, whose codes are nearly linear in the logarithm: eight to a binade."""
    codes = (exponents * (8 / math.log(2)) + (_ITS_CODE - _CODE_OFFSET)).round_().clamp_(min=0)
    return codes.nan_to_num_(0x7F).byte().view(torch.float8_e4m3fn).float() / _LARGEST_WEIGHT


def merged(first: Result, second: Result) -> Result:
    """Attention over the keys of both."""
    lse = torch.logaddexp(first.lse, second.lse)
    shares = torch.stack((first.lse, second.lse)).softmax(0).where(~lse.isneginf(), 0)[..., None]
    return Result(first.out * shares[0] + second.out * shares[1], lse)


def gradients(
    operands: Operands, options: Options, result: Result, of_out: Tensor, of_lse: Tensor | None
) -> Gradients:
    """Of these keys' share in a result, which may cover more keys. They are in fp32."""
    q, lse, (batch, key_heads) = operands.q, result.lse, operands.k.shape[:2]
    of_q = torch.zeros_like(q, dtype=torch.float32)
    sizes = q.shape[3], options.value_size
    of_k, of_v = (of_q.new_zeros((batch, key_heads, options.keys, size)) for size in sizes)
    rounded = rounding.rounded_rows(of_out)
    of_lse = torch.zeros_like(lse) if of_lse is None else of_lse
    mean = (rounded * result.out).sum(3) - of_lse
    score_sums, of_sinks = torch.zeros_like(lse), torch.zeros_like(lse)
    if operands.sinks is not None:
        share = (operands.sinks[:, None] - lse).exp().where(~lse.isneginf(), 0)
        score_sums, of_sinks = (
            -mean * share,
            (of_lse - (of_out.float() * result.out).sum(3)) * share,
        )

    with torch.autocast(q.device.type, enabled=False):
        for run in _runs(operands, options):
            rows, count = run.rows, run.keys.stop - run.keys.start
            weights = (run.scores - lse[:, :, rows, None]).exp_().masked_fill_(run.is_hidden, 0)
            of_scores = weights * (
                _by_group(rounded[:, :, rows], run.v.mT) - mean[:, :, rows, None]
            )
            if options.softcap:
                of_scores *= 1 - (run.scores / options.softcap).square()
            of_scores.masked_fill_(run.is_hidden, 0)
            score_sums[:, :, rows] += of_scores.sum(3)
            for total, left, right in (
                (of_k, of_scores, run.q * options.scale),
                (of_v, weights, of_out[:, :, rows].float()),
            ):
                part = _stacked(left, key_heads).mT @ _stacked(right, key_heads)
                total[:, :, run.keys] += part[:, :, :count]
            own = _by_group(of_scores, run.k)
            if options.is_anchored:
                is_seen = ~run.is_hidden
                first = is_seen.byte().argmax(1)
                along = anchors(run.k, first, first + is_seen.sum(1) - 1)
                excess = (score_sums - of_lse)[:, :, rows, None]
                own -= excess * along.repeat_interleave(q.shape[1] // key_heads, 1)
            of_q[:, :, rows] = own * options.scale
    return Gradients(of_q, of_k, of_v, score_sums, of_sinks)


def anchors(k: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """For rows that see these keys, the median of the last three, which no one outlier moves."""
    a, b, c = (k[:, :, torch.maximum(last - i, first).clamp(max=k.shape[2] - 1)] for i in range(3))
    return c.clamp(a.minimum(b), a.maximum(b)).where((first <= last)[:, None], 0)


def _runs(operands: Operands, options: Options) -> Iterator[_Run]:
    q, device = operands.q, operands.q.device
    if not (q.numel() and options.keys):
        return
    pairs = zip(
        rounding.spans(operands.q_bounds, q.shape[2]),
        rounding.spans(operands.k_bounds, options.keys),
        strict=True,
    )
    is_packed = operands.q_bounds is not None
    for rows, keys in pairs:
        if not (rows.length and keys.length) or rows.is_gap:
            continue
        k, v, is_finite = rounding.real_values(operands.tiles, keys, q.shape[3], options.value_size)
        shift = (keys.length - rows.length) * is_packed
        first, last = options.first + shift, options.last + shift
        step = max(_SCORES_AT_ONCE // (q.shape[0] * q.shape[1] * keys.length), 16)
        for top in range(0, rows.length, step):
            end = min(top + step, rows.length)
            left, right = max(top + first, 0), min(end + last, keys.length)
            if left >= right:
                continue
            seen = slice(left - left % TOKENS, ceil_div(right, TOKENS) * TOKENS)
            row = torch.arange(top, end, device=device)[:, None]
            key = torch.arange(seen.start, seen.stop, device=device)
            is_hidden = (key < row + first) | (key > row + last) | (key >= keys.length)
            own = slice(rows.start + top, rows.start + end)
            scores = _by_group(queries := q[:, :, own].float(), k[:, :, seen].mT) * options.scale
            if options.softcap:
                scores = (scores / options.softcap).tanh() * options.softcap
            is_spoiled = (~is_hidden & ~is_finite[:, :, None, seen]).any(3, keepdim=True)
            yield _Run(
                *(own, slice(keys.start + seen.start, keys.start + min(seen.stop, keys.length))),
                *(
                    queries,
                    k[:, :, seen],
                    v[:, :, seen],
                    scores.masked_fill_(is_hidden, -torch.inf),
                ),
                *(is_hidden, is_spoiled.repeat_interleave(q.shape[1] // k.shape[1], 1)),
            )


def _by_group(of_queries: Tensor, of_keys: Tensor) -> Tensor:
    """Their product, where several heads of the first share one of the second."""
    return (_stacked(of_queries, of_keys.shape[1]) @ of_keys).view(*of_queries.shape[:3], -1)


def _stacked(of_queries: Tensor, key_heads: int) -> Tensor:
    return of_queries.reshape(len(of_queries), key_heads, -1, of_queries.shape[3])
