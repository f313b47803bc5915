"""The benchmark of `freeze` with calibration, on a few layers of Llama-3-8B held on the CPU."""

from typing import Any

import torch

import twin8
from twin8.cli.bench.models import LLAMA_8B, TINY, build
from twin8.cli.console import format_table
from twin8.common.clock import wall_time
from twin8.common.errors import KernelError

_WORK = LLAMA_8B._replace(layers=3, batch=128, length=2048, training=False)
_ALL_LAYERS = 32


def measure(where: torch.device) -> tuple[dict[str, Any], str]:
    gpus = [where] * (where.type == "cuda")
    work = _WORK if gpus else TINY._replace(training=False)
    model, inputs = build(work, where)  # a GPU draws random weights faster
    model, tokens = model.cpu(), inputs["input_ids"].cpu()
    first = model.model.layers[0]
    real = first.self_attn.q_proj.weight.detach().to(where, torch.float32)
    with torch.no_grad():
        x = first.input_layernorm(model.model.embed_tokens(tokens[0])).to(real)

    for gpu in gpus:
        torch.cuda.reset_peak_memory_stats(gpu)
    batches = tokens.split(1)
    seconds = wall_time(lambda: twin8.freeze(model, "int4", calibration=batches), gpus, 1) / 1e6
    peak = torch.cuda.max_memory_allocated(where) if gpus else None
    _check(first.self_attn.q_proj.quantized_weight.to(where), real, x)

    # The first layer has none before it to run, so it takes between no time and a layer's.
    least, most = (seconds * _ALL_LAYERS / each for each in (work.layers, work.layers - 1))
    name = f"Llama {work.layers}x{work.hidden}, {work.batch}x{work.length} tokens"
    row = {"name": name, "seconds": seconds, "scaled_seconds": [least, most], "peak_bytes": peak}
    header = ("model", "seconds", f"minutes for {_ALL_LAYERS} layers", "peak GPU GiB")
    memory = "-" if peak is None else f"{peak / 2**30:.1f}"
    cells = [(name, f"{seconds:.1f}", f"{least / 60:.1f} to {most / 60:.1f}", memory)]
    legend = (
        f"int4, with the model on the CPU. The time for {_ALL_LAYERS} layers is scaled, not "
        "measured: the lower figure counts the first layer as a whole one, and the higher as none."
    )
    return {"results": [row]}, f"{format_table(header, cells)}\n{legend}"


def _check(weight: twin8.IntWeight, real: torch.Tensor, x: torch.Tensor) -> None:
    nearest = twin8.quantize_weight(real, 4, group_size=weight.group_size, zero_point=True)
    own, plain = (float((x @ (each.dequantize() - real).T).norm()) for each in (weight, nearest))
    if not own < plain:
        raise KernelError(f"calibration is wrong: its error is {own / plain:.2f} of rounding's")
