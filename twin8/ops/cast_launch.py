"""Runs a planned cast on a device."""

import operator
from collections.abc import Sequence
from itertools import starmap
from typing import Any

import torch

from twin8.backends.launcher import Device, Launcher
from twin8.ops import tuning
from twin8.ops.cast_plan import plan
from twin8.ops.cast_problem import RESULTS, CastProblem, Operands
from twin8.ops.outputs import allocator, dense
from twin8.ops.tape import recording

Tensor = torch.Tensor
Results = tuple[Tensor | None, ...]  # as RESULTS names them


class PreparedCast:
    """A cast of one layout, planned and loaded, so that a call only allocates and launches."""

    def __init__(self, device: Device, problem: CastProblem, table: tuning.Table) -> None:
        self.plan = plan(problem, device.target, table)
        buffers = problem.recipe.results(problem.layout.shape, problem.dtype) | self.plan.scratch
        self._buffers = [dense(buffer.shape, buffer.dtype) for buffer in buffers.values()]
        places = {name: place for place, name in enumerate((*Operands._fields, *buffers))}

        def picker(names: Sequence[str]) -> "operator.itemgetter[Any]":
            first, *rest = (places.get(name, -1) for name in names)
            return operator.itemgetter(first if rest else slice(first, first + 1), *rest)

        self._steps = [(Launcher(device, s.launch), picker(s.tensors)) for s in self.plan.steps]
        self._pick_results = picker(RESULTS)

    def __call__(self, operands: Sequence[Tensor | None]) -> Results:
        tape = recording.tape
        empty = tape.empty if tape else allocator(operands[0])  # type: ignore[arg-type]
        tensors = [*operands, *starmap(empty, self._buffers), None]
        for launch, pick in self._steps:
            tape.launch(launch, pick(tensors)) if tape else launch(*pick(tensors))
        return self._pick_results(tensors)  # type: ignore[no-any-return]
