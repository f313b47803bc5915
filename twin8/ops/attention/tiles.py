"""Attention's keys and values in tiles, as attention_tiles.cuh lays them out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from twin8.common.formats import resolve_format
from twin8.common.target import Target, computes_in_fnuz
from twin8.common.tensor import ceil_div
from twin8.ops.views import WIDEST_LOAD
from twin8.runtime.buffers import dense_strides

Tensor = torch.Tensor

TOKENS = 128  # of a tile
ROW_BYTES = 128
CHUNK = 64  # the 16-bit channels in a row
SCALES = TOKENS + 4  # each token's, then the largest and the least, and padding
HEAD_MULTIPLE, WIDEST_HEAD = 8, 256
MOST_TOKENS = 2**29  # positions and their sums are 32-bit in the kernels


class Tiles(NamedTuple):
    """Each is [batch, heads, slots, the elements of a tile]."""

    keys: Tensor  # in their own dtype
    values: Tensor  # in FP8
    scales: Tensor  # of the values


def encoding_of(target: Target) -> torch.dtype:
    return resolve_format("e4m3", computes_in_fnuz(target.arch)).dtype


def padded_key_size(size: int) -> int:
    return ceil_div(int(size), CHUNK) * CHUNK


def padded_value_size(size: int) -> int:
    return max(1 << (int(size) - 1).bit_length(), CHUNK)


def slots_for(tokens: int, bounds: Any, tile_tokens: int = TOKENS) -> int:
    """Room for the tiles of one head, whatever the lengths that `bounds` holds."""
    if bounds is None:
        return ceil_div(tokens, tile_tokens)
    return tokens // tile_tokens + bounds.shape[0] + 1  # type: ignore[no-any-return]


def empty_tiles(k: Tensor, v: Tensor, bounds: Tensor | None, encoding: torch.dtype) -> Tiles:
    grid = *k.shape[:2], slots_for(k.shape[2], bounds)
    return Tiles(
        k.new_empty((*grid, TOKENS * padded_key_size(k.shape[3]))),
        k.new_empty((*grid, TOKENS * padded_value_size(v.shape[3])), dtype=encoding),
        k.new_empty((*grid, SCALES), dtype=torch.float32),
    )


def empty_real(beside: Tensor, shape: Sequence[int], dtype: torch.dtype, by_token: bool) -> Tensor:
    """With `by_token`, all heads of a token lie together, as projections leave them."""
    return beside.new_empty_strided(shape, _strides(shape, by_token), dtype=dtype)


def laid_out(x: Tensor, dtype: torch.dtype, by_token: bool) -> Tensor:
    """`x` itself if `empty_real` could have made it, or else such a copy."""
    fits = x.stride() == _strides(x.shape, by_token) and x.data_ptr() % WIDEST_LOAD == 0
    return x if fits and x.dtype == dtype else empty_real(x, x.shape, dtype, by_token).copy_(x)


def _strides(shape: Sequence[int], by_token: bool) -> tuple[int, ...]:
    batch, heads, tokens, head_size = shape
    of_batch, of_token, of_head, _ = dense_strides((batch, tokens, heads, head_size))
    return (of_batch, of_head, of_token, 1) if by_token else dense_strides(shape)


def key_places(size: int, device: torch.device) -> Tensor:
    """Where each [token, channel] lies in a tile of keys."""
    token, channel = _tokens_and_channels(size, device)
    return _swizzled(channel // CHUNK * TOKENS + token, channel % CHUNK * 2) // 2


def value_places(size: int, device: torch.device) -> Tensor:
    token, channel = _tokens_and_channels(size, device)
    row = channel & ~30 | (channel & 6) << 2 | (channel & 24) >> 2
    return _swizzled(row, token & ~14 | (token & 8) >> 2 | (token & 6) << 1)


def _tokens_and_channels(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.arange(TOKENS, device=device)[:, None], torch.arange(size, device=device)


def _swizzled(row: Tensor, byte: Tensor) -> Tensor:
    return row * ROW_BYTES + (byte ^ (row & 7) << 4)
