"""A mask as its description, which transformers hands to each layer in place of a tensor."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from twin8.common.torch_compat import tree_map_only

Tensor = torch.Tensor


class Mask:
    """It stands for a boolean `[batch, 1, rows, keys]`, and becomes one if a model computes on it.

    Args:
        past: the key of the first query's own token. A static KV cache keeps it on the device.
        seen: `[batch, keys]`, false for padding.
        starts: `[batch, rows]`, true where a document follows another in its row.
        start_count: how many of those there are, if the host knows.
    """

    ndim, dtype, requires_grad = 4, torch.bool, False

    def __init__(
        self,
        sizes: tuple[int, int, int],
        device: torch.device,
        is_causal: bool,
        past: int | Tensor = 0,
        window: int | None = None,
        seen: Tensor | None = None,
        starts: Tensor | None = None,
        start_count: int | None = None,
    ) -> None:
        self.batch, self.rows, self.keys = sizes
        self.device, self.is_causal, self.past, self.window = device, is_causal, past, window
        self.seen, self.starts, self.start_count = seen, starts, start_count
        self.found: dict[Any, Any] = {}  # what one layer works out for the others
        self.exposed: Tensor | None = None  # the model may have changed it, so it then prevails

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.batch, 1, self.rows, self.keys))

    @property
    def used_keys(self) -> int:
        """The rest are the room left in a static KV cache."""
        if not self.is_causal or isinstance(self.past, Tensor):
            return self.keys
        return min(self.keys, self.past + self.rows)

    @property
    def is_padded(self) -> bool:
        return self.seen is not None or isinstance(self.past, Tensor)

    @property
    def is_default(self) -> bool:
        """Whether, but for padding and documents, it is what "sdpa" takes no mask to mean."""
        if isinstance(self.past, Tensor) or self.window is not None:
            return False
        return not self.is_causal or self.past == (self.keys - 1 if self.rows == 1 else 0)

    def dense(self) -> Tensor:
        key = torch.arange(self.keys, device=self.device)
        own = torch.arange(self.rows, device=self.device)[:, None] + self.past
        allowed = key <= own if self.is_causal else key >= 0
        if self.window is not None:
            allowed = allowed & (key > own - self.window)
        if self.seen is not None:
            allowed = allowed & self.seen[:, None, None]
        if self.starts is not None:
            documents = self.starts.cumsum(1)[:, None]
            allowed = allowed & (documents[..., None] == documents[:, :, None])
        return allowed.expand(self.shape)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Accelerate moves each layer's arguments to that layer's device."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if like.dtype != self.dtype or self.exposed is not None:
            return self._tensor().to(*args, **kwargs)
        if like.device != self.device and like.device not in self.found:
            moved = self.found[like.device] = copy.copy(self)
            moved.device, moved.found = like.device, {}
            vars(moved).update(tree_map_only(Tensor, lambda x: x.to(like.device), vars(moved)))
        return self.found.get(like.device, self)

    def contiguous(self) -> "Mask":
        return self

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def _tensor(self) -> Tensor:
        if self.exposed is None:
            self.exposed = self.dense().contiguous()
        return self.exposed

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self._tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Mask, Mask._tensor, (args, kwargs or {}))
        return function(*args, **kwargs)


def _on_the_tensor(name: str) -> Callable[..., Any]:
    return lambda mask, *args: getattr(mask._tensor(), name)(*args)


# Python looks for operators on the class, so `__getattr__` never sees them.
_BINARY = "add", "sub", "mul", "and", "or", "xor"
for _name in (
    *("getitem", "setitem", "len", "bool", "invert", "eq", "ne", "lt", "le", "gt", "ge"),
    *(side + each for each in _BINARY for side in ("", "r")),
):
    setattr(Mask, f"__{_name}__", _on_the_tensor(f"__{_name}__"))
