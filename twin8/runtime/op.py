"""`Op`, the one declaration of an operation."""

import operator
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import torch

from twin8.common.target import Target
from twin8.common.torch_compat import arguments_of, is_observed
from twin8.runtime.buffers import Buffer
from twin8.runtime.cache import are_plain, run_op
from twin8.runtime.conformance import Case
from twin8.runtime.plan import Call, Launch, NothingToLaunchError, Steps, buffers_in

_LIBRARY = torch.library.Library("twin8", "DEF")

OPS: dict[str, "Op"] = {}


class Op:
    """Registers `torch.ops.twin8.<name>`, an op without a gradient, for CPU and GPU tensors.

    Each function but `cases` takes the op's arguments. A result that is absent may be None.

    Args:
        schema: as for `torch.library`. The first argument is a tensor or a list of them. A plan may
            leave a `SymInt` or a `float` open, and is made anew for each value of any other type.
        results: makes the empty results with `new_empty`, from real tensors, fake ones or buffers.
        plan: yields the steps that fill them. It takes the target and the results first.
        reference: computes the results in plain PyTorch. It serves the CPU and empty tensors.
        cases: gives the `Case`s that stand for the op on a target.
    """

    def __init__(
        self,
        schema: str,
        *,
        results: Callable[..., Any],
        plan: Callable[..., Steps],
        reference: Callable[..., Any],
        cases: Callable[[Target], Iterable[Case]],
    ) -> None:
        self.results, self.plan, self.cases = results, plan, cases
        self.reference = torch.no_grad()(reference)
        self.name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self._torch_op, OPS[self.name] = getattr(torch.ops.twin8, self.name).default, self
        types, writes, defaults = zip(*arguments_of(self._torch_op), strict=True)
        for key in ("CPU", "CUDA"):
            _LIBRARY.impl(self.name, _for_dispatcher(self._run, defaults), key)
        _LIBRARY.impl(self.name, torch.library.fallthrough_kernel, "Autograd")
        fake = _for_dispatcher(results, defaults)
        torch.library.register_fake(f"twin8::{self.name}", fake, lib=_LIBRARY)

        varies = [any(word in each for word in ("Tensor", "SymInt", "float")) for each in types]
        places = sorted(range(len(types)), key=varies.__getitem__)  # options, then operands
        self._sorted, self._options, self._count = _picker(places), varies.count(False), len(types)
        self._unsorted = _picker([places.index(i) for i in range(len(places))])
        self.written = _picker([i for i, is_written in enumerate(writes) if is_written])
        self._body = self._planned_or_reference  # bound once, so that a key compares it by identity

    def __call__(self, *arguments: Any) -> Any:
        """With every argument, and tuples for `int[]`. Given buffers, it adds to their plan."""
        if torch.compiler.is_dynamo_compiling():
            return self._torch_op(*arguments)
        _, options, operands = self.split(arguments)
        first = operands[0]
        if isinstance(first[0] if type(first) is list else first, Buffer):
            return self._body(*options, *operands)
        # The way through the dispatcher and back to Python takes as long as a launch.
        if is_observed() or not are_plain(operands):
            return self._torch_op(*arguments)
        return run_op(self._body, options, operands)

    def split(self, arguments: Sequence[Any]) -> tuple[Callable[..., Any], tuple[Any, ...], Any]:
        """As `plan_of` and the cache take a call: a function, its options and its operands."""
        if len(arguments) != self._count:
            raise TypeError(f"{self.name} takes {self._count} arguments, got {len(arguments)}")
        ordered = self._sorted(arguments)
        return self._body, ordered[: self._options], ordered[self._options :]

    def running(self, case: Case) -> "Op":
        return OPS[case.op] if case.op else self

    def _run(self, *arguments: Any) -> Any:
        _, options, operands = self.split(arguments)
        hashable = tuple(tuple(each) if type(each) is list else each for each in options)
        return run_op(self._body, hashable, operands)

    def _planned_or_reference(self, *ordered: Any) -> Any:
        arguments = self._unsorted(ordered)
        if not (buffers := [*buffers_in(arguments)]):
            results = self.reference(*arguments)
            return () if results is None else results
        planner, first = buffers[0].planner, arguments[0]
        if others := [each.device for each in buffers if each.device != planner.device]:
            raise ValueError(f"{self.name} has tensors on both {planner.device} and {others[0]}")
        if isinstance(first, Buffer) and not first.numel():
            raise NothingToLaunchError
        results, cases = self.results(*arguments), list[Any]()
        if not isinstance(steps := self.plan(planner.target, results, *arguments), Generator):
            raise TypeError(f"the plan of {self.name} must yield its steps")
        for step in steps:
            (planner.plan.steps if isinstance(step, (Launch, Call)) else cases).append(step)
        if planner.target.is_unproven:
            planner.plan.cases.extend((self, case) for case in cases or [None])
        planner.plan.written.extend(buffers_in(self.written(arguments)))
        return () if results is None else results


def every_case(target: Target) -> list[tuple[Op, Case]]:
    return [(op, case) for op in OPS.values() for case in op.cases(target)]


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return lambda items: tuple(items[place] for place in places)


def _for_dispatcher(function: Callable[..., Any], defaults: Sequence[Any]) -> Callable[..., Any]:
    """It leaves out default arguments, and needs an empty tensor for an absent result."""

    def call(*arguments: Any) -> Any:
        results = function(*arguments, *defaults[len(arguments) :])
        if not isinstance(results, tuple):
            return results
        return tuple(results[0].new_empty(0) if e is None else e for e in results) or None

    return call
