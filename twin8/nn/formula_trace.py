"""Learns whether an MLP computes `down(act(gate(x)) * up(x))`, and on what that answer rests.

Names cannot tell: several models add a clamp, a multiplier or dropout to the same three layers. So
its `forward` runs on symbols, with a stand-in for every object that it can reach. A stand-in notes
what is read from it and changes nothing. Whatever it could not watch ends the trace.
"""

import builtins
import enum
import functools
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import torch
import torch.nn.functional as F

from twin8.common.torch_compat import children_of
from twin8.nn.formula import ABSENT, Formula, Reads
from twin8.nn.gated import PROJECTIONS

Module = torch.nn.Module

_OPS = {F.silu: "silu", F.relu: "relu", torch.relu: "relu", F.gelu: "gelu", torch.mul: "mul"}
_CONSTANTS = (type(None), int, float, str, enum.Enum, torch.dtype)
_BUILTINS = ("getattr", "hasattr", "len")


def formula_of(mlp: Module, kind: type[Module] | None = None) -> Formula | None:
    """None unless the `forward` of its class, or of `kind`, does that and nothing else."""
    trace, own = _Trace(), Reads(kind or type(mlp))
    try:
        act, in_eval = (trace.run(mlp, own, training) for training in (True, False))
    except Exception:  # a forward that cannot be traced does more than this
        return None
    return Formula(act, own, tuple(trace.shared.values())) if act and act == in_eval else None


def _refuse(*_: object) -> NoReturn:
    raise TypeError("the trace cannot follow this")


def _use(name: str) -> Callable[..., Any]:
    def method(self: object, *args: object, **kwargs: object) -> Any:
        return object.__getattribute__(self, "uses").get(name, _refuse)(self, *args, **kwargs)

    return method


class _StandIn:
    """Allows only the uses that it is given. Python's defaults would answer for the real object."""

    def __init__(self, **uses: Callable[..., Any]) -> None:
        object.__setattr__(self, "uses", uses)

    __getattribute__, __call__, __mul__ = _use("read"), _use("call"), _use("multiply")
    __iter__, __getitem__, __len__ = _use("iterate"), _use("index"), _use("count")
    __bool__ = _use("test")
    __setattr__ = __delattr__ = __eq__ = __repr__ = _refuse


class _Trace:
    def __init__(self) -> None:
        self.shared: dict[int, tuple[object, Reads]] = {}
        self._stand_ins: dict[int, Any] = {}
        self._training = True
        self._terms: dict[int, tuple[object, Any]] = {}  # by the identity of a symbol

    def run(self, mlp: Module, own: Reads, training: bool) -> str | None:
        self._training, self._terms = training, {}
        stand_in = self._of_object(mlp, own, is_mlp=True)
        result = self._method(stand_in, own.kind, "forward")(self._symbol("x"))
        gate, up = ("gate_proj", "x"), ("up_proj", "x")
        for act in ("silu", "relu", "gelu"):
            for factors in (((act, gate), up), (up, (act, gate))):
                if self._terms[id(result)][1] == ("down_proj", ("mul", *factors)):
                    return act if len(self._terms) == 6 else None
        return None

    def _symbol(self, term: object) -> Any:
        symbol = _StandIn(multiply=lambda a, b: self._record_op("mul", a, b))
        self._terms[id(symbol)] = symbol, term
        return symbol

    def _record_op(self, op: str, *operands: object, **options: object) -> Any:
        if op in ("silu", "relu"):
            options.pop("inplace", None)
        if options != ({"approximate": "tanh"} if op == "gelu" else {}):
            _refuse()
        return self._symbol((op, *(self._terms[id(each)][1] for each in operands)))

    def _reads_of(self, owner: object, key: object = None) -> Reads:
        """Of an object that copies of the MLP share."""
        entry = owner, Reads(type(owner))
        return self.shared.setdefault(id(owner if key is None else key), entry)[1]

    def _read(self, owner: object, reads: Reads, name: str) -> Any:
        value = getattr(owner, name, ABSENT)
        if type(value) is functools.partial:  # torch.compile cannot tell one by its identity
            return self._of_partial(value, reads.objects.setdefault(name, Reads(type(value))))
        is_shared = isinstance(value, (*_CONSTANTS, ModuleType)) or callable(value)
        if isinstance(value, Module) or not (is_shared or value is ABSENT):
            inner = Reads(
                type(value), len(children_of(value)) if isinstance(value, Module) else None
            )
            return self._of_object(value, reads.objects.setdefault(name, inner))
        reads.values[name] = value
        if value is ABSENT:
            raise AttributeError(name)
        return self._of_shared(value)

    def _of_shared(self, value: Any) -> Any:
        if isinstance(value, _CONSTANTS):
            return value
        if id(value) not in self._stand_ins:  # so that `is` gives what it would
            self._stand_ins[id(value)] = self._new_shared(value)
        return self._stand_ins[id(value)]

    def _new_shared(self, value: Any) -> Any:
        if isinstance(value, ModuleType | type):
            reads = self._reads_of(value)
            return _StandIn(read=lambda _, name: self._read(value, reads, name))
        if value in _OPS:
            return _callable(functools.partial(self._record_op, _OPS[value]))
        return _callable(functools.partial(self._call, value))

    def _of_partial(self, value: "functools.partial[Any]", reads: Reads) -> Any:
        if value.args:
            _refuse()
        reads.values["keywords"] = dict(value.keywords)
        options = {name: self._of_shared(each) for name, each in value.keywords.items()}
        return _callable(functools.partial(self._read(value, reads, "func"), **options))

    def _of_object(self, value: Any, reads: Reads, is_mlp: bool = False) -> Any:
        def read(stand_in: object, name: str) -> Any:
            if is_mlp and name in PROJECTIONS:  # the fused path checks these itself
                return _callable(functools.partial(self._record_op, name))
            if name == "training" and isinstance(value, Module):
                return self._training
            is_method = isinstance(getattr(value, name, None), MethodType)
            if is_method and name not in vars(value):
                if name not in reads.methods:
                    reads.methods.append(name)
                return self._method(stand_in, reads.kind, name)
            return self._read(value, reads, name)

        def call(stand_in: object, *args: object, **kwargs: object) -> Any:
            if reads.kind.__call__ is not Module.__call__:
                _refuse()
            self._reads_of(reads.kind).values["__call__"] = Module.__call__
            return self._method(stand_in, reads.kind, "forward")(*args, **kwargs)

        def children(stand_in: object) -> Iterator[Any]:
            return (read(stand_in, name) for name in children_of(value))

        uses: dict[str, Callable[..., Any]] = {"read": read, "call": call}
        if type(value) in (torch.nn.Sequential, torch.nn.ModuleList):
            uses |= {"iterate": children, "count": lambda _: len(value)}
            uses["index"] = lambda stand_in, index: [*children(stand_in)][index]
        elif not (hasattr(value, "__len__") or hasattr(value, "__bool__")):
            uses["test"] = lambda _: True
        return _StandIn(**uses)

    def _method(self, stand_in: object, kind: type, name: str) -> Any:
        return _callable(functools.partial(self._read(kind, self._reads_of(kind), name), stand_in))

    def _call(self, function: Any, *args: object, **kwargs: object) -> Any:
        """Runs a Python function's code among stand-ins for its globals and its closure."""
        if type(function) is not FunctionType:
            _refuse()
        namespace = _Namespace()
        namespace.__dict__ = function.__globals__
        scope = _Scope(self, namespace, self._reads_of(namespace, function.__globals__))
        cells = function.__closure__ or ()
        closure = [self._read(cell, self._reads_of(cell), "cell_contents") for cell in cells]
        defaults, by_name = function.__defaults__ or (), function.__kwdefaults__ or {}
        copy = FunctionType(
            function.__code__,
            scope,
            argdefs=tuple(map(self._of_shared, defaults)),
            closure=tuple(map(CellType, closure)),
        )
        copy.__kwdefaults__ = {name: self._of_shared(each) for name, each in by_name.items()}
        result = copy(*args, **kwargs)
        after = (cell.cell_contents for cell in copy.__closure__ or ())
        if len(scope) > 1 or any(a is not b for a, b in zip(closure, after, strict=True)):
            _refuse()  # it assigned to one
        return result


class _Namespace:
    """Gives a function's globals as attributes."""


class _Scope(dict[str, Any]):
    def __init__(self, trace: _Trace, namespace: _Namespace, reads: Reads) -> None:
        super().__init__(__builtins__={})  # so it can import nothing
        self._read = functools.partial(trace._read, namespace, reads)
        self._names = vars(namespace)

    def __missing__(self, name: str) -> Any:
        if name in _BUILTINS and name not in self._names:
            return getattr(builtins, name)
        return self._read(name)


def _callable(function: Callable[..., Any]) -> Any:
    return _StandIn(call=lambda _, *a, **k: function(*a, **k), test=lambda _: True)
