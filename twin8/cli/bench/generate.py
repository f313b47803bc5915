"""The benchmark of plain `generate`, on Llama-3-8B's shape with random weights."""

import copy
import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch

import twin8
from twin8.cli.bench.models import LLAMA_8B, TINY, build
from twin8.cli.bench.rows import copies
from twin8.cli.console import format_table, progress
from twin8.cli.gemms import check_result
from twin8.cli.timing import time_in_turns
from twin8.common.clock import medians_in_turns, wall_time

Tensor = torch.Tensor

_LLAMA_3_8B = LLAMA_8B._replace(layers=32, vocabulary=128256, training=False)
_FROZEN = {  # the scheme and the cache
    "fp8": ("fp8", None),
    "fp8, FP8 cache": ("fp8", "fp8"),
    "int8": ("int8", None),
    "int4": ("int4", None),
}
_MOST_ERROR = {"fp8": 0.12, "int8": 0.04, "int4": 0.04}  # FP8 rounds every input


class Work(NamedTuple):
    batch: int
    prompt: int
    new: int
    has_graphs: bool = True

    def __str__(self) -> str:
        return f"{self.batch} x ({self.prompt} + {self.new}){', no graphs' * (not self.has_graphs)}"


WORKS = Work(1, 128, 48), Work(1, 128, 48, has_graphs=False), Work(16, 1024, 48)
ON_A_CPU = (Work(1, 8, 3),)


@torch.no_grad()
def measure(where: torch.device, full: bool) -> tuple[dict[str, Any], str]:
    on_gpu = where.type == "cuda"
    shape = _LLAMA_3_8B if on_gpu else TINY._replace(hidden=256, training=False)
    works, rounds = (WORKS, 3) if on_gpu else (ON_A_CPU, 1)
    plain, _ = build(shape._replace(batch=1, length=1), where)
    prepare(plain)
    frozen = {}
    for name, (scheme, kv_cache) in _FROZEN.items():
        frozen[name] = copy.deepcopy(plain)
        twin8.freeze(frozen[name], scheme, kv_cache=kv_cache)

    rows = [
        time_work(work, plain, frozen, rounds, full and on_gpu)
        for work in progress(works, "timing")
    ]
    cells = [
        (f"{row['name']}, over {peer}", f"{us[peer] / 1e3:.0f}", *_ratios(us, us[peer]))
        for row in rows
        for us in [row["us"]]
        for peer in sorted(us.keys() - _FROZEN.keys())
    ]
    extra = [(rows[0]["first_us"][name] - rows[0]["us"][name]) / 1e6 for name in _FROZEN]
    cells.append(("the first call's extra seconds", "", *(f"{each:.2f}" for each in extra)))
    results: dict[str, Any] = {"results": rows}
    if on_gpu:
        results["steps"] = steps = _steps(frozen, works[0], rounds, where)
        cells.append(("a step's ms", "", *(f"{each['us'] / 1e3:.2f}" for each in steps.values())))
        shares = (f"{each['of_copy']:.2f}" for each in steps.values())
        cells.append(("its weights' rate, of a copy's", "", *shares))
    legend = (
        f"Llama {shape.layers}x{shape.hidden}, batch x (prompt + new tokens); speed ratios by the "
        "whole wall time of generate. A step is at batch 1, with transformers' own host time. The "
        "first call also compiles any kernel that is not in the code cache."
    )
    return results, f"{format_table(('work', 'peer ms', *_FROZEN), cells)}\n{legend}"


def prepare(model: Any) -> None:
    model.eval().generation_config.update(use_cache=True, eos_token_id=None, pad_token_id=0)
    # Random layers amplify each rounding that goes the other way, unless the embedding is as large
    # as the sum of their outputs.
    model.get_input_embeddings().weight.normal_(std=2 * model.config.num_hidden_layers**0.5)


def held_bytes(model: torch.nn.Module) -> int:
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers()))


def _ratios(us: dict[str, float], peer: float) -> list[str]:
    return [f"{peer / us[name]:.2f}" for name in _FROZEN]


def _call(model: Any, work: Work, **options: Any) -> Callable[[], Any]:
    seeded = torch.Generator().manual_seed(0)
    prompt = torch.randint(1, model.config.vocab_size, work[:2], generator=seeded).to(model.device)
    options |= {"attention_mask": torch.ones_like(prompt), "max_new_tokens": work.new}
    return functools.partial(model.generate, prompt, do_sample=False, **options)


def _timer(call: Callable[[], Any], where: torch.device) -> Callable[[], float]:
    return functools.partial(wall_time, call, [where] * (where.type == "cuda"), 1)


def time_work(
    work: Work, plain: Any, frozen: dict[str, Any], rounds: int, full: bool = False
) -> dict[str, Any]:
    calls = {name: _call(model, work) for name, model in {"bf16": plain, **frozen}.items()}
    if full and work == WORKS[0]:  # with a static cache, generate uses torch.compile
        calls["compiled bf16"] = _call(plain, work, cache_implementation="static")
        calls["compiled bf16"]()  # its next call records the CUDA graph
    timers = {name: _timer(call, plain.device) for name, call in calls.items()}
    with mock.patch.dict(os.environ, TWIN8_GRAPHS=str(int(work.has_graphs))):
        first = {name: timer() for name, timer in timers.items()}
        for name, model in frozen.items():
            _check(model, work, name)
        return {"name": str(work), "us": medians_in_turns(timers, rounds), "first_us": first}


def _check(model: Any, work: Work, name: str) -> None:
    """The last step, against the model's forward pass without a cache."""
    made = _call(model, work, return_dict_in_generate=True, output_logits=True)()
    expected = model(made.sequences[:, :-1], use_cache=False, logits_to_keep=1).logits[:, 0]
    check_result(made.logits[-1], expected, f"{name} at {work}", _MOST_ERROR[_FROZEN[name][0]])


def _steps(frozen: dict[str, Any], work: Work, rounds: int, where: torch.device) -> dict[str, Any]:
    moved = 2**29
    copy_us = min(time_in_turns(copies(moved, where), rounds=5).values())
    timers = {name: functools.partial(_step_us, model, work) for name, model in frozen.items()}
    steps = {}
    for name, us in medians_in_turns(timers, rounds).items():
        read = held_bytes(frozen[name]) - frozen[name].get_input_embeddings().weight.nbytes
        steps[name] = {"us": us, "bytes": read, "of_copy": read / us / (moved / copy_us)}
    return steps


def _step_us(model: Any, work: Work) -> float:
    """The median wall time from one token to the next. The loop waits for the GPU at each."""
    times = []

    def note_the_time(_: Tensor, scores: Tensor) -> Tensor:
        times.append(time.perf_counter())
        return scores

    _call(model, work, logits_processor=[note_the_time])()
    return 1e6 * statistics.median(later - each for each, later in itertools.pairwise(times))
