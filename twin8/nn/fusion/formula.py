"""What a module computes on calls of one signature, for as long as its guard holds."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from twin8.nn.fusion.blocks import LoneMlp
from twin8.nn.fusion.guards import Guard
from twin8.nn.fusion.patterns import DecoderLayer, MismatchError
from twin8.nn.fusion.stages import Projection
from twin8.nn.fusion.symbols import UntraceableError
from twin8.nn.fusion.trace import SYMBOL, Graph, Tracer

Module = torch.nn.Module
Find = Callable[[Graph, Mapping[int, Any]], Any]
Signature = tuple[tuple[Any, ...], tuple[str, ...]]  # of every argument, and the keywords

ONE_TENSOR: Signature = (SYMBOL,), ()


class Formula(NamedTuple):
    guard: Guard
    found: LoneMlp | DecoderLayer | None
    obstacle: str | None  # why it may not be used. Beside what was found, it is a hook or a patch

    def projections(self) -> list[Projection]:
        if isinstance(found := self.found, DecoderLayer):
            mlp = found.after.mlp
            return [found.before.qkv, found.after.out, mlp.gate_and_up, mlp.down]
        return [found.mlp.gate_and_up, found.mlp.down] if found else []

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
    module: Module, kind: type[Module], find: Find, signature: Signature
) -> tuple[Formula, dict[int, Any]]:
    """Of the `forward` that `kind` defines. It also gives the objects by their slots."""
    (values, names), tracer = signature, Tracer(module, kind)
    args = values[: len(values) - len(names)]
    kwargs, found = dict(zip(names, values[len(args) :], strict=True)), None
    try:
        graph = tracer.run(args, kwargs, dtypes_are_equal=False)
        first = find(graph, tracer.objects)
        if graph.compared_dtypes and first != find(tracer.run(args, kwargs, True), tracer.objects):
            raise UntraceableError("depends on dtypes")
        found, obstacle = first, _interception(module, tracer.intercepted)
    except MismatchError as error:
        obstacle = str(error)
    except UntraceableError as error:
        obstacle = f"its forward {error}"
    except Exception as error:  # the model's own code has failed on a stand-in
        obstacle = f"its forward cannot be traced ({type(error).__name__}: {error})"
    objects, tracer.objects, tracer.intercepted = tracer.objects, {}, []
    return Formula(tracer.guard, found, obstacle), objects


def _interception(module: Module, intercepted: list[Module]) -> str | None:
    names = (name for name, each in module.named_modules() if each in intercepted)
    return f"{next(names, 'a module')} has a hook or a patched forward" if intercepted else None
