"""The symbols that stand for tensors in a trace, and for all else that may differ between calls."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from twin8.nn import extensions
from twin8.nn.fusion.graph import Node, mapped

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "pow")
_USES = ("getattribute", "call", "iter", "getitem", "len", "contains", "bool", "eq", "neg", "imul")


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
            refuse(f"uses __{name}__ in a way that a trace cannot follow")
        return use(self, *args, **kwargs)

    return method


for _name in (*_USES, *_ARITHMETIC, *(f"r{each}" for each in _ARITHMETIC)):
    setattr(StandIn, f"__{_name}__", _special(_name))
for _name in ("setattr", "delattr", "repr", "hash", "iadd", "isub", "itruediv", "ipow"):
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


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    for wrapped in extensions.call_wrappers:
        function = wrapped(function)
    return function(*args, **kwargs)


def _pair(value: Any) -> tuple[Any, Any]:
    first, second = value
    return first, second


class Recorder:
    """Records a node for each use of a symbol.

    A trace cannot know whether two dtypes are equal, so it is told the answer.
    """

    def __init__(self, dtypes_are_equal: bool) -> None:
        self.nodes: list[Node] = []
        self.compared_dtypes, self._dtypes_are_equal = False, dtypes_are_equal

    def node(self, op: str, function: Any, /, *args: Any, **kwargs: Any) -> Node:
        self.nodes.append(Node(op, function, *mapped((args, kwargs), meaning_of)))
        return self.nodes[-1]

    def record(self, op: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        uses: dict[str, Callable[..., Any]] = {"getattribute": self._attribute, "iter": self._items}
        for name in (*_ARITHMETIC, "neg", "getitem"):
            uses[name] = functools.partial(self.record, name, getattr(operator, name))
        for name in _ARITHMETIC:
            uses[f"r{name}"] = functools.partial(lambda use, b, a: use(a, b), uses[name])
        uses |= {"call": functools.partial(self.record, "call", _call)}
        uses |= {"imul": self._multiply_in_place, "eq": self._compare}
        return StandIn(self.node(op, function, *args, **kwargs), **uses)

    def method(self, owner: object, name: str) -> Any:
        """It is recorded, and not looked into."""
        call = functools.partial(self.record, name, Method(name), owner)
        return StandIn(NotImplemented, call=lambda _, /, *a, **k: call(*a, **k))

    def _attribute(self, symbol: object, name: str) -> Any:
        if name == "shape":
            index = functools.partial(self._index_shape, symbol)
            return StandIn(NotImplemented, getitem=index, iter=lambda _: iter(self._sizes(symbol)))
        if name in ("dtype", "device"):
            return self.record(name, _ATTRIBUTES[name], symbol)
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
            refuse("depends on a value that may differ from call to call")
        self.compared_dtypes = True
        return self._dtypes_are_equal


_ATTRIBUTES = {name: operator.attrgetter(name) for name in ("dtype", "device")}
