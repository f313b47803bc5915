"""What the steps of a survey call in the worker's process."""

from collections.abc import Collection, Sequence

import torch

from twin8.backends.devices import device_for
from twin8.backends.launcher import Device
from twin8.cli import info, selftest, tune, tune_casts, tune_gemm
from twin8.cli.bench import attention, cast, gemm, int_gemm
from twin8.cli.bench.rows import Row
from twin8.cli.console import best_device
from twin8.cli.gemms import RandomGemm, Shape
from twin8.cli.int_gemms import RandomIntGemm
from twin8.common.errors import SetupError
from twin8.common.target import Target
from twin8.ops import tuning
from twin8.ops.families import families_of
from twin8.ops.tuning.table import INT_MODES, AnyEntry
from twin8.runtime.cache import forget_plans
from twin8.runtime.op import every_case

_ROUNDS = 15
# The self-test has no GEMM of this family, whose only kernel is an op of its own.
_TESTED_AS = {"int_linear, dequantize": "dequantize_ints"}


def identify() -> tuple[dict[str, str], Target | None]:
    """There is no target if the facts name a problem."""
    where = best_device()
    if where.type == "cuda":
        print(torch.cuda.get_device_name(where))  # opening it may end the process
    facts = info.machine_facts(where)
    return facts, None if "problem" in facts else _open()[0].target


def check(family: str, part: slice) -> Row:
    device, where = _open()
    every = every_case(device.target)
    cases = [each for each in every if selftest.family_of(*each) == family][part]
    selftest.build_cases(cases, device)
    failed = []
    for op, case in cases:
        print(name := f"{op.name}, {case.arguments}")  # after a crash, the last names the culprit
        if fault := selftest.fault_of(op, case, device, where):
            failed.append({"case": name, "fault": fault})
    return {"kernels": family, "passed": len(cases) - len(failed), "failed": failed}


def tested_as(op: str, family: str) -> str:
    """The self-test's name for a family of an op."""
    name = f"{op}, {family}"
    return _TESTED_AS.get(name, name)


def tune_cast(dtype: torch.dtype) -> Sequence[AnyEntry]:
    device, where = _open()
    return tune_casts.measure(device, where, tune.source_for(device.target), [dtype])


def tune_linear(shape: Shape, mode: str, passed: Collection[str]) -> Sequence[AnyEntry]:
    """Among the families that have `passed` the self-test."""
    (device, where), op = _open(), "int_linear" if mode in INT_MODES else "linear"
    without = [each.name for each in families_of(op) if tested_as(op, each.name) not in passed]
    source = tune.source_for(device.target)
    return tune_gemm.measure([(shape, mode)], device, where, source, without)


def time_cast(transpose: bool, shape: tuple[int, int]) -> Row:
    _, where = _open()
    x = torch.randn(shape, dtype=torch.bfloat16, device=where)
    return cast.beside_pytorch(transpose, cast.Workload("given scale", lambda: x), where)


def time_gemm(shape: Shape, mode: str) -> Row:
    return gemm.beside_pytorch(RandomGemm(shape, mode, _open()[1]), _ROUNDS)


def time_int_gemm(shape: Shape) -> Row:
    _, where = _open()
    gemms = [RandomIntGemm(shape, mode, where) for mode in INT_MODES]
    return int_gemm.beside_pytorch(gemms, _ROUNDS)


def time_attention(work: attention.Work, backward: bool) -> Row:
    return attention.beside_pytorch(work, backward, _open()[1], _ROUNDS)


def _open() -> tuple[Device, torch.device]:
    """With the tuning table as the steps so far have left it."""
    tuning.table_for.cache_clear()
    forget_plans()
    where = best_device()
    if (device := device_for(where)) is None:
        raise SetupError("the survey's child process finds no GPU")
    return device, where
