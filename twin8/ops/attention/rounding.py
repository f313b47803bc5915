"""The definition of how attention rounds its values and its output's gradient to FP8."""

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F

from twin8.common.formats import ENCODINGS, LEAST_AMAX, given_scale_factor, resolve_format
from twin8.common.tensor import ceil_div
from twin8.ops.attention import tiles
from twin8.ops.attention.tiles import HEAD_MULTIPLE, TOKENS, Tiles
from twin8.ops.cast import reference as cast

Tensor = torch.Tensor

_BINADES = 8  # the tokens' own scales that one scale can stand for
_FINEST_STEP = 448 * 4  # a token has no finer steps than this many to the largest code


class Span(NamedTuple):
    """The tokens of one sequence, or a gap: those before the first or after the last."""

    start: int
    length: int
    first_slot: int
    is_gap: bool

    @property
    def slots(self) -> slice:
        return slice(self.first_slot, self.first_slot + ceil_div(self.length, TOKENS))


def spans(bounds: Tensor | None, tokens: int) -> list[Span]:
    if bounds is None:
        return [Span(0, tokens, 0, False)]
    ends = [0, *bounds.clamp(0, tokens).tolist(), tokens]
    return [
        Span(start, max(end - start, 0), start // TOKENS + i, i in (0, len(bounds)))
        for i, (start, end) in enumerate(itertools.pairwise(ends))
    ]


def tiles_of(
    k: Tensor,
    v: Tensor,
    bounds: Tensor | None,
    encoding: torch.dtype,
    scale: Tensor | None,
    history: Tensor | None,
) -> Tiles:
    """Once `history` holds a maximum, the delayed `scale` replaces the measured ones."""
    made = tiles.empty_tiles(k, v, bounds, encoding)
    if not made.keys.numel():
        return made
    source = torch.full((made.keys.shape[2] * TOKENS,), k.shape[2], device=k.device)
    for start, length, slot, is_gap in spans(bounds, k.shape[2]) if k.shape[2] else ():
        if not is_gap:
            source[slot * TOKENS :][:length] = torch.arange(start, start + length)
    exists = source.view(-1, TOKENS, 1) < k.shape[2]
    keys, values = (
        F.pad(x, (0, tile.shape[3] // TOKENS - x.shape[3], 0, 1))[:, :, source.view(-1, TOKENS)]
        for x, tile in ((k, made.keys), (v.float(), made.values))
    )

    # A token that is not finite is marked by its scale alone, since 0 times NaN is NaN.
    pieces = keys.unflatten(4, (-1, HEAD_MULTIPLE))
    pieces = pieces.isfinite().all(5).repeat_interleave(HEAD_MULTIPLE, 4)
    is_finite = pieces.all(4, keepdim=True) & values.isfinite().all(4, keepdim=True)
    keys, values = keys.where(pieces, 0), values.where(is_finite, 0)

    fmt = resolve_format("e4m3", ENCODINGS[encoding].fnuz)
    own = _power_of_two_scales(values, fmt.max)
    step = own * (fmt.max / _FINEST_STEP)
    scales = _shared_scales(own, exists & is_finite)
    scaled = (values / step).round() * (step / scales)
    if scale is not None and history is not None:
        given, is_delayed = scale.reshape(()) * given_scale_factor(fmt), history[0] > 0
        scaled = scaled.where(~is_delayed, (values * (1 / given)).clamp(-fmt.max, fmt.max))
        scales = scales.where(~is_delayed, given)
    scaled += 0.0  # which turns -0 into 0
    codes = cast.quantize(scaled, fmt, values.new_full((), 1 / given_scale_factor(fmt)))[0]

    scales = scales.where(is_finite, torch.nan).where(exists, 0).squeeze(4)
    least = scales.where(scales > 0, torch.inf).amin(3, keepdim=True)
    largest = scales.amax(3, keepdim=True)
    ends = largest, least.where(least.isfinite(), largest), torch.zeros_like(scales[..., :2])
    made.keys[..., tiles.key_places(keys.shape[4], k.device)] = keys
    places = tiles.value_places(values.shape[4], k.device)
    made.values.view(torch.uint8)[..., places] = codes.view(torch.uint8)
    return made._replace(scales=torch.cat((scales, *ends), 3))


def _power_of_two_scales(rows: Tensor, largest: float) -> Tensor:
    least = rows.abs().amax(-1, keepdim=True).double().clamp(min=LEAST_AMAX) / largest
    return least.log2().ceil().exp2().float()


def _shared_scales(own: Tensor, counts: Tensor) -> Tensor:
    """Tokens share the largest scale that holds their rounded values exactly.

    If that is not one scale for the whole tile, they are parted where no token has a binade.
    """
    binade = own.log2().round()
    top = binade.where(counts, -torch.inf).amax(3, keepdim=True)
    is_uniform = top - binade.where(counts, torch.inf).amin(3, keepdim=True) < _BINADES
    shared = top.expand_as(own).clone()
    if not is_uniform.all():
        mixed = ~is_uniform[..., 0, 0]
        taken, end = binade.where(counts, torch.nan)[mixed].mT, binade[mixed]
        while (goes_on := (taken == end + 1).any(2, keepdim=True)).any():
            end += goes_on
        shared[mixed] = end - (end - binade[mixed]) // _BINADES * _BINADES
    return shared.exp2().where(counts, 1)


def real_values(x: Tiles, span: Span, head_size: int, value_size: int) -> tuple[Tensor, ...]:
    """A sequence's keys and values in fp32, in whole tiles, and whether each token was finite."""
    keys, codes, scales = (each[:, :, span.slots] for each in x)
    scales = scales[..., :TOKENS].flatten(2)
    keys = keys[..., tiles.key_places(head_size, keys.device)].flatten(2, 3).float()
    codes = codes.float()[..., tiles.value_places(value_size, keys.device)].flatten(2, 3)
    values = within_range(codes * scales.nan_to_num(0)[..., None], torch.float32)
    return keys, values, ~scales.isnan()


def rounded_rows(x: Tensor) -> Tensor:
    """In fp32, after rounding each row to e4m3 at its own scale, in either encoding."""
    scales = _power_of_two_scales(real := x.float(), 448)
    return (real / scales).to(torch.float8_e4m3fn).float() * scales


def within_range(real: Tensor, dtype: torch.dtype) -> Tensor:
    """The largest values of a dtype round up in FP8, and must not come back as Inf."""
    return real.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
