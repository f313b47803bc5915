"""Activation order, in which any columns of a weight may form a group, as GPTQ's `g_idx` says.

The weight holds its columns sorted by group, and a GEMM first gathers those of x likewise.
"""

from typing import Any

import torch

from twin8.common.target import Target
from twin8.common.tensor import ceil_div, describe, matrix_shape
from twin8.ops.gemm.problem import pitch_of, readable_operand
from twin8.ops.views import WIDEST_LOAD, aligned
from twin8.runtime.plan import Steps, launch

Tensor = torch.Tensor

_THREADS, _RUN = 256, 8


def order_of(g_idx: object, k: int, group: int) -> Tensor | None:
    """The columns sorted by group, in int32, or None if they already are."""
    if not isinstance(g_idx, Tensor) or g_idx.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"must be a tensor of int32 or int64, but is {describe(g_idx)}")
    if g_idx.shape != (k,):
        raise ValueError(f"must have the shape [{k}], but has {list(g_idx.shape)}")
    if g_idx.is_meta:
        return g_idx.int()
    usual, (groups, order) = torch.arange(k, device=g_idx.device) // group, g_idx.sort(stable=True)
    if torch.equal(groups.long(), usual):
        return None if torch.equal(g_idx, groups) else order.int()
    if groups[0] < 0 or groups[-1] > usual[-1]:
        raise ValueError(
            f"must lie from 0 to {usual[-1]}, but ranges from {groups[0]} to {groups[-1]}"
        )
    raise ValueError(f"must give each group {group} columns, and the last group the rest")


def places_in(order: Tensor) -> Tensor:
    """Where each of the ordinary columns lies."""
    return order.argsort(-1)


def gathered(target: Target, x: Any, order: Any, offsets: Any = None) -> Steps:
    """Gives x with its columns in that order, and its rows padded as a GEMM needs."""
    k, piece = int(x.shape[-1]), WIDEST_LOAD // x.itemsize
    x, _ = yield from readable_operand(x, None, (), False)
    out = x.new_empty((*x.shape[:-1], width := ceil_div(k, piece) * piece))
    g = {"x": x, "order": (yield from aligned(order)), "offsets": offsets, "out": out}
    g |= {"x_pitch": pitch_of(x) // x.itemsize, "width": width, "k": k}
    g["groups"] = 1 if offsets is None else order.shape[0]
    blocks = matrix_shape(x.shape)[0] * ceil_div(width, _THREADS * _RUN)
    defines = {"GROUPED": offsets is not None}
    yield launch(target, "int_gemm/gather_columns.cu", blocks, _THREADS, defines, {"g": g})
    return out
