"""The arguments and results of attention's ops."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from twin8.ops.attention.tiles import Tiles

Tensor = torch.Tensor

OPERANDS_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor v_scales, Tensor? q_bounds, Tensor? k_bounds, "
    "Tensor? sinks"
)
OPTIONS_SCHEMA = (
    "SymInt keys, SymInt value_size, SymInt first, SymInt last, float scale, float softcap, "
    "ScalarType dtype, bool by_token, bool is_partial"
)


class Operands(NamedTuple):
    q: Tensor  # [batch, heads, rows, head size]
    k: Tensor
    v: Tensor
    v_scales: Tensor
    q_bounds: Tensor | None = None  # cumulative lengths, which part a batch of one into sequences
    k_bounds: Tensor | None = None
    sinks: Tensor | None = None  # [heads], in fp32

    @property
    def tiles(self) -> Tiles:
        return Tiles(self.k, self.v, self.v_scales)


class Options(NamedTuple):
    """Query i sees the keys from i + first to i + last.

    With bounds, i counts within a sequence, from its number of keys less its number of queries.
    """

    keys: int
    value_size: int
    first: int
    last: int
    scale: float
    softcap: float  # 0 for none
    dtype: torch.dtype  # of the results
    by_token: bool  # see `empty_real`
    is_partial: bool = False  # the results are in fp32, and will be merged with those of other keys

    @property
    def is_anchored(self) -> bool:
        """Whether q's gradient is corrected, as `Gradients` says. Under a cap, no sum is known."""
        return not self.softcap > 0 and not self.is_partial


class Result(NamedTuple):
    out: Tensor  # [batch, heads, rows, value size]
    lse: Tensor  # [batch, heads, rows], in fp32


class Gradients(NamedTuple):
    """A row's score gradients have a known sum, which rounding misses by a little.

    That error times the keys' common part would swamp q's gradient, so it is taken out along the
    row's `anchors`. Partial results leave this to whoever merges them.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    score_sums: (
        Tensor  # [batch, heads, rows], with the sink's; in all they should be the LSE's gradient
    )
    sinks: Tensor  # [batch, heads, rows]: each row's share of its sink's gradient


def split(arguments: Sequence[Any]) -> tuple[Operands, Options, Sequence[Any]]:
    """An op's arguments start with the operands and the options."""
    operands, end = len(Operands._fields), len(Operands._fields) + len(Options._fields)
    return Operands(*arguments[:operands]), Options(*arguments[operands:end]), arguments[end:]


def band(is_causal: bool, window: int | None, offset: int, rows: int, keys: int) -> tuple[int, int]:
    """`first` and `last`. `offset` is the first query's position less the first key's."""
    if not is_causal:
        return -rows, keys
    first = -rows if window is None else max(min(offset - window + 1, keys), -rows)
    return first, max(min(offset, keys), -rows)
