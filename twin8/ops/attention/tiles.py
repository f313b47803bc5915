"""Attention's operands in FP8, as attention_tiles.cuh lays them out."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from twin8.common.tensor import ceil_div
from twin8.ops.outputs import Dense, dense
from twin8.ops.views import WIDEST_LOAD

Tensor = torch.Tensor

TOKENS = 128
HEAD_SIZES = (64, 128)
MOST_TOKENS = 2**29  # positions and their sums are 32-bit in the kernels


class Tiles(NamedTuple):
    codes: Tensor  # [batch, heads, tiles, TOKENS * head size], in FP8
    terms: Tensor  # [batch, heads, tiles, 2]: each tile's scale and amax

    @property
    def head_size(self) -> int:
        return self.codes.shape[3] // TOKENS

    def amax(self) -> Tensor:
        return self.terms[..., 1].amax() if self.terms.numel() else self.terms.new_zeros(())


def buffers_for(shape: Sequence[int], encoding: torch.dtype) -> tuple[Dense, Dense]:
    batch, heads, tokens, head_size = shape
    grid = batch, heads, ceil_div(tokens, TOKENS)
    return dense((*grid, TOKENS * head_size), encoding), dense((*grid, 2), torch.float32)


def real_buffer(shape: Sequence[int], dtype: torch.dtype, by_token: bool) -> Dense:
    """With `by_token`, all heads of a token lie together, as projections leave them."""
    batch, heads, tokens, head_size = shape
    if not by_token:
        return dense(shape, dtype)
    of_batch, of_token, of_head, _ = dense((batch, tokens, heads, head_size), dtype).strides
    return Dense(tuple(shape), (of_batch, of_head, of_token, 1), dtype)


def empty(like: Tensor, buffer: Dense) -> Tensor:
    return like.new_empty_strided(buffer.shape, buffer.strides, dtype=buffer.dtype)


def laid_out(x: Tensor, dtype: torch.dtype, by_token: bool) -> Tensor:
    """`x` itself if it is such a `real_buffer`, or else a copy."""
    buffer = real_buffer(x.shape, dtype, by_token)
    fits = x.dtype == dtype and x.stride() == buffer.strides and x.data_ptr() % WIDEST_LOAD == 0
    return x if fits else empty(x, buffer).copy_(x)


def places(head_size: int, by_channel: bool, device: torch.device) -> Tensor:
    """Where each [token, channel] lies in a tile."""
    token = torch.arange(TOKENS, device=device)[:, None]
    channel = torch.arange(head_size, device=device)
    slot = token & ~14 | (token & 8) >> 2 | (token & 6) << 1
    row_bytes = TOKENS if by_channel else head_size
    place = channel * row_bytes + slot if by_channel else token * row_bytes + channel
    return place ^ (place >> 7 & row_bytes // 16 - 1) << 4
