"""Learns what one of transformers' mask functions allows, by calling it on symbols.

They are nests of closures, whose contents differ between releases and are hidden from Dynamo.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

Tensor = torch.Tensor


class Rule:
    """Conditions that must all hold. It stands for a tensor of booleans."""

    device = None

    def __init__(
        self,
        is_causal: bool = False,
        window: int | None = None,
        documents: Tensor | None = None,
        by_position: bool = False,
    ) -> None:
        self.is_causal, self.window = is_causal, window
        self.documents = documents  # [batch, tokens], a number for each document
        self.by_position = by_position  # it compares position_ids, which agree within a document

    def __and__(self, other: "Rule") -> "Rule":
        _require(type(other) is Rule and (self.window is None or other.window is None))
        _require(self.documents is None or other.documents is None)
        return Rule(
            self.is_causal or other.is_causal,
            other.window if self.window is None else self.window,
            other.documents if self.documents is None else self.documents,
            self.by_position or other.by_position,
        )

    def to(self, _: object) -> "Rule":
        return self


class _Index:
    """The query's or the key's index, or its entry in a table, less a number."""

    def __init__(self, is_key: bool, table: Tensor | None = None, less: int = 0) -> None:
        self.is_key, self.table, self.less = is_key, table, less

    def new_ones(self, *_: object, **__: object) -> Rule:
        return Rule()

    def __sub__(self, number: object) -> "_Index":
        if not isinstance(number, int):
            raise TypeError
        return _Index(self.is_key, self.table, self.less + number)

    def __ge__(self, number: object) -> Rule:
        _require(type(number) is int and number == 0 and self.table is None and not self.less)
        return Rule()

    def __le__(self, query: "_Index") -> Rule:
        _require(self._is_key_of(query) and not query.less)
        return Rule(is_causal=True, by_position=self.table is not None)

    def __gt__(self, query: "_Index") -> Rule:
        _require(self._is_key_of(query) and query.less > 0)
        return Rule(window=query.less, by_position=self.table is not None)

    def __eq__(self, key: Any) -> Any:
        _require(key._is_key_of(self) and not self.less and self.table is not None)
        return Rule(documents=self.table)

    def __bool__(self) -> bool:
        raise TypeError

    def _is_key_of(self, query: "_Index") -> bool:
        return self.is_key and not (query.is_key or self.less) and self.table is query.table


class _Lookups(TorchFunctionMode):
    """Lets a symbol index a tensor, as in `table[batch, index]`, and refuses every other op."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        _require(function == Tensor.__getitem__ and type(args[1]) is tuple and len(args[1]) == 2)
        index = args[1][1]
        _require(type(index) is _Index and index.table is None and not index.less)
        return _Index(index.is_key, args[0])


def rule_of(function: Callable[..., Any]) -> Rule | None:
    """None if the function asks for anything that the kernels lack."""
    try:
        with _Lookups():
            rule = function(0, None, _Index(False), _Index(True))
    except (TypeError, AttributeError):
        return None
    if type(rule) is not Rule or (rule.by_position and rule.documents is None):
        return None
    return rule if rule.is_causal or rule.window is None else None


def _require(holds: bool) -> None:
    if not holds:
        raise TypeError
