"""Gives each of the tokens' choices a row, so that each expert's rows lie together."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.common.target import Target
from twin8.common.tensor import ceil_div, describe
from twin8.ops import checks
from twin8.ops.views import aligned
from twin8.runtime.conformance import Case, noise
from twin8.runtime.op import Op
from twin8.runtime.plan import Steps, launch
from twin8.runtime.symbols import bucket

Tensor = torch.Tensor

MOST_EXPERTS = 1024  # a block has a thread for each
_MOST_SLOTS = 2**29  # with their padding, they must fit a GEMM's rows
_LEAST_THREADS, _LEAST_SLOTS_A_BLOCK, _MOST_BLOCKS = 128, 512, 128
_INDEX_TYPES = {torch.int32: "int", torch.int64: "i64"}


class Routes(NamedTuple):
    """A row of padding, or past the last expert's, has the source 0 and the factor 0."""

    offsets: Any  # [experts]: where each one's rows end
    positions: Any  # [tokens, choices]: each one's row, or -1 if it is of no expert
    sources: Any  # [rows]: each one's token
    factors: Any  # [rows]: each one's routing weight, in fp32


def _empty(choices: Any, weights: Any, experts: int, multiple: int) -> tuple[Any, ...]:
    if choices.dtype not in _INDEX_TYPES or choices.ndim != 2:
        raise TypeError(
            "the chosen experts must be an int32 or int64 tensor of shape [tokens, choices], got "
            f"{describe(choices)} of shape {list(choices.shape)}"
        )
    if weights is not None:
        checks.check_beside("the routing weights", weights, choices.shape, choices)
    slots = choices.shape[0] * choices.shape[1]
    if not 0 < experts <= MOST_EXPERTS or slots > _MOST_SLOTS:
        raise ValueError(
            f"routing takes 1 to {MOST_EXPERTS} experts and at most 2**29 choices in all, got "
            f"{experts} experts and choices of shape {list(choices.shape)}"
        )
    rows = slots if multiple == 1 else (slots // multiple + experts) * multiple
    shapes = (experts,), choices.shape, (rows,), (rows,)
    dtypes = torch.int32, torch.int32, torch.int32, torch.float32
    return tuple(choices.new_empty(n, dtype=t) for n, t in zip(shapes, dtypes, strict=True))


def _plan(target: Target, made: Any, choices: Any, weights: Any, *sizes: int) -> Steps:
    (experts, multiple), routes, slots = sizes, Routes(*made), choices.numel()
    threads = max(ceil_div(experts, target.wave) * target.wave, _LEAST_THREADS)
    slots_per_block = max(bucket(slots) // _MOST_BLOCKS, _LEAST_SLOTS_A_BLOCK)
    blocks = ceil_div(slots, slots_per_block)
    counts = choices.new_empty((blocks, experts), dtype=torch.int32) if blocks > 1 else None
    r = {"choices": (yield from aligned(choices)), "counts": counts, **routes._asdict()}
    r["weights"] = weights and (yield from aligned(weights))
    r |= {"slots": slots, "slots_per_block": slots_per_block, "slots_per_token": choices.shape[1]}
    r |= {"blocks": blocks, "experts": experts, "rows": routes.sources.shape[0]}
    r["multiple"] = multiple
    dtypes = choices.dtype, weights.dtype if weights else torch.float32
    defines: dict[str, Any] = {"INDEX": _INDEX_TYPES[dtypes[0]]}
    defines["FACTOR"] = INPUT_KERNEL_NAMES[dtypes[1]]
    for is_counting in (True, False) if counts else (False,):
        own = defines | {"COUNTING": is_counting}
        yield launch(target, "routing/route.cu", blocks, threads, own, {"r": r})
    yield Case(functools.partial(_inputs, *dtypes, 300 if counts else 7, experts, multiple))


def _reference(choices: Tensor, weights: Any, experts: int, multiple: int) -> tuple[Tensor, ...]:
    routes, flat = Routes(*_empty(choices, weights, experts, multiple)), choices.flatten()
    chosen, slots = flat.where((flat >= 0) & (flat < experts), experts).sort(stable=True)
    chosen, slots = chosen[chosen < experts], slots[chosen < experts]
    heights = counts = chosen.bincount(minlength=experts)
    if multiple > 1:
        heights = (counts.clamp(min=1) + multiple - 1) // multiple * multiple
    padding = (heights - counts).cumsum(0) - (heights - counts)  # before each expert
    rows = torch.arange(len(slots), device=slots.device) + padding[chosen]
    routes.offsets.copy_(heights.cumsum(0))
    routes.positions.fill_(-1).view(-1)[slots] = rows.int()
    routes.sources.zero_()[rows] = (slots // max(choices.shape[1], 1)).int()
    routes.factors.zero_()[rows] = 1.0 if weights is None else weights.flatten()[slots].float()
    return tuple(routes)


def _inputs(index: Any, factor: Any, tokens: int, experts: int, multiple: int) -> tuple[Any, ...]:
    """The first experts are the most wanted, and some choices are of no expert."""
    choices = (noise(tokens, 4).asinh().abs() * experts / 3 - 1.1).to(index)
    return choices, noise(tokens, 4, seed=1).to(factor), experts, multiple


def _cases(_: Target) -> Iterator[Case]:
    yield Case(functools.partial(_inputs, torch.int64, torch.bfloat16, 300, 130, 128))
    yield Case(functools.partial(_inputs, torch.int32, torch.float32, 37, 5, 1))


# It gives `Routes`. The count of rows follows from the shapes alone, so nothing waits for the GPU.
# With a `multiple` above 1, each expert gets a multiple of that many rows, and at least one.
route = Op(
    "route(Tensor choices, Tensor? weights, int experts, int multiple) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    results=_empty,
    plan=_plan,
    reference=_reference,
    cases=_cases,
)
