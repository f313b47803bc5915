"""What a call works out once and then looks up."""

from typing import TypeVar

Value = TypeVar("Value")

_MOST_ENTRIES = 4096


class Memo(dict[object, Value]):
    """A bounded dictionary whose lookups stay as quick as a plain one's."""

    def remember(self, key: object, value: Value) -> Value:
        if len(self) >= _MOST_ENTRIES:
            self.clear()
        self[key] = value
        return value
