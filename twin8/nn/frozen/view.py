"""What a frozen layer gives for `.weight`."""

from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map_only

from twin8.common.tensor import Fp8Tensor
from twin8.ops.ints.weight import IntWeight

Tensor = torch.Tensor

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


def refuse_write(*_: object) -> NoReturn:
    raise TypeError(
        "a frozen layer's weight cannot be changed; change it, or merge adapters into it, before "
        "twin8.freeze"
    )


class WeightView(Tensor):
    """Read-only, and without memory. Its shape and dtype cost nothing; an op dequantizes it."""

    quantized: Fp8Tensor | IntWeight

    def __new__(cls, quantized: Fp8Tensor | IntWeight, dtype: torch.dtype) -> "WeightView":
        view = Tensor._make_wrapper_subclass(
            cls, quantized.shape, dtype=dtype, device=quantized.device
        )
        view.quantized = quantized
        return view

    data = property(lambda self: self, refuse_write)
    __setitem__ = refuse_write

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.quantized.dequantize(dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.quantized!r} as {self.dtype}"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having one keeps PyTorch's transformer layers off the fast path that reads weights."""
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op in _ALIASES:
            return cls(args[0].quantized, args[0].dtype)
        parameters = op._schema.arguments
        given = dict(zip((each.name for each in parameters), args, strict=False), **kwargs or {})
        for each in parameters:
            if each.alias_info and each.alias_info.is_write:
                tree_map_only(cls, refuse_write, given.get(each.name))
        args, kwargs = tree_map_only(cls, lambda view: view.dequantize(view.dtype), (args, kwargs))
        return op(*args, **kwargs or {})
