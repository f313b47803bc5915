"""What a module computes on calls of one signature, for as long as its guard holds."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from twin8.nn.fusion.blocks import LoneMlp
from twin8.nn.fusion.guards import Guard
from twin8.nn.fusion.patterns import DecoderLayer, Gate, MismatchError
from twin8.nn.fusion.sharding import sharded
from twin8.nn.fusion.stages import Projection
from twin8.nn.fusion.symbols import Recorder, UntraceableError, refuse
from twin8.nn.fusion.trace import SYMBOL, Graph, Tracer

Module = torch.nn.Module
Find = Callable[[Graph, Mapping[int, Any]], Any]
Signature = tuple[tuple[Any, ...], tuple[str, ...]]  # of every argument, and the keywords

ONE_TENSOR: Signature = (SYMBOL,), ()


class Formula(NamedTuple):
    guard: Guard
    found: LoneMlp | DecoderLayer | Gate | None
    obstacle: str | None  # why it may not be used. Beside what was found, it is a hook or a patch

    def projections(self) -> list[Projection]:
        if isinstance(found := self.found, DecoderLayer):
            of_mlp = [mlp.gate_and_up, mlp.down] if (mlp := found.after.mlp) else []
            return [found.before.qkv, found.after.out, *of_mlp]
        return [found.mlp.gate_and_up, found.mlp.down] if isinstance(found, LoneMlp) else []

    def layers(self, objects: Mapping[int, Any]) -> list[Any]:
        return [objects[slot] for each in self.projections() for slot in each.layers]


def signature_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Signature:
    values = *args, *kwargs.values()
    return tuple([v if v is None or type(v) is bool else SYMBOL for v in values]), tuple(kwargs)


def usual_signature(kind: type[Module]) -> Signature:
    """With every argument that is required or None by default, and all but the first by name."""
    others = list(inspect.signature(kind.forward).parameters.values())[2:]
    names = [
        each.name
        for each in others
        if each.kind == each.POSITIONAL_OR_KEYWORD
        and (each.default is None or each.default is each.empty)
    ]
    return (SYMBOL,) * (1 + len(names)), tuple(names)


def formula_of(
    module: Module, kind: type[Module], find: Find, signature: Signature, method: str = "forward"
) -> tuple[Formula, dict[int, Any]]:
    """Of the method that `kind` defines. It also gives the objects by their slots."""
    (values, names), tracer = signature, Tracer(module, kind, method)
    args = values[: len(values) - len(names)]
    kwargs, found = dict(zip(names, values[len(args) :], strict=True)), None
    try:
        found, obstacle = sharded(_found(tracer, find, args, kwargs), tracer.styles), None
        if tracer.intercepted:
            name, *_ = *_names_of(tracer.intercepted, module), "a module"
            obstacle = f"{name} has a hook or a patched forward"
    except MismatchError as error:
        obstacle = str(error)
    except UntraceableError as error:
        obstacle = f"its forward {error}"
    except Exception as error:  # the model's own code has failed on a stand-in
        obstacle = f"its forward cannot be traced ({type(error).__name__}: {error})"
    if places := _names_of(tracer.running, module):
        obstacle = f"{obstacle}, in {places[-1]}"
    objects, tracer.objects, tracer.intercepted, tracer.running = tracer.objects, {}, [], []
    return Formula(tracer.guard(), found, obstacle), objects


def _found(tracer: Tracer, find: Find, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Further runs show that it does not rest on what a trace has to guess."""
    graph = tracer.run(args, kwargs, Recorder(dtypes_are_equal=False))
    nones = graph.maybe_none()
    outline, found = graph.outline(nones), find(graph, tracer.objects)
    if nones and outline != tracer.run(args, kwargs, Recorder(False, nones)).outline(nones):
        refuse("depends on whether a result is None")
    if graph.compared_dtypes:
        other = tracer.run(args, kwargs, Recorder(dtypes_are_equal=True))
        if found != find(other, tracer.objects):
            refuse("depends on dtypes")
    return found


def _names_of(modules: list[Module], root: Module) -> list[str]:
    """Of those that are inside it."""
    names = {each: name for name, each in root.named_modules()} if modules else {}
    return [names[each] for each in modules if each in names]
