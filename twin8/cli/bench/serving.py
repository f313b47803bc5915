"""The benchmark of a frozen Hugging Face Llama with random weights: prefill and decoding."""

import copy
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch

import twin8
from twin8.cli.bench.models import LLAMA_8B, TINY, build
from twin8.cli.console import format_table
from twin8.cli.gemms import check_result
from twin8.common.clock import medians_in_turns, wall_time
from twin8.nn.frozen.making import SCHEMES

Tensor = torch.Tensor

_PROMPT, _CACHE, _STEPS_A_TURN = 128, 512, 20  # the cache has room for every step of every round
_BATCHES = (1, 16)
_MOST_ERROR = {"fp8": 0.3, "int8": 0.1, "int4": 0.1}  # FP8 rounds the inputs too


@torch.no_grad()
def measure(where: torch.device) -> tuple[dict[str, Any], str]:
    on_gpu = where.type == "cuda"
    work = (LLAMA_8B._replace(layers=8) if on_gpu else TINY)._replace(batch=1, training=False)
    plain, inputs = build(work, where)
    tokens, rounds = inputs["input_ids"], 15 if on_gpu else 1
    models = {"bf16": plain, **{scheme: _frozen(plain, scheme, tokens) for scheme in SCHEMES}}

    def timed(prepare: Callable[[Any], Callable[[], object]], calls: int) -> dict[str, float]:
        steps = {name: prepare(model) for name, model in models.items()}
        gpus, calls = [where] * on_gpu, calls if on_gpu else 1
        timers = {n: functools.partial(wall_time, step, gpus, calls) for n, step in steps.items()}
        return medians_in_turns(timers, rounds)

    times = {f"prefill of {work.length}": timed(lambda model: _prefill(model, tokens), 2)}
    for batch in _BATCHES:
        prompt = torch.randint(work.vocabulary, (batch, _PROMPT), device=where)
        decoder = functools.partial(_decoder, prompt=prompt)
        times[f"decoding, batch {batch}"] = timed(decoder, _STEPS_A_TURN)
    cells = [
        (name, f"{us['bf16'] / 1e3:.2f}", *(f"{us['bf16'] / us[each]:.3f}" for each in SCHEMES))
        for name, us in times.items()
    ]
    legend = (
        f"Llama {work.layers}x{work.hidden}; speed ratios to bf16 by wall time. Prefill is eager, "
        "with every position's logits. On a GPU, a step of decoding is a CUDA graph."
    )
    rows = [{"name": name, "us": us} for name, us in times.items()]
    return {"results": rows}, f"{format_table(('work', 'bf16 ms', *SCHEMES), cells)}\n{legend}"


def _frozen(plain: Any, scheme: str, tokens: Tensor) -> Any:
    """Checked against a plain model that has its dequantized weights."""
    model, alike = copy.deepcopy(plain), copy.deepcopy(plain)
    for name in twin8.freeze(model, scheme).converted:
        alike.get_submodule(name).weight.copy_(model.get_submodule(name).weight)
    check_result(model(tokens).logits, alike(tokens).logits, scheme, _MOST_ERROR[scheme])
    return model


def _prefill(model: Any, tokens: Tensor) -> Callable[[], object]:
    step = functools.partial(model, tokens, use_cache=True)
    step()
    return step


def _decoder(model: Any, prompt: Tensor) -> Callable[[], object]:
    """Each call takes one greedy step."""
    cache = importlib.import_module("transformers").StaticCache(model.config, max_cache_len=_CACHE)
    key = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    run = functools.partial(model, **{key: cache}, use_cache=True)
    token = run(prompt).logits[:, -1:].argmax(-1)
    position = torch.full_like(token, _PROMPT)

    def step() -> Tensor:
        logits: Tensor = run(token, position_ids=position).logits
        token.copy_(logits.argmax(-1))
        position.add_(1)
        return logits

    step()
    if not prompt.is_cuda:
        return step
    twin = copy.deepcopy(cache)
    expected = run(token, position_ids=position, **{key: twin}).logits
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = step()
    graph.replay()
    check_result(logits, expected, "a captured step")
    return lambda: (graph.replay(), step)  # type: ignore[func-returns-value]  # step keeps its tensors
