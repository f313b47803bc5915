"""One call of the attention kernel, apart from its tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from twin8.ops.attention.tiles import Tiles

Tensor = torch.Tensor
Gradients = tuple[Tensor, Tensor, Tensor]  # of q, k and v


class Result(NamedTuple):
    out: Tensor  # [batch, heads, rows, head size]
    lse: Tensor  # [batch, heads, rows], in fp32


class Operands(NamedTuple):
    q: Tiles
    k: Tiles
    v: Tiles

    @staticmethod
    def of(tensors: Sequence[Tensor]) -> "Operands":
        q_codes, q_terms, k_codes, k_terms, v_codes, v_terms = tensors
        return Operands(Tiles(q_codes, q_terms), Tiles(k_codes, k_terms), Tiles(v_codes, v_terms))

    def amaxes(self) -> Tensor:
        return torch.stack([self.q.amax(), self.k.amax(), self.v.amax()])

    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.q, *self.k, *self.v)


class Options(NamedTuple):
    rows: int
    keys: int
    shift: int  # query i sees the keys up to i + shift; from -rows to keys
    scale: float
    dtype: torch.dtype  # of the result
    by_token: bool  # see `empty_real`


def shift_for(is_causal: bool, offset: int, rows: int, keys: int) -> int:
    """`offset` is the position of the first query less that of the first key."""
    return max(min(offset, keys), -rows) if is_causal else keys
