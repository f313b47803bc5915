"""MXFP4 as gpt-oss is published: whole stacks of experts, and nothing else.

A stack has `*_blocks` [E, N, K / 32, 16] and `*_scales` [E, N, K / 32], both uint8. Its rows are in
the order of the model's own stack.
"""

from collections.abc import Mapping

import torch

from twin8.common.tensor import ceil_div
from twin8.common.tensor_files import Entry
from twin8.hf.checkpoint.formats import fields
from twin8.hf.checkpoint.formats.matrix import Format, Matrix, checked
from twin8.hf.checkpoint.methods import Json

_SCHEME = fields.fp4_scheme("mxfp4")
_SUFFIXES = ("_blocks", "_scales")


def read(_: Json) -> Format:
    return Format("mxfp4", lambda *_: _SCHEME)


def stack_names(entries: Mapping[str, Entry]) -> list[str]:
    return sorted({name.rpartition("_")[0] for name in entries if name.endswith(_SUFFIXES)})


def matrices(name: str, entries: Mapping[str, Entry], shape: torch.Size) -> list[Matrix]:
    """Each expert's part of the files, so that a stack is never read whole."""
    (count, rows, k), groups = shape, ceil_div(shape[2], _SCHEME.group)
    if absent := [name + suffix for suffix in _SUFFIXES if name + suffix not in entries]:
        raise ValueError(f"{absent[0]} is missing")
    blocks, scales = (entries[name + suffix] for suffix in _SUFFIXES)
    checked(blocks, torch.uint8, count, rows, groups, _SCHEME.group // 2)
    checked(scales, torch.uint8, count, rows, groups)

    def part(whole: Entry, expert: int, columns: int) -> Entry:
        size = whole.size // count
        return whole._replace(shape=(rows, columns), start=whole.start + expert * size, size=size)

    if k % _SCHEME.group:
        raise ValueError(f"{blocks.name} stands for {k} columns, which is no multiple of 32")
    return [
        Matrix(
            name,
            {"weight_packed": part(blocks, e, k // 2), "weight_scale": part(scales, e, groups)},
        )
        for e in range(count)
    ]


def of_stack(name: str, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The tensors to write, from a frozen stack's state_dict."""
    blocks = state["weight_packed"].unflatten(-1, (-1, _SCHEME.group // 2))
    return {f"{name}_blocks": blocks, f"{name}_scales": state["weight_scale"]}
