"""The benchmark of `convert(autotune=...)`, on Hugging Face models of many sizes."""

import copy
import functools
import time
from collections.abc import Callable
from typing import Any

import torch

import twin8
from twin8.cli.bench.models import LLAMA_8B, TINY, Workload, build
from twin8.cli.bench.rows import Row
from twin8.cli.bench.training import check_loss, times_of
from twin8.cli.console import format_table, progress

Tensor = torch.Tensor

_EVERY_SIZE = (
    TINY,
    Workload("Llama", 8, 512, 8, 512),
    Workload("GPT-2", 12, 768, 16, 1024),
    Workload("Llama", 8, 1024, 4, 2048),
    Workload("Llama", 4, 2048, 1, 2048),
    Workload("Llama", 4, 2048, 4, 2048),
    *(LLAMA_8B._replace(batch=1, length=length) for length in (128, 1024, 2048)),
    LLAMA_8B,
    *(LLAMA_8B._replace(batch=1, length=length, training=False) for length in (1, 1024, 4096)),
)


def measure(where: torch.device) -> tuple[dict[str, Any], str]:
    works = _EVERY_SIZE if where.type == "cuda" else [TINY]
    rows = [_autotuned(work, where) for work in progress(works, "timing")]
    cells = [
        (
            *(row["name"], row["converted"], f"{row['tuning_s']:.1f}"),
            f"{row['us']['bf16'] / 1e3:.2f}",
            *(f"{row['us']['bf16'] / row['us'][name]:.3f}" for name in ("autotuned", "everything")),
        )
        for row in rows
    ]
    header = ("model, tokens", "converted", "tuning s", "bf16 ms", "autotuned", "everything")
    legend = "The last two are speed ratios to bf16 by wall time, rowwise and with no optimizer."
    return {"results": rows}, f"{format_table(header, cells)}\n{legend}"


def _autotuned(work: Workload, where: torch.device) -> Row:
    model, inputs = build(work, where)
    models = {"bf16": model, "autotuned": copy.deepcopy(model), "everything": copy.deepcopy(model)}
    start = time.perf_counter()
    report = twin8.convert(models["autotuned"], autotune=inputs)
    seconds = time.perf_counter() - start
    eligible = twin8.convert(models["everything"]).converted
    steps = {name: _step(each, inputs) for name, each in models.items()}
    # The second call of each is checked, since it is the first to reuse what was planned.
    losses = {name: [step(), step()][1] for name, step in steps.items()}
    for name, loss in losses.items():
        check_loss(name, loss, losses["bf16"])
    return {
        "name": str(work),
        "converted": f"{len(report.converted)} of {len(eligible)}",
        "tuning_s": seconds,
        "us": times_of(steps, where, rounds=45, turn_seconds=0.02),
    }


def _step(model: Any, inputs: dict[str, Tensor]) -> Callable[[], Tensor]:
    if not model.training:
        return functools.partial(_infer, model, inputs["input_ids"])
    parameters = list(model.parameters())

    def step() -> Tensor:
        loss: Tensor = model(**inputs).loss
        loss.backward()
        for parameter in parameters:
            parameter.grad = None
        return loss.detach()

    return step


@torch.no_grad()
def _infer(model: Any, tokens: Tensor) -> Any:
    """What stands in for a loss: the last position's, for a token with a logit of zero."""
    return model(tokens).logits[0, -1].logsumexp(0)
