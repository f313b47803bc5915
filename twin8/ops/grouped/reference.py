"""The definition of a grouped GEMM: a dense one for each group. It waits for the offsets."""

import itertools
from collections.abc import Iterator

import torch

from twin8.ops.gemm import reference as dense
from twin8.ops.gemm.problem import K_TILE, Options, Tensors, has_blocks
from twin8.ops.int_gemm import reference as ints

Tensor = torch.Tensor


def runs_of(offsets: Tensor, rows: int) -> Iterator[slice]:
    """A group ends at the largest offset so far, within the rows that exist."""
    ends = itertools.accumulate((min(end, rows) for end in offsets.tolist()), max, initial=0)
    return itertools.starmap(slice, itertools.pairwise(ends))


def by_rows(given: Tensors, offsets: Tensor, options: Options) -> Tensor:
    (x, x_scale, *stacks), multiply = given, ints.linear if options.ints else dense.linear
    width = options.ints.channels if options.ints else given.w.shape[1]
    out: Tensor = x.new_zeros((len(x), width), dtype=options.out_dtype)
    has_rows = x_scale is not None and options.x_block != ()
    for group, rows in enumerate(runs_of(offsets, len(x))):
        if rows.stop > rows.start:
            own = (None if stack is None else stack[group] for stack in stacks)
            scale = x_scale[rows] if has_rows else x_scale
            out[rows] = multiply(Tensors(x[rows], scale, *own), options)
    return out


def by_k(given: Tensors, offsets: Tensor, options: Options) -> Tensor:
    x, x_scale, w, w_scale, _ = given
    out: Tensor = x.new_zeros((len(offsets), len(x), len(w)), dtype=options.out_dtype)
    for group, run in enumerate(runs_of(offsets, x.shape[1])):
        steps = slice(run.start // K_TILE, run.stop // K_TILE)
        a, b = (s[:, steps] if has_blocks(options.x_block) else s for s in (x_scale, w_scale))
        if run.stop > run.start:
            out[group] = dense.linear(Tensors(x[:, run], a, w[:, run], b, None), options)
    return out
