"""What a frozen layer gives for `.weight`."""

from typing import Any, NoReturn

import torch

from twin8.common.tensor import Fp8Tensor
from twin8.common.torch_compat import (
    DisableTorchFunctionSubclass,
    make_subclass,
    make_wrapper_subclass,
    tree_map_only,
    written_arguments,
)
from twin8.ops.int_gemm.weight import IntWeight

Tensor = torch.Tensor

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


def refuse_write(*_: object) -> NoReturn:
    raise TypeError(
        "a frozen layer's weight cannot be changed; change it before twin8.freeze, or merge an "
        "adapter into it by PEFT's merge_and_unload()"
    )


class ReadOnly(Tensor):
    """A view of a frozen weight, such as a row. Its own views are read-only too."""

    _plain: Tensor

    def __new__(cls, plain: Tensor) -> "ReadOnly":
        view: ReadOnly = make_subclass(cls, plain)
        view._plain = plain
        return view

    def _read(self) -> Tensor:
        return self._plain

    data = property(lambda self: self, refuse_write)
    __setitem__ = refuse_write

    # PyTorch has these only for plain tensors.
    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._read().numpy(force=force)
        array.flags.writeable = False
        return array

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._read())

    def __format__(self, spec: str) -> str:
        return format(self._read(), spec) if self.ndim == 0 or spec else str(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._read().clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having one keeps PyTorch's transformer layers off the fast path that reads weights."""
        with DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        tree_map_only(ReadOnly, refuse_write, written_arguments(op, args, kwargs or {}))
        if op in _ALIASES and isinstance(args[0], WeightView):
            return WeightView(args[0].quantized, args[0].dtype)
        storages = []

        def read(view: ReadOnly) -> Tensor:
            # PyTorch ties a view to its base's version counter, which an inference tensor lacks.
            with torch.inference_mode(view.is_inference()):
                plain = view._read()
            storages.append(plain.untyped_storage())
            return plain

        def guarded(result: Tensor) -> Tensor:
            """A schema cannot tell: `reshape` and `to` may give a view or a copy."""
            is_dense = type(result) is Tensor and result.layout == torch.strided
            if is_dense and any(result.untyped_storage() is each for each in storages):
                with torch.inference_mode(result.is_inference()):
                    return ReadOnly(result)
            return result

        args, kwargs = tree_map_only(ReadOnly, read, (args, kwargs))
        return tree_map_only(Tensor, guarded, op(*args, **kwargs or {}))


class WeightView(ReadOnly):
    """The whole weight, without memory. Its shape and dtype cost nothing; an op dequantizes it."""

    quantized: Fp8Tensor | IntWeight

    def __new__(cls, quantized: Fp8Tensor | IntWeight, dtype: torch.dtype) -> "WeightView":
        view: WeightView = make_wrapper_subclass(
            cls, quantized.shape, dtype=dtype, device=quantized.device
        )
        view.quantized = quantized
        return view

    def _read(self) -> Tensor:
        return self.quantized.dequantize(self.dtype)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.quantized.dequantize(dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.quantized!r} as {self.dtype}"
