"""A whole decoder layer as one plan, for one new token of each sequence.

It replaces the model's own cache update and attention, so it runs only when it is given a
`DecodeCache`, which also vouches that `decode_attention` computes the same.
"""

from typing import Any, NamedTuple

import torch

from twin8.nn.fusion.blocks import AfterAttention, BeforeAttention, Results
from twin8.nn.fusion.context import Forward, Gathered
from twin8.ops.decode import decode_attention
from twin8.ops.kv_cache import rope_into_cache


class AttentionCall(NamedTuple):
    """A layer would call `function(module, q, *cache.update(k, v, layer), mask, **options)`."""

    function: Any
    module: Any
    layer: Any
    mask: Any
    options: dict[str, Any]


def attention_call(function: Any, module: Any, layer: Any, mask: Any, /, **options: Any) -> Any:
    return AttentionCall(function, module, layer, mask, options)


class Scores(NamedTuple):
    """The last arguments of `decode_attention`."""

    scale: float
    window: int | None
    softcap: float | None


class DecodeCache:
    def operands(self, call: AttentionCall, dtype: torch.dtype) -> tuple[Scores, tuple[Any, ...]]:
        """With the tensors of a `KvCache`, and the starts. `dtype` is that of the queries."""
        raise NotImplementedError


class DecodeStep(NamedTuple):
    """From x, cos, sin and a cache's tensors to the layer's output."""

    before: BeforeAttention
    scores: Scores
    after: AfterAttention

    def gather(self, into: Gathered) -> None:
        self.before.gather(into)
        self.after.gather(into)

    def forward(self, f: Forward) -> Results:
        x, cos, sin, *cache, starts = f.take(9)
        joined, _, weights = self.before.project(f, x)
        q = rope_into_cache(joined, *cache, cos, sin, *weights, *self.before.head_norm())
        heads = decode_attention(q, *cache, starts, *self.scores)
        batch, width = heads.shape[0], heads.shape[1] * heads.shape[2]
        return self.after.finish(f, x, heads.as_strided((batch, 1, width), (width, width, 1)))
