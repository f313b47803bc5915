"""FP8 bytes together with the scales that give them meaning."""

import math
from typing import Any

import torch

from twin8.common.formats import ENCODINGS
from twin8.common.torch_compat import GetAttrKey, register_pytree_node

Scaling = str | tuple[int, int]
# A scaling as ops take it: () for the tensor, or a block's rows and columns, where 0 means all.
Block = tuple[int, ...]
BY_ROW: Block = (1, 0)

_STATE_VERSION = 1


class Fp8Tensor:
    """An immutable pair of FP8 `data` and fp32 `scale`, standing for `data * scale`.

    `scaling` says which elements share a scale: all ("tensor"; the scale is 0-d), those of a row
    ("row"; `[..., 1]`), or those of a `(rows, cols)` block (`[ceil(M / rows), ceil(N / cols)]`,
    where all leading dimensions count as M).
    """

    __module__ = "twin8"  # saved files name the class, so this must never change
    __slots__ = ("_data", "_scale", "_scaling")

    def __init__(self, data: torch.Tensor, scale: torch.Tensor, scaling: Scaling) -> None:
        if not isinstance(data, torch.Tensor) or data.dtype not in ENCODINGS:
            raise TypeError(
                f"data must be a tensor of an FP8 dtype, got {describe(data)}; use "
                "twin8.quantize() for real values, or .view(dtype) for raw bytes"
            )
        if not isinstance(scale, torch.Tensor) or scale.dtype != torch.float32:
            raise TypeError(f"scale must be a float32 tensor, got {describe(scale)}")
        if scale.device != data.device:
            raise ValueError(f"scale is on {scale.device}, but data is on {data.device}")
        block = block_of(scaling)
        scaling, expected = scaling_of(block), scale_shape(data.shape, block)
        if scale.shape != expected:
            raise ValueError(
                f"scale must have shape {list(expected)} for data of shape {list(data.shape)} "
                f"with scaling={scaling!r}, got {list(scale.shape)}"
            )
        self._data, self._scale, self._scaling = data, scale, scaling

    @property
    def data(self) -> torch.Tensor:
        return self._data

    @property
    def scale(self) -> torch.Tensor:
        return self._scale

    @property
    def scaling(self) -> Scaling:
        return self._scaling

    @property
    def shape(self) -> torch.Size:
        return self._data.shape

    @property
    def dtype(self) -> torch.dtype:
        return self._data.dtype

    @property
    def device(self) -> torch.device:
        return self._data.device

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The real values: the product is taken in fp32 and then converted to `dtype`."""
        if dtype not in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
            raise TypeError(f"dtype must be float32, float16, bfloat16 or float64, got {dtype!r}")
        # By its name, since the ops are built on this module.
        op, narrow = torch.ops.twin8.dequantize.default, dtype != torch.float64
        parts = (self._data.view(torch.uint8), self.dtype, self._scale, block_of(self._scaling))
        real: torch.Tensor = op(*parts, dtype if narrow else torch.float32)
        return real.to(dtype)

    def to(self, device: torch.device | str | int) -> "Fp8Tensor":
        """The same bytes and scales on another device. It never changes the encoding."""
        if isinstance(device, torch.dtype):
            raise TypeError(
                f"device must be a device, got {device}; use .dequantize(dtype) or .recode(dtype) "
                "for another dtype"
            )
        device = checked_device(device)
        return Fp8Tensor(self._data.to(device), self._scale.to(device), self._scaling)

    def recode(self, dtype: torch.dtype) -> "Fp8Tensor":
        """The same real values in the other vendor's encoding, OCP or FNUZ.

        Bytes stay and the scale doubles or halves. -0 becomes 0, Inf becomes NaN, and FNUZ
        magnitudes above 224 (e4m3) or 28672 (e5m2) saturate.
        """
        if dtype == self.dtype:
            return self
        source = ENCODINGS[self.dtype]
        if dtype != source.twin:
            raise ValueError(
                f"dtype must be {source.twin} or {self.dtype} to recode {self.dtype}, got "
                f"{dtype!r}; for another precision, dequantize and quantize again"
            )
        largest = source.last_shared_code
        codes = self._data.view(torch.uint8)
        sign, magnitude = codes & 0x80, codes & 0x7F
        if source.fnuz:
            codes = (sign | magnitude.clamp(max=largest)).masked_fill(codes == 0x80, 0x7F)
        else:
            codes = codes.masked_fill(magnitude == 0, 0).masked_fill(magnitude > largest, 0x80)
        scale = self._scale * (0.5 if source.fnuz else 2.0)
        return Fp8Tensor(codes.view(dtype), scale, self._scaling)

    def __getstate__(self) -> dict[str, Any]:
        # As bytes, because plain pickle cannot restore an FP8 tensor.
        parts = {"codes": self._data.view(torch.uint8), "dtype": self.dtype, "scale": self._scale}
        return {"version": _STATE_VERSION, **parts, "scaling": self._scaling}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != _STATE_VERSION:
            raise ValueError(
                f"this Fp8Tensor was saved in version {state['version']}, and this twin8 reads "
                f"version {_STATE_VERSION}; update twin8"
            )
        data = state["codes"].view(state["dtype"])
        Fp8Tensor.__init__(self, data, state["scale"], state["scaling"])

    def __repr__(self) -> str:
        return (
            f"Fp8Tensor(shape={list(self.shape)}, dtype={self.dtype}, "
            f"scaling={self._scaling!r}, device='{self.device}')"
        )


def unchecked(data: torch.Tensor, scale: torch.Tensor, scaling: Scaling) -> Fp8Tensor:
    """An Fp8Tensor of parts that are known to fit, or of the placeholders that pytrees pass."""
    if torch.compiler.is_dynamo_compiling():
        return Fp8Tensor(data, scale, scaling)
    tensor = object.__new__(Fp8Tensor)
    tensor._data, tensor._scale, tensor._scaling = data, scale, scaling
    return tensor


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Leading dimensions count as rows."""
    return math.prod(shape[:-1]), shape[-1] if len(shape) else 1


def checked_device(device: object) -> torch.device:
    if isinstance(device, bool) or not isinstance(device, (torch.device, str, int)):
        raise TypeError(f"device must be a device, got {describe(device)}")
    try:
        return torch.device(device)
    except RuntimeError:
        raise ValueError(
            f'device must be one such as "cpu" or "cuda:0" (on AMD too), got {device!r}'
        ) from None


def block_of(scaling: object) -> Block:
    if isinstance(scaling, str) and scaling in ("tensor", "row"):
        return () if scaling == "tensor" else BY_ROW
    if isinstance(scaling, (tuple, list)) and len(scaling) == 2:
        rows, cols = scaling
        if type(rows) is int and type(cols) is int and 0 < rows < 2**62 and 0 < cols < 2**62:
            return rows, cols
    raise ValueError(
        f'scaling must be "tensor", "row" or a block of two positive integers such as (1, 128); '
        f"got {scaling!r}"
    )


def scaling_of(block: Block) -> Scaling:
    if not block:
        return "tensor"
    return (block[0], block[1]) if block[1] else "row"


def scale_shape(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    if not block or block == BY_ROW:
        return (*shape[:-1], 1) if block else ()
    rows, cols = matrix_shape(shape)
    return ceil_div(rows, block[0]), ceil_div(cols, block[1])


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def describe(value: object) -> str:
    """Names what a wrong argument was, without printing its elements."""
    if hasattr(value, "is_cuda"):  # a tensor, or a plan's buffer
        return f"a {value.dtype} tensor of shape {list(value.shape)}"  # type: ignore[attr-defined]
    if hasattr(value, "is_fixed"):  # a plan's symbol
        value = value.value  # type: ignore[attr-defined]
    return str(value) if isinstance(value, torch.dtype) else type(value).__name__


torch.serialization.add_safe_globals([Fp8Tensor])
register_pytree_node(
    Fp8Tensor,
    lambda tensor: ([tensor.data, tensor.scale], tensor.scaling),
    lambda parts, scaling: unchecked(*parts, scaling=scaling),  # type: ignore[misc]
    serialized_type_name="twin8.Fp8Tensor",
    flatten_with_keys_fn=lambda tensor: (
        [(GetAttrKey(name), getattr(tensor, name)) for name in ("data", "scale")],
        tensor.scaling,
    ),
)
