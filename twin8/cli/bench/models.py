"""The benchmarks of whole Hugging Face models with random weights, before and after `convert`."""

import copy
import functools
import importlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import twin8
from twin8.cli.bench.mlp import peak_bytes
from twin8.cli.bench.rows import Row
from twin8.cli.console import format_table, progress
from twin8.common.clock import wall_times
from twin8.common.errors import KernelError, SetupError
from twin8.nn.casts import RECIPES

Tensor = torch.Tensor

_LARGEST_LOSS_ERROR = 0.02


class Workload(NamedTuple):
    family: str
    layers: int
    hidden: int
    batch: int
    length: int
    training: bool = True
    vocabulary: int = 32000

    def __str__(self) -> str:
        mode = "training" if self.training else "inference"
        return f"{self.family} {self.layers}x{self.hidden}, {self.batch}x{self.length}, {mode}"


LLAMA_8B = Workload("Llama", 4, 4096, 2, 4096)
TINY = Workload("Llama", 2, 64, 2, 32, vocabulary=256)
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


def measure_llama(where: torch.device) -> tuple[dict[str, Any], str]:
    work = LLAMA_8B if where.type == "cuda" else TINY
    model, inputs = build(work, where)
    models = {"bf16": model, **{recipe: copy.deepcopy(model) for recipe in RECIPES}}
    for recipe in RECIPES:
        twin8.convert(models[recipe], recipe)
    steps = {name: _step(each, inputs, optimizes=True) for name, each in models.items()}
    times = _checked_times(steps, where, rounds=7)
    peaks = {name: peak_bytes(step) for name, step in steps.items() if where.type == "cuda"}
    cells = [
        (name, f"{t / 1e3:.1f}", f"{times['bf16'] / t:.3f}", peaks[name] >> 20 if peaks else "-")
        for name, t in times.items()
    ]
    table = format_table(("contender", "ms", "vs bf16", "peak MiB"), cells)
    legend = f"{work}, with AdamW, by wall time. The peak is beyond weights and AdamW's state."
    return {
        "results": [{"name": str(work), "us": times, "peak_bytes": peaks}]
    }, f"{table}\n{legend}"


def measure_autotune(where: torch.device) -> tuple[dict[str, Any], str]:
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
    steps = {name: _step(each, inputs, optimizes=False) for name, each in models.items()}
    return {
        "name": str(work),
        "converted": f"{len(report.converted)} of {len(eligible)}",
        "tuning_s": seconds,
        "us": _checked_times(steps, where, rounds=45),
    }


def build(work: Workload, where: torch.device) -> tuple[Any, dict[str, Tensor]]:
    try:
        transformers = importlib.import_module("transformers")
    except ImportError as error:
        raise SetupError(
            "this benchmark needs transformers. Run: pip install transformers"
        ) from error
    heads, sizes = max(work.hidden // 128, 4), {"vocab_size": work.vocabulary, "use_cache": False}
    if work.family == "GPT-2":
        sizes |= {"n_embd": work.hidden, "n_layer": work.layers, "n_head": work.hidden // 64}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    else:
        sizes |= {"hidden_size": work.hidden, "intermediate_size": work.hidden * 7 // 2}
        sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads // 4}
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=work.layers)
    with where:
        model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
        tokens = torch.randint(work.vocabulary, (work.batch, work.length))
    return model.train(work.training), {"input_ids": tokens, "labels": tokens}


def _step(model: Any, inputs: dict[str, Tensor], optimizes: bool) -> Callable[[], Tensor]:
    if not model.training:
        return functools.partial(_infer, model, inputs["input_ids"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def step() -> Tensor:
        loss: Tensor = model(**inputs).loss
        loss.backward()
        if optimizes:
            optimizer.step()
            twin8.update_scales(model)
        optimizer.zero_grad()
        return loss.detach()

    return step


@torch.no_grad()
def _infer(model: Any, tokens: Tensor) -> Any:
    """What stands in for a loss: the last position's, for a token with a logit of zero."""
    return model(tokens).logits[0, -1].logsumexp(0)


def _checked_times(
    steps: dict[str, Callable[[], Tensor]], where: torch.device, rounds: int
) -> dict[str, float]:
    losses = {name: [step(), step()][1].item() for name, step in steps.items()}
    for name, loss in losses.items():
        if not abs(loss / losses["bf16"] - 1) <= _LARGEST_LOSS_ERROR:
            raise KernelError(f"{name} is wrong: its loss is {loss}, and bf16's {losses['bf16']}")
    times = (
        wall_times(steps, [where], rounds, 0.02)
        if where.type == "cuda"
        else wall_times(steps, [], 3)
    )
    return {name: round(time, 1) for name, time in times.items()}
