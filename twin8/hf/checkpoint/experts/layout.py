"""Which of a checkpoint's matrices lies where in a stack of experts.

transformers' operations would scramble codes and scales. So they are run on small numbered marks in
place of the matrices, and the result shows where each one goes.
"""

import itertools
import re
from collections.abc import Collection, Iterable
from typing import Any

import torch

from twin8.hf.checkpoint import names
from twin8.hf.checkpoint.names import Group, Reader, owner_of
from twin8.nn.moe.finding import follows_interface, projections_of
from twin8.nn.selection import weights_of

Tensor = torch.Tensor
# For each expert, the stored names of its gate and its up projection, or of its one matrix.
Layout = list[list[str]]

NUMBERED = re.compile(r"(.*experts)\.(\d+)\.([^.]+)")  # the stored name of an expert's matrix
_ROWS, _COLUMNS = 2, 3  # of a mark; they differ, so that a transposed one shows


def stack_keys(model: Any, experts: str) -> list[str]:
    return [f"{experts}.{name}" for name in projections_of(model.get_submodule(experts))]


def groups_of(reader: Reader, matrices: Iterable[str]) -> list[Group]:
    """Those of the matrices that transformers stacks into experts that twin8 can freeze."""
    groups = reader.sort(f"{name}.weight" for name in matrices if NUMBERED.fullmatch(name))[1]
    return [g for g in groups if follows_interface(reader.model.get_submodule(owner_of(g.key)))]


def stored(model: Any, group: Group) -> dict[str, Layout]:
    """By the key of each stack that the group's matrices make."""
    _check_none_is_missing(group, _shape(model, group.key)[0])
    weights = group.names()
    number_of = {name: number for number, name in enumerate(weights)}
    made = group.convert(lambda name: torch.full((_ROWS, _COLUMNS), number_of[name], device="cpu"))
    layouts = {}
    for key, marks in made.items():
        count, parts = _shape(model, key)
        marks = marks.mT if model.get_submodule(owner_of(key)).is_transposed else marks
        if marks.shape != (count, parts * _ROWS, _COLUMNS):
            raise ValueError(
                f"{key} needs {count * parts} matrices for its {count} experts, and cannot be made "
                f"of the {len(weights)} from {weights[0]} to {weights[-1]}"
            )
        rows = marks[:, :, 0].tolist()
        layouts[key] = [[owner_of(weights[n]) for n in dict.fromkeys(each)] for each in rows]
    return layouts


def _shape(model: Any, key: str) -> tuple[int, int]:
    """The number of experts, and of the stored matrices that each has in this stack."""
    count = len(weights_of(model.get_submodule(owner_of(key)))[0])
    return count, 1 + key.endswith(".gate_up_proj")


def _check_none_is_missing(group: Group, count: int) -> None:
    """Stacking would close a gap in the numbers, and give tokens to the wrong experts."""
    for weights in group.parts.values():
        found = [match for name in weights if (match := NUMBERED.fullmatch(owner_of(name)))]
        numbers = {match[2] for match in found}
        gap = next(number for number in itertools.count() if str(number) not in numbers)
        if gap < max(count, len(numbers)):
            raise ValueError(f"the checkpoint is missing {found[0][1]}.{gap}.{found[0][3]}")


def published(model: Any, rebuilt: Any, experts: Collection[str]) -> dict[str, Layout]:
    """By the key of each stack of those modules that readers can build from a matrix an expert.

    `rebuilt` is the model that a reader makes of the saved config.
    """
    if not experts:
        return {}
    reader, keys = Reader(rebuilt), [key for name in experts for key in stack_keys(rebuilt, name)]
    layouts: dict[str, Layout] = {}
    # Some families come as whole stacks, but are read from matrices too. So the converters are the
    # reader's, and not those that loaded the model. Its renamings stay if they lead a reader back.
    for renamings in (names.renamings_of(model), []):
        transforms = [*renamings, *reader.converters]
        for group in names.reverse_groups(transforms, [k for k in keys if k not in layouts]):
            layouts |= _split(reader, transforms, group)
    whole = [name for name in experts if all(key in layouts for key in stack_keys(rebuilt, name))]
    return {key: layouts[key] for key in keys if owner_of(key) in whole}


def _split(reader: Reader, transforms: list[Any], keys: list[str]) -> dict[str, Layout]:
    """Empty unless `transforms` undo these stacks into matrices that the reader stacks again."""
    model, marks = reader.model, {}
    for key in keys:
        count, parts = _shape(model, key)
        mark = torch.empty(count, parts * _ROWS, _COLUMNS, device="meta")
        marks[key] = mark.mT if model.get_submodule(owner_of(key)).is_transposed else mark
    try:
        matrices = map(owner_of, names.reverted(model, transforms, marks))
        layouts = [stored(model, group) for group in groups_of(reader, matrices)]
    except (ValueError, RuntimeError):  # as when frozen experts share their names with plain ones
        return {}
    return layouts[0] if len(layouts) == 1 and layouts[0].keys() == {*keys} else {}
