"""The steps of a survey, the most useful first. Each takes seconds, so that few are cut short."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from twin8.cli import selftest, tune_casts
from twin8.cli.bench.attention import Work
from twin8.cli.gemms import Shape
from twin8.cli.survey import calls
from twin8.common.formats import dtype_name
from twin8.common.target import Target
from twin8.ops.families import own_families
from twin8.ops.tuning.table import INT_MODES, MODES
from twin8.runtime.op import every_case

# Llama 8B's: gate or up, down, q with k and v, o, and gate with up.
_WEIGHTS = ((14336, 4096), (4096, 14336), (6144, 4096), (4096, 4096), (28672, 4096))
_HEADS = 32
_MOST_CASES = 48  # in one step, which then compiles 40 kernels or so
_TESTED_FIRST = ("linear", "int_linear", "dequantize_ints", "attention")


class Step(NamedTuple):
    kind: Literal["info", "selftest", "tune", "bench"]
    subject: str
    name: str
    call: Callable[..., Any]
    needs: tuple[str, ...] = ()  # the self-test's families, any of which can run it
    takes_passed: bool = False  # the call is given the families that have passed
    patience: int = 1  # times the usual time limit

    @property
    def stage(self) -> str:
        return f"{self.kind} {self.subject}"


IDENTIFY = Step("info", "device", "", calls.identify)


def steps_for(target: Target) -> list[Step]:
    """One of everything comes before a second shape of anything.

    A shape is timed after it is tuned, and tuned after its kernels are tested.
    """
    counts = Counter(selftest.family_of(*each) for each in every_case(target))
    first = [name for op in _TESTED_FIRST for name in counts if name.partition(",")[0] == op]
    casts, (bf16, fp32) = ["cast_transpose"], tune_casts.DTYPES
    return [
        *_tests(first, counts),
        *_gemms(target, (4096, 16), _WEIGHTS[:1]),
        *_attention(target, 4096, backward=False),
        *_int_gemms(target, (16, 256), _WEIGHTS[:1]),
        *_tests(casts, counts),
        _tune_cast(bf16),
        *_casts((4096, 14336)),
        *_tests([name for name in counts if name not in first + casts], counts),
        *_attention(target, 4096, backward=True),
        *_attention(target, 16384, backward=False),
        *_gemms(target, (4096, 16), _WEIGHTS[1:]),
        *_int_gemms(target, (16, 256), _WEIGHTS[1:]),
        *_casts((4096, 4096), (16384, 14336)),
        _tune_cast(fp32),
        *_attention(target, 16384, backward=True),
        *_int_gemms(target, (1, 64), _WEIGHTS),
        *_gemms(target, (1, 128, 8192), _WEIGHTS),
        *_int_gemms(target, (2048,), _WEIGHTS),
    ]


def _tests(families: Iterable[str], counts: Counter[str]) -> Iterator[Step]:
    for family in families:
        for start in range(0, counts[family], _MOST_CASES):
            end = min(start + _MOST_CASES, counts[family])
            call = partial(calls.check, family, slice(start, end))
            yield Step("selftest", family, f"cases {start + 1} to {end}", call)


def _tune_cast(dtype: torch.dtype) -> Step:
    call = partial(calls.tune_cast, dtype)  # about 40 kernels, each on nine shapes
    return Step("tune", "cast-transpose", dtype_name(dtype), call, ("cast_transpose",), patience=2)


def _casts(*shapes: tuple[int, int]) -> Iterator[Step]:
    for shape, op in itertools.product(shapes, ("cast_transpose", "quantize")):
        call = partial(calls.time_cast, op == "cast_transpose", shape)
        yield Step("bench", op.replace("_", "-"), "{}x{}".format(*shape), call, (op,))


def _gemms(
    target: Target, rows: Iterable[int], weights: Iterable[tuple[int, int]]
) -> Iterator[Step]:
    needs = _own("linear", target)
    for m, weight, mode in itertools.product(rows, weights, MODES):
        shape = Shape(m, *weight)
        if needs:
            yield _tune_linear("gemm", shape, mode, needs)
        call = partial(calls.time_gemm, shape, mode)
        yield Step("bench", "gemm", f"{shape}, {mode}", call, needs)


def _int_gemms(
    target: Target, rows: Iterable[int], weights: Iterable[tuple[int, int]]
) -> Iterator[Step]:
    needs = _own("int_linear", target)
    for m, weight in itertools.product(rows, weights):
        shape = Shape(m, *weight)
        yield from (_tune_linear("int-gemm", shape, mode, needs) for mode in INT_MODES)
        yield Step("bench", "int-gemm", str(shape), partial(calls.time_int_gemm, shape), needs)


def _tune_linear(subject: str, shape: Shape, mode: str, needs: tuple[str, ...]) -> Step:
    call = partial(calls.tune_linear, shape, mode)
    return Step("tune", subject, f"{shape}, {mode}", call, needs, takes_passed=True)


def _attention(target: Target, tokens: int, backward: bool) -> Iterator[Step]:
    if target.multiplies_fp8:
        work, subject = Work(tokens, _HEADS), "attention-backward" if backward else "attention"
        call = partial(calls.time_attention, work, backward)
        ops = ("attention", "attention_gradients") if backward else ("attention",)
        families = itertools.product(ops, own_families("attention", target))
        needs = tuple(calls.tested_as(op, family.name) for op, family in families)
        yield Step("bench", subject, str(work), call, needs)


def _own(op: str, target: Target) -> tuple[str, ...]:
    return tuple(calls.tested_as(op, family.name) for family in own_families(op, target))
