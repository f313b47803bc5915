"""The launches of attention's backward pass."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.common.target import Target
from twin8.common.tensor import ceil_div
from twin8.ops.attention import cases, tiles
from twin8.ops.attention.families import QUERY_TILE, Sizes, chosen_family
from twin8.ops.attention.plan import CONVERTING_THREADS, defines_for, problem_of, rows, rows_of
from twin8.ops.attention.problem import Gradients, Operands, Options
from twin8.ops.views import aligned
from twin8.runtime.plan import Steps, launch

_TERMS = 2  # `RowTerms` in attention_gradients.cuh


def gradients(
    target: Target, made: Any, operands: Operands, options: Options, others: Sequence[Any]
) -> Steps:
    (out, lse, of_out, of_lse, kernel), found, (q, k, *_) = others, Gradients(*made), operands
    problem = yield from problem_of(target, operands, options, QUERY_TILE)
    family, sizes = chosen_family(target, kernel), Sizes.of(q.shape[3], options.value_size)
    query_tiles = problem["all_heads"] * problem["queries"]["slots"]
    key_heads = math.prod(k.shape[:2])

    def scratch(of_row: int, dtype: torch.dtype) -> Any:
        return q.new_empty((query_tiles, QUERY_TILE * of_row), dtype=dtype)

    b = {
        "problem": problem,
        "of_out": (yield from rows_of(of_out)),
        "codes": scratch(max(sizes.values, tiles.ROW_BYTES), torch.uint8),
        "terms": scratch(_TERMS, torch.float32),
        "sums": scratch(sizes.keys + 1, torch.float32),
    }
    defines = defines_for(target, sizes, q.dtype) | {"OUTPUT": INPUT_KERNEL_NAMES[options.dtype]}
    of_lse = None if of_lse is None else (yield from aligned(of_lse))
    before = {
        **{"b": b, "out": (yield from rows_of(out)), "lse": (yield from aligned(lse))},
        **{"of_lse": of_lse, "sinks": operands.sinks, "of_sinks": found.sinks},
    }
    path = "attention/attention_backward_rows.cu"
    yield launch(target, path, query_tiles, CONVERTING_THREADS, defines, before)

    # A section has blocks enough that its short ones can even out its long ones.
    blocks, sequences = key_heads * k.shape[2], max(problem["keys"]["count"] - 1, 1)
    sections = max(blocks // (2 * target.multiprocessors * sequences), 1)
    together = ceil_div(key_heads, sections)
    arguments = {"b": b, "of_k": rows(found.k), "of_v": rows(found.v), "heads_together": together}
    capped = defines | {"SOFTCAP": options.softcap > 0}
    yield from family.backward(target, sizes, capped, blocks, arguments)

    after = {
        **{"b": b, "of_lse": of_lse, "is_anchored": options.is_anchored},
        **{"of_q": rows(found.q), "score_sums": found.score_sums},
    }
    path = "attention/attention_backward_finish.cu"
    yield launch(target, path, query_tiles, CONVERTING_THREADS, defines, after)
    yield cases.like(family, sizes, q.dtype, options, target).backward_case()
