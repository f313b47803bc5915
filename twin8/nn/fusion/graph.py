"""The ops that a trace records, patterns to find in them, and a way to run the others again."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

# The names of positional arguments that callers also give by keyword, after the first.
_PARAMETERS = {
    **{"mean": ("dim", "keepdim"), "cat": ("dim",), "unsqueeze": ("dim",), "to": ("dtype",)},
    "chunk": ("chunks", "dim"),
    **{"silu": ("inplace",), "relu": ("inplace",), "gelu": ("approximate",)},
    **{"dropout": ("p", "training", "inplace"), "rms_norm": ("normalized_shape", "weight", "eps")},
}
_COMMUTATIVE = ("add", "mul")
FACTS = ("input", "tensor", "size", "dtype", "device", "has_three_dims")  # they compute nothing


class Slot(NamedTuple):
    """One of the objects that the trace read from, such as a module."""

    number: int


class Node:
    """`function(*args, **kwargs)`. Patterns see its `term`, which is its op and its operands."""

    def __init__(self, op: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]):
        self.function, self.args, self.kwargs = function, tuple(args), dict(kwargs)
        operands, by_name = list(args), dict(kwargs)
        for name in _PARAMETERS.get(op, ())[max(len(args) - 1, 0) :]:
            if name not in by_name:
                break
            operands.append(by_name.pop(name))
        if op in ("silu", "relu"):  # in place or not, since a pattern reads its input only once
            operands = operands[:1]
        if op == "dropout":
            operands += (0.5, True, False)[len(operands) - 1 :]
        if op in ("view", "reshape"):
            sizes = operands[1] if len(operands) == 2 else tuple(operands[1:])
            op, operands = "view", [operands[0], sizes]
        self.term: tuple[Any, ...] = ("call" if by_name else op, *operands)

    def operands(self) -> list["Node"]:
        return list(nodes_in((self.args, self.kwargs)))


def nodes_in(value: object) -> Iterator[Node]:
    if isinstance(value, Node):
        yield value
    elif isinstance(value, slice):
        yield from nodes_in((value.start, value.stop, value.step))
    elif isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from nodes_in(each)


def reached(
    values: Iterable[Any], ends: Collection[Node] = (), through_facts: bool = False
) -> set[Node]:
    """The nodes that they are computed from, themselves included, as far back as the ends."""
    found, waiting = set[Node](), list(nodes_in(list(values)))
    while waiting:
        if (node := waiting.pop()) not in found and node not in ends:
            found.add(node)
            if through_facts or node.term[0] not in FACTS:
                waiting += node.operands()
    return found


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """With each leaf of its tuples, lists, dicts and slices changed."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([mapped(each, change) for each in value])
    if kind is dict:
        return {name: mapped(each, change) for name, each in value.items()}
    if kind is slice:
        return slice(*mapped((value.start, value.stop, value.step), change))
    return change(value)


def uncast(value: Any) -> Any:
    """Looks through what changes at most a rounding: a cast to fp32 or to a tensor's dtype."""
    match getattr(value, "term", None):
        case ("float", x) | ("type_as", x, _) | ("to", x, torch.float32 | Node(term=("dtype", _))):
            return uncast(x)
        case ("dropout", x, p, training, False) if p == 0 or training is False:
            return uncast(x)
    return value


class Hole(str):
    """In a pattern, it matches anything, but the same thing wherever it comes."""


class Term(tuple[Any, ...]):
    """In a pattern, it matches a node: `Term("mul", a, b)`."""

    def __new__(cls, *parts: Any) -> "Term":
        return super().__new__(cls, parts)


def matches(pattern: Any, value: Any, found: Mapping[str, Any] = {}) -> Iterator[dict[str, Any]]:
    """Each way to fill the pattern's holes, beside those already `found`."""
    value = uncast(value)
    if isinstance(pattern, Hole):
        if found.get(pattern, value) == value:
            yield {**found, pattern: value}
    elif isinstance(pattern, Term):
        if isinstance(value, Node) and value.term[0] == pattern[0]:
            yield from matches(pattern[1:], value.term[1:], found)
            if pattern[0] in _COMMUTATIVE:
                yield from matches(pattern[1:], value.term[:0:-1], found)
    elif isinstance(pattern, slice) and isinstance(value, slice):
        parts = ((each.start, each.stop, each.step) for each in (pattern, value))
        yield from matches(*parts, found)  # type: ignore[call-arg,arg-type]
    elif isinstance(pattern, tuple) and pattern and type(value) in (tuple, list) and value:
        for so_far in matches(pattern[0], value[0], found):
            yield from matches(pattern[1:], tuple(value[1:]), so_far)
    elif pattern == value:
        yield dict(found)


class Value(NamedTuple):
    """A value that a `Replay` was given or has computed, by its place among those."""

    number: int


class Replay(NamedTuple):
    """The ops that stay the model's own, such as the KV cache's update and attention itself."""

    steps: tuple[tuple[Any, tuple[Any, ...], dict[str, Any]], ...]
    result: Value

    @classmethod
    def of(
        cls, nodes: Sequence[Node], given: Mapping[Node, int], result: Node, count: int
    ) -> "Replay":
        """`given` has the places of nodes among the `count` values that `run` takes."""
        places = {**given, **{node: count + i for i, node in enumerate(nodes)}}

        def placed(leaf: object) -> object:
            return Value(places[leaf]) if isinstance(leaf, Node) else leaf

        steps = (mapped((node.function, node.args, node.kwargs), placed) for node in nodes)
        return cls(tuple(steps), Value(places[result]))

    def run(self, values: list[Any], objects: Mapping[int, Any]) -> Any:
        def resolved(leaf: Any) -> Any:
            kind = type(leaf)
            return values[leaf[0]] if kind is Value else objects[leaf[0]] if kind is Slot else leaf

        for function, args, kwargs in self.steps:
            values.append(function(*mapped(args, resolved), **mapped(kwargs, resolved)))
        return values[self.result.number]
