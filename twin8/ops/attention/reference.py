"""The definition of attention in FP8. It takes a few queries at a time, so memory stays linear."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F

from twin8.common.formats import ENCODINGS, LEAST_AMAX, given_scale_factor, resolve_format
from twin8.common.tensor import ceil_div
from twin8.ops.attention.problem import Gradients, Operands, Options, Result
from twin8.ops.attention.tiles import TOKENS, Tiles, places
from twin8.ops.cast import reference as cast

Tensor = torch.Tensor

_SCORES_AT_ONCE = 2**22
_LARGEST_WEIGHT = 256


def rounded(
    real: Sequence[Tensor], encoding: torch.dtype, states: Sequence[Tensor | None]
) -> Operands:
    """Of q, k and v. `states` has a delayed scale and its history for each."""
    pairs = zip(real, (False, False, True), states[::2], states[1::2], strict=True)
    return Operands(*(_tiles(x, encoding, *rest) for x, *rest in pairs))  # type: ignore[arg-type]


def _tiles(
    x: Tensor, encoding: torch.dtype, is_v: bool, scale: Tensor | None, history: Tensor | None
) -> Tiles:
    fmt = resolve_format("e4m3", ENCODINGS[encoding].fnuz)
    real = F.pad(x.float(), (0, 0, 0, -x.shape[2] % TOKENS))
    real = real.reshape(*x.shape[:2], real.shape[2] // TOKENS, TOKENS * x.shape[3])
    amax = real.abs().amax(3, keepdim=True)
    least = amax.double().clamp(min=LEAST_AMAX) / fmt.max
    scales = least.log2().ceil().exp2().float().where(amax.isfinite(), torch.nan)
    if scale is not None and history is not None:
        scales = scales.where(~(history[0] > 0), scale.reshape(()) * given_scale_factor(fmt))
    scaled = (real * (torch.ones_like(scales) / scales)).clamp(-fmt.max, fmt.max)
    unit = real.new_full((), 1 / given_scale_factor(fmt))
    codes = cast.quantize(scaled.where(~real.isinf(), torch.nan), fmt, unit)[0].view(torch.uint8)
    order = places(x.shape[3], is_v, x.device).flatten().argsort()
    return Tiles(codes[..., order].contiguous().view(encoding), torch.cat((scales, amax), 3))


def values(x: Tiles, is_v: bool, tokens: int, dtype: torch.dtype) -> Tensor:
    codes = x.codes.float()[..., places(x.head_size, is_v, x.codes.device)]
    real = (codes * x.terms[..., :1, None]).flatten(2, 3)[:, :, :tokens]
    return within_range(real, dtype).to(dtype)


def within_range(real: Tensor, dtype: torch.dtype) -> Tensor:
    """The largest values of a dtype round up in FP8, and must not come back as Inf."""
    return real.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)


def attend(operands: Operands, options: Options, earlier: Result | None) -> Result:
    """In fp32. Each tile of keys has its probabilities rounded relative to its largest."""
    q = values(operands.q, False, options.rows, torch.float32)
    padded = operands.k.codes.shape[2] * TOKENS
    k = values(operands.k, False, padded, torch.float32)
    v = values(operands.v, True, padded, torch.float32)
    result = Result(torch.zeros_like(q), q.new_full(q.shape[:3], -torch.inf))
    with torch.autocast(q.device.type, enabled=False):
        for rows, scores in _scores(q, k, options.keys, options.shift, options.scale):
            by_tile = scores.unflatten(3, (-1, TOKENS))
            tops = by_tile.amax(4, keepdim=True).clamp(min=torch.finfo(q.dtype).min)
            top = tops.amax(3, keepdim=True)
            weights = ((by_tile - tops).exp() * _LARGEST_WEIGHT).to(torch.float8_e4m3fn).float()
            weights = (weights * ((tops - top).exp() / _LARGEST_WEIGHT)).flatten(3)
            total = weights.sum(3, keepdim=True)
            weights /= total.where(total != 0, 1)
            result.out[:, :, rows] = _by_group(weights, v[:, :, : weights.shape[3]])
            result.lse[:, :, rows] = (total.log() + top.squeeze(3)).squeeze(3)
    out, lse = result if earlier is None else merged(result, earlier)
    return Result(within_range(out, options.dtype), lse)


def merged(first: Result, second: Result) -> Result:
    """Attention over the keys of both."""
    lse = torch.logaddexp(first.lse, second.lse)
    shares = torch.stack((first.lse, second.lse)).softmax(0).where(~lse.isneginf(), 0)[..., None]
    return Result(first.out * shares[0] + second.out * shares[1], lse)


def gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, is_causal: bool, scale: float
) -> Gradients:
    """Of these keys' share in a result, which may cover more keys. They are in fp32."""
    grad, q, k, v, out = (each.float() for each in (grad, q, k, v, result.out))
    of_q, of_k, of_v = (torch.zeros_like(each) for each in (q, k, v))
    keys, key_heads = k.shape[2], k.shape[1]
    with torch.autocast(q.device.type, enabled=False):
        for rows, scores in _scores(q, k, keys, 0 if is_causal else keys, scale):
            seen, own = slice(scores.shape[3]), grad[:, :, rows]
            weights = (scores - result.lse[:, :, rows, None]).exp()
            mean = (own * out[:, :, rows]).sum(3, keepdim=True)
            of_scores = weights * (_by_group(own, v[:, :, seen].mT) - mean) * scale
            of_q[:, :, rows] = _by_group(of_scores, k[:, :, seen])
            for total, left, right in ((of_k, of_scores, q[:, :, rows]), (of_v, weights, own)):
                total[:, :, seen] += _stacked(left, key_heads).mT @ _stacked(right, key_heads)
    return of_q, of_k, of_v


def _scores(
    q: Tensor, k: Tensor, keys: int, shift: int, scale: float
) -> Iterator[tuple[slice, Tensor]]:
    """Of each run of queries, with the tiles of keys that it sees. Masked ones are -Inf."""
    if not (q.numel() and keys):
        return
    run = max(_SCORES_AT_ONCE // (q.shape[0] * q.shape[1] * keys), 16)
    for first in range(max(-shift, 0), q.shape[2], run):
        rows = torch.arange(first, min(first + run, q.shape[2]), device=q.device)
        seen = min(ceil_div(first + len(rows) + shift, TOKENS) * TOKENS, k.shape[2])
        scores = _by_group(q[:, :, first : first + run], k[:, :, :seen].mT) * scale
        hidden = torch.arange(seen, device=q.device) > (rows[:, None] + shift).clamp(max=keys - 1)
        yield slice(first, first + run), scores.masked_fill_(hidden, -torch.inf)


def _by_group(of_queries: Tensor, of_keys: Tensor) -> Tensor:
    """Their product, where several heads of the first share one of the second."""
    return (_stacked(of_queries, of_keys.shape[1]) @ of_keys).view(*of_queries.shape[:3], -1)


def _stacked(of_queries: Tensor, key_heads: int) -> Tensor:
    return of_queries.reshape(len(of_queries), key_heads, -1, of_queries.shape[3])
