"""The benchmark of a Hugging Face decoder layer of Llama-3-8B, forward and backward, eagerly."""

from typing import Any

import torch

from twin8.cli.bench import training
from twin8.cli.bench.models import LLAMA_8B, TINY, build
from twin8.cli.bench.rows import Row
from twin8.cli.bench.training import Passes
from twin8.cli.console import progress
from twin8.cli.gemms import check_result
from twin8.nn.casts import RECIPES

_SIZES = ((2, 4096), (1, 1024))
_LARGEST_ERROR = 0.25  # softmax amplifies the rounding of q and k, to about 0.15


def measure(where: torch.device) -> tuple[dict[str, Any], str]:
    """The results as data, and as text."""
    on_gpu = where.type == "cuda"
    work = (LLAMA_8B if on_gpu else TINY)._replace(layers=1, vocabulary=TINY.vocabulary)
    model = build(work, where)[0].model
    sizes = _SIZES if on_gpu else [(work.batch, work.length)]
    rows = [_time(model, *size, where) for size in progress(sizes, "timing")]
    legend = (
        f"A Llama decoder layer of width {work.hidden} with causal SDPA, both passes, by wall "
        "time. Results were checked first. The peak is beyond weights and inputs."
    )
    return {"results": rows}, f"{training.describe(rows)}\n{legend}"


def _time(model: Any, batch: int, length: int, where: torch.device) -> Row:
    (layer,) = model.layers
    x, grad = torch.randn(2, batch, length, layer.hidden_size, device=where).bfloat16()
    x = x.clone().requires_grad_()
    angles = model.rotary_emb(x, torch.arange(length, device=where)[None])
    steps = {"bf16": Passes(layer, x, grad, position_embeddings=angles)}
    y, expected = layer(x, position_embeddings=angles).detach(), steps["bf16"]()
    for recipe in RECIPES:
        twin = training.converted(layer, recipe)
        check_result(twin(x, position_embeddings=angles).detach(), y, recipe, _LARGEST_ERROR)
        passes = Passes(twin, x, grad, position_embeddings=angles)
        steps[recipe] = training.checked(recipe, passes, expected, _LARGEST_ERROR)
    times = training.times_of(steps, where, rounds=9)
    peaks = {name: training.peak_bytes(step) for name, step in steps.items() if x.is_cuda}
    return {"name": f"{batch}x{length}", "us": times, "peak_bytes": peaks}
