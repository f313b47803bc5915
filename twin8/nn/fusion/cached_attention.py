"""Finds out whether a layer's attention is just a cache's update and a call of a function."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from twin8.nn.fusion.decoding import AttentionCall, attention_call
from twin8.nn.fusion.graph import Hole, Node, Replay, Term, matches, reached
from twin8.nn.fusion.symbols import Method, WithKeywords, call_wrapped
from twin8.nn.fusion.trace import Graph

_RESULT = Hole("result")
_FIRST, _SECOND = (Term("getitem", Term("pair", _RESULT), item) for item in (0, 1))
_BY_TOKEN = Term("view", _FIRST, (Hole("batch"), Hole("length"), Hole("width")))


class CachedAttention(NamedTuple):
    cache: int  # its place among the arguments
    replay: Replay

    def call(self, arguments: list[Any], objects: Mapping[int, Any]) -> AttentionCall:
        return self.replay.run([*arguments], objects)  # type: ignore[no-any-return]


def cached_attention_in(graph: Graph, heads: list[Node], attended: Node) -> CachedAttention | None:
    """`heads` are q, k and v, after RoPE."""
    by_token = attended.term[1] if attended.term[0] == "contiguous" else attended
    if (call := _source(_BY_TOKEN, by_token)) is None:
        return None
    has_keywords = call.function == WithKeywords(call_wrapped)
    if not (has_keywords or call.function is call_wrapped) or len(call.args) != 6 + has_keywords:
        return None
    function, *keywords, module, q, keys, values, mask = call.args
    if (update := _source(_FIRST, keys)) is None or update is not _source(_SECOND, values):
        return None
    is_update = update.function == Method("update") and len(update.args) >= 4
    if not is_update or update.args[0] not in graph.inputs:
        return None
    cache, k, v, layer = update.args[:4]
    describe = WithKeywords(attention_call) if has_keywords else attention_call
    described = Node("call", describe, (function, *keywords, module, layer, mask), call.kwargs)
    given = {node: i for i, node in enumerate(graph.inputs) if node}
    steps = reached([described], given, through_facts=True)
    if [q, k, v] != heads or not steps.isdisjoint(heads):
        return None
    nodes = [*(node for node in graph.nodes if node in steps), described]
    return CachedAttention(given[cache], Replay.of(nodes, given, described, len(graph.inputs)))


def _source(pattern: Term, value: Any) -> Any:
    return next((found[_RESULT] for found in matches(pattern, value)), None)
