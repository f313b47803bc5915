"""The symbols that stand for tensors in a trace, and for all else that may differ between calls."""

import functools
import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, NoReturn

from twin8.nn import extensions
from twin8.nn.fusion.graph import Node, mapped

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "pow")
_VARIES = "depends on a value that may differ from call to call"
_UNFOLLOWED = "uses an object in a way that a trace cannot follow"
# The special methods of a stand-in, with what it says of each that it is not given.
_REFUSALS = {
    **dict.fromkeys(("getattribute", "call", "iter", "getitem", "repr", "hash"), _UNFOLLOWED),
    **dict.fromkeys(("neg", *_ARITHMETIC, *(f"r{each}" for each in _ARITHMETIC)), _UNFOLLOWED),
    **dict.fromkeys(("bool", "len", "contains", "eq", "lt", "le", "gt", "ge", "index"), _VARIES),
    **dict.fromkeys((f"i{each}" for each in _ARITHMETIC), "changes a value in place"),
    **dict.fromkeys(("setattr", "delattr", "setitem"), "assigns to an attribute or an item"),
    **dict.fromkeys(("matmul", "invert", "and", "or"), "uses an operator that cannot be fused"),
}
_LENT = "**"  # the key, in a dict that a recorded call was given, of the symbol for that dict


class UntraceableError(Exception):
    """Its message completes "its forward ..."."""


def refuse(what: str) -> NoReturn:
    raise UntraceableError(what)


class StandIn:
    """Allows only the uses that it is given, which are named as Python's special methods are.

    Python's defaults would answer for the real object.
    """

    def __init__(self, meaning: object, **uses: Callable[..., Any]) -> None:
        object.__setattr__(self, "meaning", meaning)  # as an op's argument
        object.__setattr__(self, "uses", uses)


def _special(name: str) -> Callable[..., Any]:
    def method(self: object, /, *args: object, **kwargs: object) -> Any:
        if (use := object.__getattribute__(self, "uses").get(name)) is None:
            refuse(_REFUSALS[name])
        return use(self, *args, **kwargs)

    return method


for _name in _REFUSALS:
    setattr(StandIn, f"__{_name}__", _special(_name))


def meaning_of(value: Any) -> Any:
    if type(value) is not StandIn:
        return value
    if (meaning := object.__getattribute__(value, "meaning")) is NotImplemented:
        refuse("passes on something that a trace cannot follow")
    return meaning


def as_function(function: Callable[..., Any]) -> Any:
    return StandIn(
        NotImplemented, call=lambda _, /, *a, **k: function(*a, **k), bool=lambda _: True
    )


class Method(NamedTuple):
    name: str

    def __call__(self, owner: object, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, self.name)(*args, **kwargs)


class WithKeywords(NamedTuple):
    """A call that also takes `**keywords`, a dict that an earlier call may have changed."""

    function: Any

    def __call__(self, owner: object, keywords: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(owner, *args, **kwargs, **keywords)


def call_wrapped(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    for wrapped in extensions.call_wrappers:
        function = wrapped(function)
    return function(*args, **kwargs)


def _pair(value: Any) -> tuple[Any, Any]:
    first, second = value
    return first, second


class Recorder:
    """Records a node for each use of a symbol.

    A trace cannot know whether two dtypes are equal, so it is told the answer. Nor can it see
    `is None`, so it can be told the `nones`: the places of the nodes whose values are None.
    """

    def __init__(self, dtypes_are_equal: bool, nones: Collection[int] = ()) -> None:
        self.nodes: list[Node] = []
        self.compared_dtypes, self._dtypes_are_equal, self._nones = False, dtypes_are_equal, nones
        self._unused: dict[object, str] = {}  # the attributes that were only read, with their names

    def finish(self) -> None:
        """What is read and never used may have been tested with `is`, which no symbol can see."""
        for node in self.nodes if self._unused else ():
            for operand in node.operands():
                self._unused.pop(operand, None)
        for name in self._unused.values():
            refuse(f"depends on the {name} of a tensor or an argument")

    def node(self, op: str, function: Any, /, *args: Any, **kwargs: Any) -> Node:
        self.nodes.append(Node(op, function, *mapped((args, kwargs), meaning_of)))
        return self.nodes[-1]

    def record(self, op: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        node = self.node(op, function, *args, **kwargs)
        return None if len(self.nodes) - 1 in self._nones else StandIn(node, **self._uses)

    @functools.cached_property
    def _uses(self) -> dict[str, Callable[..., Any]]:
        """Of every symbol."""
        uses: dict[str, Callable[..., Any]] = {"getattribute": self._attribute, "iter": self._items}
        for name in (*_ARITHMETIC, "neg", "getitem"):
            uses[name] = functools.partial(self.record, name, getattr(operator, name))
        for name in _ARITHMETIC:
            uses[f"r{name}"] = functools.partial(lambda use, b, a: use(a, b), uses[name])
        uses |= {"call": functools.partial(self._call_method, "__call__")}
        return uses | {"imul": self._multiply_in_place, "eq": self._compare}

    def method(self, owner: object, name: str) -> Any:
        """It is recorded, and not looked into."""
        call = functools.partial(self._call_method, name, owner)
        return StandIn(NotImplemented, call=lambda _, /, *a, **k: call(*a, **k))

    def _call_method(self, name: str, owner: object, /, *args: Any, **kwargs: Any) -> Any:
        self._unused.pop((meaning_of(owner), name), None)
        if name == "size" and not (args or kwargs):
            return self._attribute(owner, "shape")
        args, kwargs = tuple(map(self._lent, args)), {k: self._lent(v) for k, v in kwargs.items()}
        function = call_wrapped if name == "__call__" else Method(name)
        if _LENT not in kwargs:
            return self.record(name, function, owner, *args, **kwargs)
        keywords = _take_lent(kwargs)
        return self.record("call", WithKeywords(function), owner, keywords, *args, **kwargs)

    def _lent(self, value: Any) -> Any:
        """A paged KV cache changes the keywords that attention gets, so a replay has one dict."""
        if type(value) is not dict:
            return value
        if _LENT not in value:
            value[_LENT] = self.record("dict", dict, value)
        symbol = _take_lent(others := dict(value))
        return refuse("changes a dict that it has passed on") if others else symbol

    def _attribute(self, symbol: object, name: str) -> Any:
        if name == "shape":
            index = functools.partial(self._index_shape, symbol)
            return StandIn(NotImplemented, getitem=index, iter=lambda _: iter(self._sizes(symbol)))
        if name in ("dtype", "device"):
            fact = self.record(name, _ATTRIBUTES[name], symbol)
            self._unused[meaning_of(fact)] = name
            return fact
        self._unused[meaning_of(symbol), name] = name
        return self.method(symbol, name)

    def _index_shape(self, symbol: object, _: object, index: Any) -> Any:
        if type(index) is slice:
            return self._sizes(symbol)[index]
        return self.record("size", Method("size"), symbol, index)

    def _sizes(self, symbol: object) -> tuple[Any, ...]:
        """The node says that it took the tensor to be [batch, length, width]."""
        self.node("has_three_dims", None, symbol)
        return tuple(self.record("size", Method("size"), symbol, dim) for dim in range(3))

    def _items(self, symbol: object) -> Iterator[Any]:
        """All that decoder layers unpack is pairs. A replay checks that it is one."""
        pair = self.record("pair", _pair, symbol)
        return iter((pair[0], pair[1]))

    def _multiply_in_place(self, symbol: object, factor: object) -> Any:
        if meaning_of(symbol).term[0] not in ("linear", "silu", "relu", "gelu"):
            refuse("may write to a tensor that it was given")
        product = self.node("mul", operator.mul, symbol, factor)
        object.__setattr__(symbol, "meaning", product)
        return symbol

    def _compare(self, *symbols: object) -> bool:
        if any(getattr(meaning_of(each), "term", "?")[0] != "dtype" for each in symbols):
            refuse(_VARIES)
        for each in symbols:
            self._unused.pop(meaning_of(each), None)
        self.compared_dtypes = True
        return self._dtypes_are_equal


def _take_lent(items: dict[str, Any]) -> Any:
    """Removes the items of a dict that was lent, and gives the symbol for it."""
    symbol = items.pop(_LENT)
    for key, value in meaning_of(symbol).args[0].items():
        if key not in items or mapped(items.pop(key), meaning_of) != value:
            refuse("changes a dict that it has passed on")
    return symbol


_ATTRIBUTES = {name: operator.attrgetter(name) for name in ("dtype", "device")}
