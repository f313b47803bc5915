"""Attention's operands in FP8, as attention_tiles.cuh lays them out."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from twin8.common.formats import resolve_format
from twin8.common.target import Target, computes_in_fnuz
from twin8.common.tensor import ceil_div
from twin8.ops.views import WIDEST_LOAD
from twin8.runtime.buffers import dense_strides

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


def encoding_of(target: Target) -> torch.dtype:
    return resolve_format("e4m3", computes_in_fnuz(target.arch)).dtype


def empty_tiles(x: Tensor, encoding: torch.dtype) -> Tiles:
    grid = *x.shape[:2], ceil_div(x.shape[2], TOKENS)
    codes = x.new_empty((*grid, TOKENS * x.shape[3]), dtype=encoding)
    return Tiles(codes, x.new_empty((*grid, 2), dtype=torch.float32))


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


def places(head_size: int, by_channel: bool, device: torch.device) -> Tensor:
    """Where each [token, channel] lies in a tile."""
    token = torch.arange(TOKENS, device=device)[:, None]
    channel = torch.arange(head_size, device=device)
    slot = token & ~14 | (token & 8) >> 2 | (token & 6) << 1
    row_bytes = TOKENS if by_channel else head_size
    place = channel * row_bytes + slot if by_channel else token * row_bytes + channel
    return place ^ (place >> 7 & row_bytes // 16 - 1) << 4
