"""The launches of attention's forward pass, and the arguments that the backward pass shares."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from twin8.common.errors import REFERENCE_HINT, SetupError
from twin8.common.formats import ENCODINGS, INPUT_KERNEL_NAMES
from twin8.common.target import Target
from twin8.ops.attention import cases, tiles
from twin8.ops.attention.families import Sizes, chosen_family
from twin8.ops.attention.problem import Operands, Options
from twin8.ops.views import WIDEST_LOAD, aligned
from twin8.runtime.plan import NothingToLaunchError, Steps, launch

Defines = dict[str, int | str]

CONVERTING_THREADS = 256
_FARTHEST_ROWS = 2**25  # in elements; offsets within 16 rows have 31 bits
_CACHED_BYTES = 2**24  # of k and v: a third of an H100's L2, whose halves hold copies


def check_target(target: Target) -> None:
    if not target.multiplies_fp8:
        raise SetupError(
            f"attention needs a GPU that multiplies in FP8 (sm_89, gfx942 or later), and this is "
            f"{target.arch}; use scaled_dot_product_attention. {REFERENCE_HINT}"
        )


def rounding(target: Target, made: Any, k: Any, v: Any, bounds: Any, _: Any, *state: Any) -> Steps:
    if k.dtype == torch.float32:
        raise NothingToLaunchError
    check_target(target)
    sizes = Sizes.of(k.shape[3], v.shape[3])
    arguments = {
        "k": (yield from rows_of(k)),
        "v": (yield from rows_of(v)),
        "sequences": (yield from _sequences(bounds, k.shape[2], tiles.TOKENS)),
        "made": dict(zip(tiles.Tiles._fields, made, strict=True)),
        "delayed": dict(zip(("scale", "history"), state, strict=True)),
    }
    defines = defines_for(target, sizes, k.dtype)
    defines["BLOCKS_PER_SM"] = 3 if sizes.values <= 128 else 2  # some load while others convert
    path, blocks = "attention/attention_round.cu", math.prod(made[0].shape[:3])
    yield launch(target, path, blocks, CONVERTING_THREADS, defines, arguments)
    yield cases.Rounding(cases.Form(*sizes, k.dtype), tiles.encoding_of(target)).case()


def attending(
    target: Target, made: Any, operands: Operands, options: Options, others: Sequence[Any]
) -> Steps:
    (out, lse), (earlier_out, earlier_lse, kernel), (q, k, *_) = made, others, operands
    problem = yield from problem_of(target, operands, options, tiles.TOKENS)
    family, sizes = chosen_family(target, kernel), Sizes.of(q.shape[3], options.value_size)
    all_heads, slots = math.prod(q.shape[:2]), problem["queries"]["slots"]
    head_bytes = k.shape[2] * tiles.TOKENS * (2 * sizes.keys + sizes.values)
    together = max(_CACHED_BYTES // head_bytes, 1) * problem["gqa_group"]
    items = all_heads * slots * sizes.value_parts
    a = {
        **{"problem": problem, "sinks": operands.sinks},
        **{"earlier_out": earlier_out, "earlier_lse": earlier_lse},
        **{"out": rows(out), "lse": lse, "items": items},
        "heads_together": min(together, all_heads),
    }
    defines = defines_for(target, sizes, q.dtype)
    defines |= {"OUTPUT": INPUT_KERNEL_NAMES[out.dtype], "SOFTCAP": options.softcap > 0}
    yield from family.forward(target, sizes, defines, a)
    yield cases.like(family, sizes, q.dtype, options, target).forward_case()


def problem_of(target: Target, operands: Operands, options: Options, query_tile: int) -> Steps:
    """Gives `Problem` in attention_problem.cuh."""
    q, k, v = operands[:3]
    # An emulation may have begun or ended since the values were rounded.
    if q.dtype == torch.float32 or not options.keys or v.dtype != tiles.encoding_of(target):
        raise NothingToLaunchError
    check_target(target)
    return {
        "q": (yield from rows_of(q)),
        "tiles": operands.tiles._asdict(),
        "queries": (yield from _sequences(operands.q_bounds, q.shape[2], query_tile)),
        "keys": (yield from _sequences(operands.k_bounds, options.keys, tiles.TOKENS)),
        **{"first": options.first, "last": options.last},
        **{"all_heads": math.prod(q.shape[:2]), "gqa_group": int(q.shape[1]) // int(k.shape[1])},
        **{"scale": options.scale, "softcap": options.softcap},
        # Never 0, which would turn a hidden score of -Inf into NaN.
        "exponent_factor": max((options.softcap or options.scale) * math.log2(math.e), 2.0**-100),
    }


def defines_for(target: Target, sizes: Sizes, dtype: torch.dtype) -> Defines:
    return {
        **{"KEY_SIZE": sizes.keys, "VALUE_SIZE": sizes.values, "INPUT": INPUT_KERNEL_NAMES[dtype]},
        **{"ENCODING": ENCODINGS[tiles.encoding_of(target)].kernel_name, "NATIVE_FP8": 1},
    }


def rows(x: Any) -> dict[str, Any]:
    """`Rows` in attention_problem.cuh."""
    names = "data", "batch_stride", "head_stride", "token_stride", "heads", "channels"
    return dict(zip(names, (x, *x.stride()[:3], int(x.shape[1]), int(x.shape[3])), strict=True))


def rows_of(x: Any) -> Steps:
    """Gives the `rows` of an input, or of a copy if they are not dense and aligned."""
    starts = x.data_ptr(), *(step * x.itemsize for step in x.stride()[:3])
    if (
        x.stride(3) != 1
        or x.stride(2) > _FARTHEST_ROWS
        or any(start % WIDEST_LOAD for start in starts)
    ):
        x = yield from aligned(x)
    return rows(x)


def _sequences(bounds: Any, tokens: int, tile_tokens: int) -> Steps:
    if bounds is not None and not bounds.is_contiguous():
        bounds = yield from aligned(bounds)
    count = 0 if bounds is None else bounds.shape[0]
    slots = tiles.slots_for(tokens, bounds, tile_tokens)
    return {"bounds": bounds, "count": count, "tokens": tokens, "slots": slots}
