"""Turns a plan into a Python function that checks its operands, allocates and launches.

Interpreting a plan would take several times as long as its launches. The function is straight-line
code, in which all that the plan has fixed is a constant. `source_of` shows it.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from twin8.backends.devices import device_of
from twin8.backends.launcher import Device
from twin8.common import torch_compat
from twin8.common.tensor import ceil_div
from twin8.runtime.arguments import STREAM, record_of
from twin8.runtime.buffers import Buffer, Memory, dense_strides
from twin8.runtime.plan import Call, Launch, Plan, TensorMap, buffers_in
from twin8.runtime.symbols import Symbol, example, known

# It takes the operands, and gives None without doing anything unless the plan holds for them.
Executor = Callable[..., Any]

# Smaller temporaries share one allocation. Larger ones have their own, freed after their last use.
_MOST_POOLED_BYTES, _POOL_ALIGNMENT = 2**22, 256


def executor_for(plan: Plan, device: Device, operands: Sequence[Any]) -> Executor:
    """`operands` are those that it was planned for."""
    source, names = source_of(plan, device, operands)
    exec(compile(source, "<twin8 plan>", "exec"), names)
    return names["run"]  # type: ignore[no-any-return]


def source_of(plan: Plan, device: Device, operands: Sequence[Any]) -> tuple[str, dict[str, Any]]:
    """The function, and its globals. Only names and numbers of twin8's own enter its text."""
    writer = _Writer(plan, device)
    return writer.function(operands), writer.names


class _Records(threading.local):
    def __init__(self, makers: list[Callable[[], tuple[Any, ...]]]) -> None:
        self.all = [each for make in makers for each in make()]


class _Writer:
    def __init__(self, plan: Plan, device: Device) -> None:
        self._plan, self._device = plan, device
        self.names: dict[str, Any] = {}
        self._lines: list[str] = []
        self._used: set[str] = set()  # the symbols that the code reads or has computed
        self._given = {each.memory.name: each for each in buffers_in(plan.operands)}
        self._where = next(iter(self._given.values())).device
        self._makers: list[Callable[[], tuple[Any, ...]]] = []

    def function(self, operands: Sequence[Any]) -> str:
        for test, holds in self._plan.scope.conditions.values():
            if not test.is_fixed:
                self._lines.append(f"if {'not ' * holds}({self._formula(test)}): return")
        layouts = [self._layout(each) for each in self._given.values()]
        self._body(len(operands))
        body, self._lines = self._lines, []
        self._check_operands(operands, layouts)
        self._read_symbols()
        parameters = ", ".join(f"a{i}" for i in range(len(operands)))
        return "\n    ".join([f"def run({parameters}):", *self._lines, *body])

    def _constant(self, value: object) -> str:
        self.names[name := f"c{len(self.names)}"] = value
        return name

    def _formula(self, symbol: Symbol) -> str:
        return symbol.template.format(*map(self._text, symbol.parts))

    def _text(self, value: Any) -> str:
        """An expression for it. Any lines that it needs are written first."""
        if type(value := known(value)) is Symbol:
            if value.parts and value.name not in self._used:
                self._lines.append(f"{value.name} = {self._formula(value)}")
            self._used.add(value.name)
            return value.name
        if isinstance(value, Buffer):
            return self._tensor(value)
        if type(value) is TensorMap:
            buffer, *sizes, box_rows = value
            given = self._text((buffer.data_ptr(), *sizes, buffer.itemsize, box_rows))
            return f"{self._constant(self._device.runtime.tensor_map)}{given}"  # type: ignore[attr-defined]
        if type(value) in (tuple, torch.Size):
            return f"({''.join(f'{self._text(each)}, ' for each in value)})"
        if value is STREAM:
            return "stream"
        return repr(value) if value is None or type(value) is int else self._constant(value)

    def _tensor(self, buffer: Buffer) -> str:
        text, whole = buffer.memory.name, Buffer(buffer.planner, buffer.memory)
        view = buffer.shape, buffer.stride(), buffer.offset
        if self._text(view) != self._text((whole.shape, whole.stride(), 0)):
            shape, strides, skip = map(self._text, view)
            text += f".as_strided({shape}, {strides}, {text}.storage_offset() + {skip})"
        return text + f".view({self._text(buffer.dtype)})" * (buffer.dtype != whole.dtype)

    def _layout(self, operand: Buffer) -> tuple[list[int | None], list[int | None]]:
        """Its fixed sizes and strides. Strides that follow from open sizes are checked here."""
        name, steps = operand.memory.name, operand.stride()
        sizes: Any = operand.shape
        dims = [dim for dim, size in enumerate(sizes) if example(size) > 1]
        derived = [
            dim
            for dim in dims
            if type(step := steps[dim]) is Symbol and (step.parts or any(step is n for n in sizes))
        ]
        dense = [*map(known, dense_strides(operand.memory.shape))]
        if derived and all(example(steps[dim]) == example(dense[dim]) for dim in dims):
            self._lines.append(f"if not {name}.is_contiguous(): return")
        else:
            for dim in derived:
                self._lines.append(f"if {name}.stride({dim}) != {self._text(steps[dim])}: return")
        strides = [step if dim in dims else None for dim, step in enumerate(steps)]
        return tuple([n if type(n) is int else None for n in each] for each in (sizes, strides))  # type: ignore[return-value]

    def _check_operand(self, name: str, given: Any, stand_in: Any, tensors: dict[str, Any]) -> None:
        """Of its type. `tensors` collects the distinct tensors, whose layouts are checked later."""
        if isinstance(given, torch.Tensor) and stand_in.memory.name in tensors:
            self._lines.append(f"if {name} is not {stand_in.memory.name}: return")
            return
        faults = [f"type({name}) is not {self._constant(type(given))}"]
        if isinstance(given, list):
            faults.append(f"len({name}) != {len(given)}")
        elif isinstance(given, torch.Tensor):
            faults += [f"{name}.is_nested", f"{name}.layout is not {self._text(given.layout)}"]
        elif given is not None and stand_in.is_fixed:
            faults.append(f"{name} != {self._text(given)}")
        self._lines.append(f"if {' or '.join(faults)}: return")
        if isinstance(given, list):
            for index, (item, its_stand_in) in enumerate(zip(given, stand_in, strict=True)):
                self._check_operand(f"{name}[{index}]", item, its_stand_in, tensors)
        elif isinstance(given, torch.Tensor):
            tensors[stand_in.memory.name] = given
            self._lines.append(f"{stand_in.memory.name} = {name}")
        elif given is not None:
            self._lines.append(f"{stand_in.name} = {name}")

    def _check_operands(self, operands: Sequence[Any], layouts: list[Any]) -> None:
        tensors: dict[str, torch.Tensor] = {}
        for index, (given, stand_in) in enumerate(zip(operands, self._plan.operands, strict=True)):
            self._check_operand(f"a{index}", given, stand_in, tensors)
        sizes, strides = map(list, zip(*layouts, strict=True))
        matches = self._constant(torch_compat.layout_matcher([*tensors.values()], sizes, strides))
        self._lines.append(f"if not {matches}({', '.join(tensors)}): return")
        if self._where.type == "cpu":  # an emulation may have begun or ended
            found = f"{self._constant(device_of)}({next(iter(tensors))})"
            self._lines.append(f"if {found} is not {self._constant(self._device)}: return")

    def _read_symbols(self) -> None:
        unread = self._used | (self._plan.scope.bounded - self._plan.scope.fixed)
        for name, operand in self._given.items():
            memory: Any = operand.memory
            _, address, shape, strides, *_ = memory
            if address.name in unread:
                self._lines.append(f"{address.name} = {name}.data_ptr()")
            for numbers, source in (shape, "shape"), (strides, "stride()"):
                leaves = [n.name if type(n) is Symbol and not n.parts else "_" for n in numbers]
                if wanted := [each for each in leaves if each in unread]:
                    targets = "".join(f"{each if each in wanted else '_'}, " for each in leaves)
                    self._lines.append(f"{targets}= {name}.{source}")
                    self._lines.append(f"if {' or '.join(f'{n} < 2' for n in wanted)}: return")
                    unread -= {*wanted}

    def _body(self, count: int) -> None:
        plan, runtime, stream = self._plan, self._device.runtime, "0"
        if not self._device.target.emulated:
            current_gpu, stream_of = map(self._constant, torch_compat.gpu_getters())
            stream = f"{stream_of}({runtime.index})"
        if self._where.type == "cuda":
            bound = f"{self._constant(torch.cuda.device)}({runtime.index})"
            given = ", ".join(f"a{i}" for i in range(count))
            self._lines.append(f"if {current_gpu}() != {runtime.index}:")
            self._lines.append(f"    with {bound}: return run({given})")
        start = len(self._lines)
        self._steps()
        if self._makers:
            records = "".join(f"pack{i}, launch{i}, " for i in range(len(self._makers)))
            of_thread = f"{records}= {self._constant(_Records(self._makers))}.all"
            self._lines[start:start] = [f"stream = {stream}", of_thread]
        if operands := [b for b in plan.written if b.memory.name in self._given]:
            written = self._text(tuple(Buffer(b.planner, b.memory) for b in operands))
            self._lines.append(f"{self._constant(torch_compat.mark_written)}({written})")
        self._lines.append(f"return {self._text(plan.results)}")

    def _steps(self) -> None:
        steps, results = self._plan.steps, self._plan.results
        uses = [[*buffers_in(each)] for each in (*(step.arguments for step in steps), results)]
        last_use = {each.memory.name: i for i, used in enumerate(uses) for each in used}
        calls = [step.arguments for step in steps if isinstance(step, Call)]
        pooled, free = self._pool(uses, [calls, results])
        ready, kept, start = {*self._given, *pooled}, {*self._given, *pooled}, len(self._lines)
        for i, used in enumerate(uses):
            memories = {each.memory.name: each.memory for each in used}
            for name in [name for name in memories if name not in ready]:
                self._allocate(memories[name])
            ready |= memories.keys()
            if i < len(steps):
                self._call(step) if isinstance(step := steps[i], Call) else self._launch(step)
                self._lines += [f"del {n}" for n in memories if last_use[n] == i and n not in kept]
        if pooled:
            guarded = [f"    {line}" for line in self._lines[start:]]
            self._lines[start:] = ["try:", *guarded, f"finally: {free}(pool)"]

    def _pool(self, uses: list[list[Buffer]], as_tensors: object) -> tuple[list[str], str]:
        """Places the small buffers that only kernels see. It gives them, and what frees them."""
        allocate, free = map(self._constant, torch_compat.raw_allocator(self._where))
        left_out = {*self._given, *(each.memory.name for each in buffers_in(as_tensors))}
        wholes = {b.memory.name: Buffer(b.planner, b.memory) for used in uses for b in used}
        sizes = {name: each.numel() * each.itemsize for name, each in wholes.items()}
        pooled = [
            n for n in wholes if n not in left_out and example(sizes[n]) <= _MOST_POOLED_BYTES
        ]
        starts = [0]
        for name in pooled:
            starts.append(starts[-1] + ceil_div(sizes[name], _POOL_ALIGNMENT) * _POOL_ALIGNMENT)
        if pooled:
            self._lines.append(f"pool = {allocate}({self._text(starts[-1])}, stream)")
        for name, at in zip(pooled, map(self._text, starts), strict=False):
            self._lines.append(f"{self._text(wholes[name].memory.address)} = pool + {at}")
        return pooled, free

    def _allocate(self, memory: Memory) -> None:
        empty = self._constant(torch_compat.strided_allocator(self._where))
        self._lines.append(f"{memory.name} = {empty}{self._text(memory[2:5])}")
        self._lines.append(f"{self._text(memory.address)} = {memory.name}.data_ptr()")

    def _call(self, step: Call) -> None:
        function = self._constant(torch.no_grad()(step.function))
        self._lines.append(f"{function}{self._text(tuple(step.arguments))}")

    def _launch(self, step: Launch) -> None:
        kernel, number = self._device.load(step.spec), len(self._makers)
        layout, values = record_of(step, kernel)
        self._makers.append(functools.partial(self._device.new_record, kernel, layout))
        self._lines.append(f"pack{number}{self._text(tuple(values))}")
        if self._device.target.emulated:  # it checks each access against these
            ends = ((b.data_ptr(), b.data_ptr() + b.extent()) for b in buffers_in(step.arguments))
            self._lines.append(f"launch{number}({self._text(tuple(ends))})")
        elif relaunch := getattr(self._device.runtime, "relaunch", None):
            again = self._constant(functools.partial(relaunch, f"launch {step.spec.name}"))
            self._lines.append(f"if status := launch{number}(): {again}(launch{number}, status)")
        else:
            self._lines.append(f"launch{number}()")
