"""Finds the stages of an MLP or of a decoder layer in a trace, working back from its result."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from twin8.nn.frozen.layer import FrozenLinear
from twin8.nn.fusion.blocks import AfterAttention, BeforeAttention, LoneMlp
from twin8.nn.fusion.cached_attention import CachedAttention, cached_attention_in
from twin8.nn.fusion.frozen import FrozenProjection
from twin8.nn.fusion.graph import (
    FACTS,
    Hole,
    Node,
    Replay,
    Term,
    matches,
    nodes_in,
    reached,
    uncast,
)
from twin8.nn.fusion.stages import Adapter, Mlp, Norm, Projection
from twin8.nn.fusion.trace import Graph
from twin8.nn.selection import shape_of
from twin8.ops.rope import LARGEST_HEAD

Objects = Mapping[int, Any]

X, Y, Z, COS, SIN = map(Hole, ("x", "y", "z", "cos", "sin"))
MODULE, NAME, NUMBER = map(Hole, ("module", "name", "number"))

_WEIGHT = Term("tensor", MODULE, NAME)
_MEAN_SQUARE = Term("mean", Term("pow", X, 2), -1, True)
_UNIT = Term("mul", X, Term("rsqrt", Term("add", _MEAN_SQUARE, NUMBER)))
_NORMS = (  # with whether the weight is zero-centred
    (Term("mul", _UNIT, _WEIGHT), False),
    (Term("mul", _UNIT, Term("add", 1, _WEIGHT)), True),
    (Term("rms_norm", X, (Y,), _WEIGHT, NUMBER), False),
)
_ACTIVATIONS = {"silu": Term("silu", X), "relu": Term("relu", X), "gelu": Term("gelu", X, "tanh")}
_ADAPTED = Term("add", X, Term("mul", Term("linear", Y, Term("linear", MODULE, Z)), NUMBER))
_HALF = Term("floordiv", Term("size", X, -1), 2)
_FIRST, _SECOND = (Term("getitem", X, (..., each)) for each in (slice(_HALF), slice(_HALF, None)))
_TURNED = Term("cat", (Term("neg", _SECOND), _FIRST), -1)
_ROPE = Term(
    "add",
    Term("mul", X, Term("unsqueeze", COS, 1)),
    Term("mul", _TURNED, Term("unsqueeze", SIN, 1)),
)
_HEADS = Term("view", X, (Term("size", Y, 0), Term("size", Z, 1), Hole("heads"), NUMBER))


class MismatchError(Exception):
    """Its message says how a module differs from those that can be fused."""


class Argument(NamedTuple):
    """One of a call's arguments, or an item of one."""

    place: int
    item: int | None = None


class Moe(NamedTuple):
    """A block of a router and its experts, which stands in a decoder layer for the MLP."""

    module: int
    item: int | None  # of its output, if that is a pair


class Gate(NamedTuple):
    """`act(gate) * up`, of the two halves of the experts' first projection."""

    act: str


class DecoderLayer(NamedTuple):
    x: int  # its place among the arguments
    angles: tuple[Argument, ...]  # cos and sin
    before: BeforeAttention
    attention: Replay  # it takes the arguments, then q, k and v
    after: AfterAttention
    cached: CachedAttention | None  # if that is just a cache's update and a call
    moe: Moe | None


def mlp_in(graph: Graph, objects: Objects) -> LoneMlp:
    mlp, x = _mlp(graph.result, objects)
    others = set(graph.nodes) - reached([graph.result])
    down = uncast(graph.result) if not mlp.down.adapters else _base_of(graph.result)
    is_alone = x is graph.inputs[0] and all(node.term[0] in FACTS for node in others)
    require(is_alone and _dtype_sources(graph.result) == {down}, _NOT_GATED)
    return LoneMlp(mlp)


def gate_in(graph: Graph, _: Objects) -> Gate:
    gate, up = (Term("getitem", Term("pair", Term("chunk", Z, 2, -1)), half) for half in (0, 1))
    is_alone = all(node.term[0] in FACTS for node in set(graph.nodes) - reached([graph.result]))
    for act, pattern in _ACTIVATIONS.items():
        for found in matches(Term("mul", pattern, up), graph.result, {Z: graph.inputs[0]}):
            if is_alone and any(matches(gate, found[X], found)):
                return Gate(act)
    raise MismatchError("its gate is not just act(gate) * up, with SiLU, ReLU or tanh GELU")


def decoder_layer_in(graph: Graph, objects: Objects) -> DecoderLayer:
    after, moe, x, attended = _after_attention(graph.result, objects)
    require(x in graph.inputs, "its residual connections do not start from its input")
    sources = _dtype_sources(graph.result)
    require(x in sources and "fp32" not in sources, "its residual stream changes dtype")
    before, angles, normed, heads = _before_attention(graph, x, objects)
    ahead = reached(heads, {x, *angles})
    behind = reached([graph.result], {x, attended})
    places = tuple(_argument(each, graph) for each in angles)
    attention = _attention(graph, (x, normed), heads, attended, ahead, behind)
    cached = cached_attention_in(graph, heads, attended)
    return DecoderLayer(graph.inputs.index(x), places, before, attention, after, cached, moe)


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise MismatchError(otherwise)


def _norm(value: Any, objects: Objects, width: int | None = None) -> tuple[Norm | None, Any]:
    """An RMSNorm and its input, or else None and the value itself."""
    for pattern, zero_centred in _NORMS:
        for found in matches(pattern, value):
            if type(found[NUMBER]) in (int, float):
                norm = Norm(found[MODULE].number, found[NAME], float(found[NUMBER]), zero_centred)
                shape = norm.weight(objects).shape
                if len(shape) == 1 and width in (None, shape[0]):
                    return norm, found[X]
    return None, uncast(value)


def _base_of(value: Any) -> Any:
    """What is left of a layer's output without its adapters."""
    found = next(matches(_ADAPTED, value), None)
    return uncast(value) if found is None else _base_of(found[X])


def _projection(values: Sequence[Any], objects: Objects, otherwise: str) -> tuple[Projection, Any]:
    """Of linear layers, with any adapters, that all read one input. It gives that input too."""
    layers, adapters, inputs, dropouts = [], [], [], list[Node]()
    for part, value in enumerate(values):
        while found := next(matches(_ADAPTED, value), None):
            value, x, p = found[X], found[Z], 0.0
            if dropped := next(matches(Term("dropout", X, NUMBER, True, False), x), None):
                require(x not in dropouts, "its adapters share a dropout mask")
                dropouts.append(x)
                x, p = dropped[X], dropped[NUMBER]
            slots = found[MODULE].number, found[Y].number
            is_plain = all(type(objects[s]) is torch.nn.Linear for s in slots)
            is_lora = is_plain and all(objects[s].bias is None for s in slots)
            are_numbers = {type(found[NUMBER]), type(p)} <= {int, float}
            require(is_lora and are_numbers and p < 1, "it has an adapter that is not plain LoRA")
            adapters.append(Adapter(part, *slots, found[NUMBER] / (1 - p), p))
            inputs.append(x)
        found = next(matches(Term("linear", MODULE, X), value), None)
        if found is None:
            raise MismatchError(otherwise)
        layers.append(found[MODULE].number)
        inputs.append(found[X])
    require(len(set(inputs)) == 1, otherwise)
    kind = FrozenProjection if type(objects[layers[0]]) is FrozenLinear else Projection
    return kind(tuple(layers), tuple(adapters)), inputs[0]


_NOT_GATED = "its MLP is not just down(act(gate) * up), with SiLU, ReLU or tanh GELU"


def _mlp(value: Any, objects: Objects) -> tuple[Mlp, Any]:
    down, hidden = _projection([value], objects, _NOT_GATED)
    for act, pattern in _ACTIVATIONS.items():
        for found in matches(Term("mul", pattern, Y), hidden):
            gate_and_up, x = _projection([found[X], found[Y]], objects, _NOT_GATED)
            has_bias = any(objects[slot].bias is not None for slot in gate_and_up.layers)
            require(not has_bias, "gate_proj or up_proj has a bias")
            return Mlp(gate_and_up, act, down), x
    raise MismatchError(_NOT_GATED)


def _moe(value: Any) -> tuple[Moe | None, Any]:
    """With its input."""
    block = Term("moe", MODULE, X)
    for pattern, item in (block, None), (Term("getitem", Term("pair", block), 0), 0):
        for found in matches(pattern, value):
            return Moe(found[MODULE].number, item), found[X]
    return None, None


def _residual(value: Any) -> tuple[Any, Any]:
    """The stream and the branch of `stream + branch`, where the branch is computed from it."""
    for found in matches(Term("add", X, Y), value):
        if found[X] in reached([found[Y]]):
            return found[X], found[Y]
    raise MismatchError("it is not two plain residual connections, one after the other")


def _after_attention(result: Any, objects: Objects) -> tuple[AfterAttention, Any, Any, Any]:
    """It also gives any `Moe`, the layer's input, and attention's output."""
    stream, branch = _residual(result)
    x, first_branch = _residual(stream)
    after_out, projected = _norm(first_branch, objects)
    changed = "a multiplier, a dropout or another op follows its attention's output projection"
    out, attended = _projection([projected], objects, changed)
    after_mlp, mlp, (moe, normed) = None, None, _moe(branch)
    if moe is None:
        after_mlp, branch = _norm(branch, objects)
        mlp, normed = _mlp(branch, objects)
    norm, source = _norm(normed, objects, shape_of(objects[out.layers[0]])[0])
    if norm is None or source is not stream:
        raise MismatchError("its MLP's input is not a plain RMSNorm of the residual stream")
    return AfterAttention(out, after_out, norm, mlp, after_mlp), moe, x, attended


def _heads(value: Any, objects: Objects) -> tuple[Norm | None, dict[str, Any]] | None:
    """A projection as [batch, heads, length, head_dim]. A norm may come before or after that."""
    late, value = _norm(value, objects)
    for transposed in matches(Term("transpose", X, 1, 2), value):
        early, viewed = (late, transposed[X]) if late else _norm(transposed[X], objects)
        for found in matches(_HEADS, viewed):
            return early, found
    return None


def _before_attention(graph: Graph, x: Node, objects: Objects) -> tuple[Any, ...]:
    """It also gives cos and sin, the norm's output, and q, k and v."""
    ropes = {n: found for n in graph.nodes if uncast(n) is n for found in matches(_ROPE, n)}
    angles = {(found[COS], found[SIN]) for found in ropes.values()}
    not_rope = "its RoPE is missing, or does not turn the two halves of whole heads of q and k"
    require(len(ropes) == 2 and len(angles) == 1, not_rope)
    turned = [found[X] for found in ropes.values()]
    require(all(each.term[0] != "getitem" for each in turned), not_rope)
    behind_rope = reached(turned)
    values = [
        node
        for node in graph.nodes
        if node.term[0] == "transpose" and node not in behind_rope and _heads(node, objects)
    ]
    parts: list[Any] = [_heads(each, objects) for each in (*turned, *values)]
    not_heads = "its q, k and v are not just three projections, with an RMSNorm of q and k or none"
    require(len(parts) == 3 and all(parts) and parts[2][0] is None, not_heads)

    qkv, normed = _projection([found[X] for _, found in parts], objects, not_heads)
    widths, (width, *_) = zip(*(shape_of(objects[slot]) for slot in qkv.layers), strict=True)
    norm, source = _norm(normed, objects, width)
    if norm is None or source is not x:
        raise MismatchError("its attention's input is not a plain RMSNorm of the residual stream")
    head_dim = parts[0][1][NUMBER]
    for (_, found), its_width in zip(parts, widths, strict=True):
        is_of_tokens = {found[Y], found[Z]} <= {x, normed}
        is_whole = type(head_dim) is int and head_dim > 0 and its_width % head_dim == 0
        require(is_of_tokens and is_whole and found[NUMBER] == head_dim, not_heads)
    require(head_dim % 2 == 0, not_rope)
    require(head_dim <= LARGEST_HEAD, f"its heads are larger than {LARGEST_HEAD}")

    head_norms = tuple(each for each, _ in parts if each)
    forms = {(n.eps, n.zero_centred, tuple(n.weight(objects).shape)) for n in head_norms}
    are_alike = len(head_norms) == 2 and [shape for *_, shape in forms] == [(head_dim,)]
    require(are_alike or not head_norms, "q and k do not have the same kind of norm")
    heads = [*ropes, *values]
    return BeforeAttention(norm, qkv, head_dim, head_norms), angles.pop(), normed, heads


def _argument(value: Any, graph: Graph) -> Argument:
    if value in graph.inputs:
        return Argument(graph.inputs.index(value))
    for found in matches(Term("getitem", X, NUMBER), value):
        source = next(matches(Term("pair", X), found[X]), found)[X]
        if source in graph.inputs and type(found[NUMBER]) is int:
            return Argument(graph.inputs.index(source), found[NUMBER])
    raise MismatchError("its RoPE's cos and sin are not among its arguments")


def _attention(
    graph: Graph,
    like_x: tuple[Node, Node],
    heads: list[Node],
    attended: Node,
    ahead: set[Node],
    behind: set[Node],
) -> Replay:
    """All that the stages leave. Of their values it may use only q, k and v, and x's sizes."""
    x, given = like_x[0], {node: i for i, node in enumerate([*graph.inputs, *heads]) if node}
    fused, is_more = ahead | behind, "it computes more than a Llama-style layer does"
    for node in graph.nodes:
        op, *operands = node.term
        if op == "size" and uncast(operands[0]) in like_x:
            node.args = x, *operands[1:]
        require(op != "has_three_dims" or uncast(operands[0]) in like_x, is_more)

    pure = (*FACTS, "pair", "getitem")
    own = [node for node in graph.nodes if node not in fused and node.term[0] not in pure]
    steps = reached([attended, *own], given, through_facts=True)
    used = {attended, *(each for step in steps for each in step.operands())}
    last_ahead = max(map(graph.nodes.index, ahead))
    for step in steps:
        reads_x = x in step.operands() or step in fused
        require(step.function and (step.term[0] in FACTS or not reads_x), is_more)
    for node in own:
        # A result that nothing uses may have been compared with None, which no symbol can see.
        is_used = node in used or node.term[0] == "hook"
        require(is_used and graph.nodes.index(node) > last_ahead, is_more)
    in_order = [node for node in graph.nodes if node in steps]
    return Replay.of(in_order, given, attended, len(graph.inputs) + len(heads))


def _dtype_sources(value: Any) -> set[Any]:
    """The inputs, weights and linear layers whose dtypes promote to its own, or "fp32"."""
    match getattr(value, "term", None):
        case None:
            return set()
        case ("float", _) | ("to", _, torch.float32):
            return {"fp32"}
        case ("type_as", _, like) | ("to", _, Node(term=("dtype", like))):
            return _dtype_sources(like)
        case ("input" | "tensor" | "linear", *_):
            return {value}
    return set().union(*map(_dtype_sources, nodes_in(value.args)))
