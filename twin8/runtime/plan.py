"""What a plan is, and how one is made. Planning is pure: it needs a Target and no device."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import torch

from twin8.backends.interface import KernelSpec, Member
from twin8.common.target import Target
from twin8.runtime.buffers import ALIGNMENT, Buffer, Memory, Shape, dense_strides
from twin8.runtime.symbols import Scope, example, known

Tensor = torch.Tensor


class Launch(NamedTuple):
    """An argument is a number, a Buffer, a TensorMap, None for zeros, a list, or a struct.

    A struct is a dict or a NamedTuple, with the names that its fields have in the source.
    """

    spec: KernelSpec
    grid: Shape
    arguments: Mapping[str, Any]


class Call(NamedTuple):
    """A step that PyTorch does, such as a vendor GEMM. The function gets a tensor for each Buffer.

    It runs without autograd, and writes its results to tensors that it is given.
    """

    function: Callable[..., object]
    arguments: Sequence[Any]


def call(function: Callable[..., object], first: Any, *rest: Any) -> None:
    """Makes a `Call` of a pass: now, or as a step if `first` is a Buffer."""
    if isinstance(first, Buffer):
        first.planner.plan.steps.append(Call(function, (first, *rest)))
    else:
        with torch.no_grad():
            function(first, *rest)


class TensorMap(NamedTuple):
    """A TMA descriptor, which is encoded at launch."""

    buffer: Buffer
    rows: int
    cols: int
    pitch: int  # in bytes
    box_rows: int


# What an op's plan yields: launches, calls, and the `Case`s to check at first use.
Steps = Generator[Any, None, Any]


def launch(
    target: Target,
    path: str,
    blocks: int,
    threads: int,
    defines: Mapping[str, int | str],
    arguments: Mapping[str, Any],
    **options: Any,
) -> Launch:
    """Of the kernel that has its file's name. The options are further fields of its KernelSpec."""
    name, limit = PurePath(path).stem, target.max_blocks(threads)
    if not threads or threads % target.wave:
        raise ValueError(f"{name} has {threads} threads a block, but waves of {target.wave}")
    if blocks > limit:
        raise ValueError(
            f"the tensor is too large: {name} would need {blocks} blocks, and {target.arch} runs "
            f"at most {limit}. Split it along its longest side."
        )
    every = {**defines, "WAVES": threads // target.wave}
    fixed = tuple(
        (key, each if isinstance(each, str) else int(each)) for key, each in every.items()
    )
    spec = KernelSpec(name, path, fixed, members_of(arguments), threads, **options)
    return Launch(spec, (blocks, 1, 1), arguments)


def result_of(steps: Steps) -> Any:
    """What a part of a plan gives. Its steps are dropped."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def fields_of(value: object) -> Mapping[str, Any]:
    """Those of a struct; any other argument has none."""
    if isinstance(value, tuple) and type(value) is not TensorMap:
        return value._asdict()  # type: ignore[attr-defined,no-any-return]
    return value if isinstance(value, dict) else {}


def members_of(value: object) -> tuple[Member, ...]:
    fields = fields_of(value[0] if isinstance(value, list) else value)
    return tuple(Member(name, members_of(each)) for name, each in fields.items())


def buffers_in(value: object) -> Iterator[Buffer]:
    if isinstance(value, Buffer):
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from buffers_in(each)


class Plan(NamedTuple):
    operands: Sequence[Any]  # each a Buffer, a Symbol, None or a list of those
    steps: list[Launch | Call]
    results: Any  # Buffers and numbers, in tuples
    written: list[Buffer]  # the operands that it changes in place
    scope: Scope  # with the conditions under which it holds
    cases: list[Any]


class NothingToLaunchError(Exception):
    """An op must run its reference, as for an empty tensor, so its caller cannot be planned."""


class Planner:
    """Collects the steps of each op that is called with its buffers."""

    def __init__(self, target: Target, device: torch.device) -> None:
        self.target, self.device = target, device
        self.plan = Plan((), [], None, [], Scope(), [])
        self._of_tensor: dict[int, Buffer] = {}

    def allocate(self, shape: Shape, strides: Shape, dtype: torch.dtype) -> Buffer:
        address = self.plan.scope.leaf(0, 0, ALIGNMENT)
        return Buffer(self, Memory(f"t{address.name}", address, shape, strides, dtype, self.device))

    def stand_in(self, operand: Any) -> Any:
        """For a tensor or a number of the call at hand, and of every other that is like it."""
        if isinstance(operand, list):
            return [*map(self.stand_in, operand)]
        if not isinstance(operand, Tensor):
            return None if operand is None else self.plan.scope.leaf(operand)
        if id(operand) not in self._of_tensor:
            self._of_tensor[id(operand)] = Buffer(self, self._memory_of(operand))
        return self._of_tensor[id(operand)]

    def _memory_of(self, tensor: Tensor) -> Memory:
        """Sizes of 0 and 1 are planned apart. A stride follows from a size wherever it can."""
        scope = self.plan.scope
        shape = tuple(size if size < 2 else scope.leaf(size, 2) for size in tensor.shape)
        strides, ends = list(dense_strides(shape)), {0: 0, 1: 1}
        for step, dim in sorted(zip(tensor.stride(), range(tensor.ndim), strict=True)):
            if example(shape[dim]) > 1:
                strides[dim] = ends[step] if step in ends else scope.leaf(step, 2)
                ends.setdefault(step * example(shape[dim]), strides[dim] * shape[dim])
        address = scope.leaf(tensor.data_ptr(), 0)
        return Memory(f"t{address.name}", address, shape, (*strides,), tensor.dtype, tensor.device)


def plan_of(
    function: Callable[..., Any], options: Sequence[Any], operands: Sequence[Any], target: Target
) -> Plan:
    """Of `function(*options, *operands)`. It reads no tensor's values, so meta tensors will do."""
    first = operands[0][0] if isinstance(operands[0], list) else operands[0]
    planner = Planner(target, first.device)
    stand_ins = [*map(planner.stand_in, operands)]
    plan = planner.plan._replace(operands=stand_ins, results=function(*options, *stand_ins))
    for test, holds in list(plan.scope.conditions.values()):
        if holds and test.template == "{} == {}":  # a size that equals a fixed one is fixed too
            _ = known(test.parts[0]) == known(test.parts[1])
    return plan
