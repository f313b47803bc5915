"""Recognizes a long list of tensors as like an earlier one, with no Python for each."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from twin8.ops.registry import PLAIN_TYPES
from twin8.ops.views import WIDEST_LOAD

Tensor = torch.Tensor

_IS_NESTED = operator.attrgetter("is_nested")


def are_plain(tensors: Sequence[object]) -> bool:
    """Only such may be shown to `Lookalikes`: a nested tensor would end the process there."""
    return PLAIN_TYPES.issuperset(map(type, tensors)) and not any(map(_IS_NESTED, tensors))


def guards_for(distinct: Sequence[Tensor]) -> Any:
    """Its `check` tells whether others have their types, devices, dtypes, shapes and strides."""
    guards = torch._C._dynamo.guards.TensorGuards
    return guards(*distinct, dynamic_dims_sizes=None, dynamic_dims_strides=None)


class Lookalikes:
    """Tensors of these types, devices, dtypes and layouts, by torch.compile's own guards."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        distinct, self._places = _distinct(tensors)
        self._guards = guards_for(distinct)
        self._misalignments = _misalignments(distinct)

    def matches(self, tensors: Sequence[Tensor]) -> bool:
        distinct, places = _distinct(tensors)
        return (
            places == self._places
            and self._guards.check(*distinct)
            and _misalignments(distinct) == self._misalignments
        )


def _distinct(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[int]]:
    """The guards refuse an object that comes twice. Also gives each entry's last place."""
    identities = list(map(id, tensors))
    last = dict(zip(identities, range(len(tensors)), strict=True))
    return list(map(tensors.__getitem__, last.values())), list(map(last.__getitem__, identities))


def _misalignments(tensors: Sequence[Tensor]) -> list[int]:
    return [address % WIDEST_LOAD for address in map(Tensor.data_ptr, tensors)]
