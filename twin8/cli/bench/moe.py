"""The benchmark of a mixture of experts: whole training steps, and `generate` after `freeze`."""

import copy
from typing import Any

import torch

import twin8
from twin8.cli.bench import generate, llama, training
from twin8.cli.bench.models import QWEN_MOE, TINY, build
from twin8.cli.console import format_table
from twin8.nn.frozen.making import SCHEMES


def measure(where: torch.device) -> tuple[dict[str, Any], str]:
    on_gpu = where.type == "cuda"
    work = QWEN_MOE if on_gpu else TINY._replace(family=QWEN_MOE.family, hidden=256)
    model, _ = build(work, where)
    steps = llama.time_recipes(llama.Trainee(model, (work.batch, work.length)))

    with torch.no_grad():
        generate.prepare(model)
        frozen = {scheme: copy.deepcopy(model) for scheme in SCHEMES}
        for scheme, each in frozen.items():
            twin8.freeze(each, scheme)
        call = generate.WORKS[0] if on_gpu else generate.ON_A_CPU[0]
        row = generate.time_work(call, model, frozen, 3 if on_gpu else 1)
    row["bytes"] = {name: generate.held_bytes(m) for name, m in {"bf16": model, **frozen}.items()}
    cells = [
        (
            name,
            f"{us / 1e3:.0f}",
            f"{row['us']['bf16'] / us:.2f}",
            f"{row['bytes'][name] / row['bytes']['bf16']:.3f}",
        )
        for name, us in row["us"].items()
    ]
    table = format_table((f"generate, {call}", "ms", "vs bf16", "memory"), cells)
    legend = (
        f"{work.family} {work.layers}x{work.hidden} with {model.config.num_experts} experts, by "
        "wall time. bf16 has transformers' grouped_mm experts. A step includes AdamW.\n"
        "Results were checked first. A step's memory is beyond weights and AdamW's state."
    )
    return {"results": [*steps, row]}, "\n".join([training.describe(steps), "", table, legend])
