"""The benchmark of one rank's share of a Llama-70B layer, and a model of the step on many GPUs.

The share runs on a mesh of one rank, so it makes every collective, and none has anything to send.
"""

import copy
import importlib
from typing import Any

import torch
import torch.distributed as dist

import twin8
from twin8.cli.bench import training
from twin8.cli.bench.models import TINY, Workload, build
from twin8.cli.bench.training import Passes
from twin8.cli.console import format_table
from twin8.common.torch_compat import TorchDispatchMode
from twin8.distributed.dtensor import to_local
from twin8.nn.casts import RECIPES

_WORK, _LAYERS, _RANKS = Workload("Llama", 1, 8192, 2, 4096, vocabulary=TINY.vocabulary), 80, 8
_LARGEST_ERROR = 0.25

# What the model assumes, in bytes a second for each GPU: NVLink, and a 400 Gb/s network card.
_WITHIN_A_NODE, _BETWEEN_NODES = 370e9, 45e9
_GPUS = 8, 64, 512
_FP8_GATHER = 0.52  # of bf16's bytes: a half, and room for the scales


def measure(where: torch.device) -> tuple[dict[str, Any], str]:
    """The results as data, and as text."""
    store = dist.HashStore()  # type: ignore[attr-defined]
    backend = "nccl" if where.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    try:
        row = _time(_WORK if where.type == "cuda" else TINY._replace(layers=1), where)
    finally:
        dist.destroy_process_group()
    seconds = {name: [_step(row, name, gpus) for gpus in _GPUS] for name in row["us"]}
    cells = [(name, *(f"{each:.2f}" for each in own)) for name, own in seconds.items()]
    model = format_table(("modelled seconds a step", *(f"{n} GPUs" for n in _GPUS)), cells)
    legend = (
        "Both passes by wall time, without communication. Results were checked first. bf16 is a "
        f"plain layer of the same sizes. A step all-reduces {row['bytes']['rowwise'] / 2**20:.1f} "
        f"MiB with the rowwise recipe.\nThe second table is a model, not a measurement: {_LAYERS} "
        f"such layers, tensor parallelism {_RANKS} at {_WITHIN_A_NODE / 1e9:.0f} GB/s, and FSDP2 "
        f"between nodes at {_BETWEEN_NODES / 1e9:.0f} GB/s."
    )
    results = {"results": [row], "modelled_seconds": seconds}
    return results, f"{training.describe([row])}\n\n{model}\n{legend}"


def _time(work: Workload, where: torch.device) -> dict[str, Any]:
    heads = max(work.hidden // 128 // _RANKS, 2)
    share = {"num_attention_heads": heads, "num_key_value_heads": 1}
    share |= {"head_dim": min(work.hidden // 2, 128)}
    model = build(work, where, **share, intermediate_size=work.hidden * 7 // 2 // _RANKS)[0].model
    (layer,) = model.layers
    x, grad = torch.randn(2, work.batch, work.length, work.hidden, device=where).bfloat16()
    x = x.clone().requires_grad_()
    angles = model.rotary_emb(x, torch.arange(work.length, device=where)[None])
    steps = {"bf16": Passes(layer, x, grad, position_embeddings=angles)}
    expected, moved = steps["bf16"](), {}
    for recipe in RECIPES:
        twin8.convert(twin := _parallelized(layer, where), recipe)
        steps[recipe] = passes = Passes(twin, x, grad, position_embeddings=angles)
        with _AllReduces() as count:  # type: ignore[no-untyped-call]
            passes()
        got = [*map(to_local, passes())]
        training.check_gradients(recipe, got, expected, _LARGEST_ERROR)
        moved[recipe] = count.bytes
    moved["bf16"] = 4 * x.nbytes  # the least: two sums in each pass
    row = {"name": f"{work.batch}x{work.length}", "us": training.times_of(steps, where, rounds=9)}
    return row | {"bytes": moved, "weight_bytes": sum(p.nbytes for p in layer.parameters())}


def _parallelized(layer: Any, where: torch.device) -> Any:
    styles = importlib.import_module("torch.distributed.tensor.parallel")
    plan = {
        name: styles.RowwiseParallel()
        if name.endswith(("o_proj", "down_proj"))
        else styles.ColwiseParallel()
        for name, each in layer.named_modules()
        if isinstance(each, torch.nn.Linear)
    }
    mesh = dist.device_mesh.init_device_mesh(where.type, (1,))
    return styles.parallelize_module(copy.deepcopy(layer), mesh, plan)


class _AllReduces(TorchDispatchMode):
    """It does not see the small ones of scales, which are made inside a cast."""

    bytes = 0

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.c10d.allreduce_.default:
            self.bytes += sum(each.nbytes for each in args[0])
        return op(*args, **kwargs or {})


def _step(row: dict[str, Any], name: str, gpus: int) -> float:
    """Nothing hides the all-reduces. FSDP2's two gathers and reduce-scatter overlap the rest."""
    nodes = gpus // _RANKS
    summing = row["bytes"][name] * 2 * (_RANKS - 1) / _RANKS / _WITHIN_A_NODE
    gather = 1 if name == "bf16" else _FP8_GATHER
    sharding = row["weight_bytes"] * (2 * gather + 1) * (nodes - 1) / nodes / _BETWEEN_NODES
    return _LAYERS * float(max(row["us"][name] / 1e6 + summing, sharding))
