"""The launches of a grouped GEMM."""

from typing import Any

import torch

from twin8.common.target import Target
from twin8.common.tensor import ceil_div
from twin8.ops.families import Variant, parse
from twin8.ops.gemm.plan import ranked
from twin8.ops.gemm.problem import (
    Gemm,
    Groups,
    Options,
    Tensors,
    gemm_of,
    is_foreign,
    pitch_of,
    readable_operand,
)
from twin8.ops.gemm.scheduler import cut
from twin8.ops.views import WIDEST_LOAD, aligned
from twin8.runtime.plan import Steps, launch

MOST_ROWS = 2**30  # of x, and of all groups' weights: kernels count them in 32 bits
_LISTING_THREADS, _ZEROED_A_BLOCK = 256, 2**16  # bytes


def by_rows(
    target: Target, out: Any, given: Tensors, offsets: Any, options: Options, request: Any
) -> Steps:
    """`given` has stacks for w, its scale and the bias. It gives the variant that runs."""
    x, x_scale = yield from readable_operand(
        *given[:2], options.x_block, is_foreign(given.x, target)
    )
    w, w_scale = given.w, given.w_scale
    if not options.ints and (is_foreign(w, target) or not _is_readable(w)):
        w = yield from aligned(w)
        w, w_scale = yield from readable_operand(w, w_scale, options.w_block, is_foreign(w, target))
    stacks = w, w_scale, given.bias
    groups = Groups(int(w.shape[0]), (yield from aligned(offsets)), stacks)
    firsts = (stack and _first(stack) for stack in stacks)
    gemm = gemm_of(Tensors(x, x_scale, *firsts), options._replace(groups=groups), target)
    variant = _chosen(gemm, request)

    table = x.new_empty((1 + cut(gemm, variant).down, 4), dtype=torch.int32)  # RowTiles
    yield _list_row_tiles(gemm, variant, groups, table, out)
    gemm = gemm._replace(options=options._replace(groups=groups._replace(offsets=table)))
    yield from variant.family.steps(gemm, variant, out)
    return variant


def by_k(
    target: Target, out: Any, given: Tensors, offsets: Any, options: Options, request: Any
) -> Steps:
    x, x_scale = yield from readable_operand(*given[:2], options.x_block, False)
    w, w_scale = yield from readable_operand(*given[2:4], options.w_block, False)
    groups = Groups(int(out.shape[0]), (yield from aligned(offsets)))
    gemm = gemm_of(Tensors(x, x_scale, w, w_scale, None), options._replace(groups=groups), target)
    variant = _chosen(gemm, request)
    yield from variant.family.steps(gemm, variant, out)
    return variant


def _first(stack: Any) -> Any:
    return stack.as_strided(stack.shape[1:], stack.stride()[1:])


def _is_readable(w: Any) -> bool:
    """The groups must lie below one another in one matrix, or side by side as in its transpose."""
    (count, rows, k), stride = w.shape, w.stride(0)
    if (pitch := pitch_of(_first(w))) is None:
        return False
    is_below = stride % pitch == 0 and stride // pitch * count <= MOST_ROWS
    is_beside = stride % WIDEST_LOAD == 0 and rows > 1 and stride * (count - 1) + k <= pitch
    return bool(count == 1 or is_below or (is_beside and pitch <= MOST_ROWS))


def _chosen(gemm: Gemm, request: str | None) -> Variant:
    """The tuning tables are of dense GEMMs, and groups give enough tiles without split-K."""
    wanted = None if request is None else parse(request, gemm.options.op)
    own = (each for each in ranked(gemm, wanted, tuned=False) if not each.family.calls_library)
    if (variant := next(own, None)) is None:
        raise ValueError(f'kernel "{request}" has no grouped form')
    return variant


def _list_row_tiles(gemm: Gemm, variant: Variant, groups: Groups, table: Any, out: Any) -> Any:
    pitch, target = gemm.n * out.itemsize, gemm.target
    blocks = min(ceil_div(gemm.m * pitch, _ZEROED_A_BLOCK), target.multiprocessors)
    arguments = {"offsets": groups.offsets, "table": table, "out": out, "out_pitch": pitch}
    arguments |= {"groups": groups.number, "rows": gemm.m, "blocks": blocks}
    arguments["tile_rows"] = variant.rows * variant.cluster[0]
    defines = {"STORE_BYTES": 2 if pitch % WIDEST_LOAD else WIDEST_LOAD}
    return launch(target, "gemm/list_row_tiles.cu", blocks, _LISTING_THREADS, defines, arguments)
