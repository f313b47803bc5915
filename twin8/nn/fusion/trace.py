"""Learns what a module's `forward` computes, and on what that answer rests.

Names cannot tell: many models add a clamp, a multiplier or another norm to Llama's layers. So the
`forward` runs on symbols, with a stand-in for every object that it can reach. A stand-in notes what
is read from it and changes nothing. Whatever it could not watch ends the trace.
"""

import builtins
import copy
import enum
import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from twin8.common.torch_compat import forward_hooks_of
from twin8.distributed.styles import Style, style_of
from twin8.nn import extensions
from twin8.nn.frozen.layer import FrozenLinear
from twin8.nn.fusion.graph import Node, Slot, Value, mapped, nodes_in
from twin8.nn.fusion.guards import (
    ABSENT,
    CONTAINERS,
    Guard,
    Reads,
    attribute_of,
    interception_of,
    names_in,
)
from twin8.nn.fusion.symbols import Recorder, StandIn, as_function, meaning_of, refuse
from twin8.nn.linear import Linear
from twin8.nn.moe.finding import holds_experts

Module = torch.nn.Module

SYMBOL = ...  # in a signature, it stands for any argument but None, True and False

_OPS = {
    **{getattr(F, name): name for name in ("silu", "relu", "gelu", "dropout", "rms_norm")},
    **{
        getattr(torch, name): name for name in ("relu", "mul", "add", "pow", "mean", "rsqrt", "cat")
    },
}
_NEVER_NONE = {
    *("input", "tensor", "linear", "moe", "hook", "dict", "has_three_dims"),
    *_OPS.values(),
    *dir(torch.Tensor),
} - {"__call__"}
_OP_MODULES = "torch.functional", "torch.nn.functional"  # the others of theirs are refused by name
_LINEAR_FORWARDS = torch.nn.Linear.forward, Linear.forward, FrozenLinear.forward
_CONSTANTS = (type(None), int, float, str, enum.Enum, torch.dtype)
_MODULE_LISTS = torch.nn.Sequential, torch.nn.ModuleList


class Graph(NamedTuple):
    inputs: list[Node | None]  # for each argument, positional ones first
    nodes: list[Node]
    result: Any
    compared_dtypes: bool

    def maybe_none(self) -> set[int]:
        """The places of the results of calls, and of the items, that it at most passes on."""
        needed = set(nodes_in([node.args[:1] for node in self.nodes]))
        return {
            place
            for place, node in enumerate(self.nodes)
            if node not in needed and node.term[0] not in _NEVER_NONE
        }

    def outline(self, nones: Collection[int]) -> Any:
        """It is equal for two runs that did the same, apart from having None at these places."""
        places = {node: None if i in nones else Value(i) for i, node in enumerate(self.nodes)}
        calls = [(node.function, node.args, node.kwargs) for node in self.nodes]
        return mapped((calls, self.result), lambda x: places[x] if isinstance(x, Node) else x)


class Tracer:
    """Traces the method that `kind` defines. Each run adds to the reads and to `objects`."""

    def __init__(self, module: Module, kind: type[Module], method: str) -> None:
        self._traced = method
        self._own, self.objects = Reads(kind, 0), {0: module}
        self.intercepted: list[Module] = []  # they were called as if they had no hook or patch
        self.styles: dict[int, Style] = {}  # of tensor parallelism, by slot; they do not count
        self.running: list[Module] = []  # after an error, the last is where it was raised
        self._shared: dict[int, tuple[object, Reads]] = {}
        self._code: list[tuple[FunctionType, CodeType]] = []
        self._stand_ins: dict[int, Any] = {}
        self._recorder, self._root = Recorder(False), None

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any], recorder: Recorder) -> Graph:
        """The arguments are a signature's."""
        self._recorder = recorder
        given = [*args, *kwargs.values()]
        given = [recorder.record("input", None) if each is SYMBOL else each for each in given]
        inputs = [meaning_of(each) if type(each) is StandIn else None for each in given]
        try:
            self._root = self._of_object(self.objects[0], self._own)
            if self._traced == "forward":
                forward = self._method(self._root, self._own.kind, "forward")
            else:  # as the module's forward would find it
                forward = getattr(self._root, self._traced)
            result = forward(
                *given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True))
            )
        finally:  # they refer back to this, which would keep the module alive
            self._root, self._stand_ins = None, {}
        recorder.finish()
        return Graph(inputs, recorder.nodes, meaning_of(result), recorder.compared_dtypes)

    def guard(self) -> Guard:
        return Guard(self._own, [*self._shared.values()], self._code)

    def _new_reads(self, value: object) -> Reads:
        self.objects[slot := len(self.objects)] = value  # type: ignore[assignment]
        return Reads(type(value), slot)

    def _reads_of(self, owner: object, key: object = None) -> Reads:
        """Of an object that copies of the module share."""
        if (identity := id(owner if key is None else key)) not in self._shared:
            self._shared[identity] = owner, self._new_reads(owner)
        return self._shared[identity][1]

    def _read(self, owner: object, reads: Reads, name: str) -> Any:
        value = attribute_of(owner, name)
        if isinstance(value, torch.Tensor):
            reads.shapes[name] = value.shape
            return self._recorder.record("tensor", getattr, Slot(reads.slot), name)
        if type(value) in CONTAINERS and (constants := _constants_in(value)) is not None:
            reads.values[name] = copy.copy(value)
            return constants
        is_shared = isinstance(value, (*_CONSTANTS, ModuleType)) or callable(value)
        # torch.compile cannot tell a partial by its identity.
        if isinstance(value, Module | functools.partial) or not (is_shared or value is ABSENT):
            if name not in reads.objects:
                reads.objects[name] = self._new_reads(value)
            if type(value) in (*CONTAINERS, torch.nn.ModuleDict):
                return self._of_dict(value, reads.objects[name])
            of_kind = self._of_partial if type(value) is functools.partial else self._of_object
            return of_kind(value, reads.objects[name])
        reads.values[name] = value
        if value is ABSENT:
            raise AttributeError(name)
        return self._of_shared(value)

    def _of_shared(self, value: Any) -> Any:
        if isinstance(value, _CONSTANTS):
            return value
        if id(value) not in self._stand_ins:  # so that `is` gives what it would
            uses: dict[str, Callable[..., Any]] = {"bool": lambda _: True}
            uses["getattribute"] = lambda _, name: self._read(value, self._reads_of(value), name)
            uses["call"] = lambda _, /, *args, **kwargs: self._call(value, args, kwargs)
            self._stand_ins[id(value)] = StandIn(value, **uses)
        return self._stand_ins[id(value)]

    def _of_partial(self, value: "functools.partial[Any]", reads: Reads) -> Any:
        if value.args:
            refuse("calls a partial with positional arguments")
        reads.values["keywords"] = dict(value.keywords)
        options = {name: self._of_shared(each) for name, each in value.keywords.items()}
        return as_function(functools.partial(self._read(value, reads, "func"), **options))

    def _of_dict(self, value: Any, reads: Reads) -> Any:
        """Of objects, by their names. Any other container of objects allows no use."""

        def names() -> tuple[str, ...]:
            reads.children = names_in(value)
            return reads.children

        if not isinstance(value, dict | torch.nn.ModuleDict):
            return StandIn(NotImplemented)
        return StandIn(
            NotImplemented,
            getitem=lambda _, name: self._read(value, reads, name),
            iter=lambda _: iter(names()),
            contains=lambda _, name: name in names(),
            getattribute=lambda _, name: (
                names if name == "keys" else refuse(f"uses a dict's {name}")
            ),
        )

    def _of_object(self, value: Any, reads: Reads) -> Any:
        def read(stand_in: object, name: str) -> Any:
            if name == "__class__":  # which changes when a module is fused
                return self._of_shared(reads.kind)
            if not isinstance(attribute_of(value, name), MethodType):
                return self._read(value, reads, name)
            if not isinstance(value, Module):  # such as the registry of attention functions
                return self._recorder.method(stand_in, name)
            if name in vars(value):
                return self._read(value, reads, name)
            if name not in reads.methods:
                reads.methods.append(name)
            return self._method(stand_in, reads.kind, name)

        def names() -> tuple[str, ...]:
            reads.children = names_in(value)
            return reads.children

        def children(stand_in: object) -> Iterator[Any]:
            return (read(stand_in, name) for name in names())

        uses: dict[str, Callable[..., Any]] = {"getattribute": read}
        if isinstance(value, Module):
            uses["call"] = functools.partial(self._call_module, value, reads)
        else:
            uses["getitem"] = functools.partial(self._recorder.record, "call", operator.getitem)
        if type(value) in _MODULE_LISTS:
            uses |= {"iter": children, "len": lambda _: len(names())}
            uses["getitem"] = lambda stand_in, index: [*children(stand_in)][index]
        elif not (hasattr(value, "__len__") or hasattr(value, "__bool__")):
            uses["bool"] = lambda _: True
        return StandIn(Slot(reads.slot), **uses)

    def _call_module(self, module: Any, reads: Reads, stand_in: Any, /, *a: Any, **k: Any) -> Any:
        if holds_experts(module):  # it will be called as it is, with its router and its hooks
            return self._recorder.record("moe", None, stand_in, *a, **k)
        kind: Any = getattr(reads.kind, "_own_class", reads.kind)  # of one that is fused itself
        self._reads_of(kind).values["__call__"] = kind.__call__
        if kind.__call__ is not Module.__call__:
            refuse(f"calls a {kind.__name__}, which has its own __call__")
        reads.interception = interception_of(module)
        forward = self._method(stand_in, kind, "forward")
        if kind.forward in _LINEAR_FORWARDS and len(a) == 1 and not k:
            for name in ("weight", "bias"):
                _note_presence(module, reads, name)
            result = self._recorder.record("linear", None, stand_in, *a)
        else:
            self.running.append(module)
            result = forward(*a, **k)
            self.running.pop()
        others = reads.interception[0] if reads.interception else 0
        if others and (style := style_of(module)):
            self.styles[reads.slot], others = style, others - style.hooks
        if others and not self._replays_hooks(module, reads, others, result):
            self.intercepted.append(module)
        return result

    def _replays_hooks(self, module: Module, reads: Reads, count: int, result: Any) -> bool:
        """A fused layer can still call hooks that read only attention's weights."""
        hooks = list(forward_hooks_of(module).values())
        is_pair = type(result) is tuple and len(result) == 2
        if not (is_pair and count == len(hooks)):
            return False
        if not all(any(test(h) for test in extensions.reads_second_output) for h in hooks):
            return False
        for hook in hooks:
            self._recorder.node("hook", hook, Slot(reads.slot), (), (None, result[1]))
        return True

    def _method(self, stand_in: object, kind: type, name: str) -> Any:
        return as_function(
            functools.partial(self._read(kind, self._reads_of(kind), name), stand_in)
        )

    def _call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Runs a Python function's code among stand-ins for its globals and its closure."""
        if function in _OPS:
            return self._recorder.record(_OPS[function], function, *args, **kwargs)
        for unwrapped in extensions.unwrappers:
            if inner := unwrapped(function, args, bool(args) and args[0] is self._root):
                return self._call(*inner, kwargs)
        if (
            type(function) is not FunctionType
            or function.__globals__.get("__name__") in _OP_MODULES
        ):
            refuse(f"calls {getattr(function, '__name__', type(function).__name__)}")
        if (function, function.__code__) not in self._code:
            self._code.append((function, function.__code__))
        namespace = _Namespace()
        namespace.__dict__ = function.__globals__
        scope = _Scope(self, namespace, self._reads_of(namespace, function.__globals__))
        cells = function.__closure__ or ()
        closure = [self._read(cell, self._reads_of(cell), "cell_contents") for cell in cells]
        defaults, by_name = function.__defaults__ or (), function.__kwdefaults__ or {}
        twin = FunctionType(
            function.__code__,
            scope,
            argdefs=tuple(map(self._of_shared, defaults)),
            closure=tuple(map(CellType, closure)),
        )
        twin.__kwdefaults__ = {name: self._of_shared(each) for name, each in by_name.items()}
        result = twin(*args, **kwargs)
        after = (cell.cell_contents for cell in twin.__closure__ or ())
        if len(scope) > 1 or any(a is not b for a, b in zip(closure, after, strict=True)):
            refuse("assigns to a variable outside itself")
        return result


def _note_presence(layer: Module, reads: Reads, name: str) -> None:
    if name == "weight" and isinstance(layer, FrozenLinear):
        return  # it would be dequantized
    if (tensor := getattr(layer, name)) is None:
        reads.values[name] = None
    else:
        reads.shapes[name] = tensor.shape


class _List(tuple[Any, ...]):
    """It cannot be changed, and compares as a list."""

    def __eq__(self, other: object) -> bool:
        return list(self) == other

    def __ne__(self, other: object) -> bool:
        return list(self) != other


def _constants_in(value: Any) -> Any:
    """A copy that cannot be changed, or None if it holds anything else."""
    items = [*value, *value.values()] if isinstance(value, dict) else value
    if not all(isinstance(each, _CONSTANTS) for each in items):
        return None
    if isinstance(value, dict):
        return MappingProxyType(dict(value))
    if isinstance(value, list):
        return _List(value)
    return frozenset(value) if isinstance(value, set | frozenset) else tuple(value)


def _on_objects_only(function: Callable[..., Any]) -> Callable[..., Any]:
    """A symbol seems to have every attribute."""

    def checked(owner: object, *rest: object) -> Any:
        if isinstance(meaning_of(owner), Node):
            refuse("asks what attributes an argument has")
        return function(owner, *rest)

    return checked


_BUILTINS = {
    "len": builtins.len,
    **{name: _on_objects_only(getattr(builtins, name)) for name in ("getattr", "hasattr")},
}


class _Namespace:
    """Gives a function's globals as attributes."""


class _Scope(dict[str, Any]):
    def __init__(self, tracer: Tracer, namespace: _Namespace, reads: Reads) -> None:
        super().__init__(__builtins__={"__import__": lambda name, *_: refuse(f"imports {name}")})
        self._read = functools.partial(tracer._read, namespace, reads)
        self._names = vars(namespace)

    def __missing__(self, name: str) -> Any:
        if name in self._names:
            return self._read(name)
        return _BUILTINS[name] if name in _BUILTINS else refuse(f"uses {name}")
