"""`IntWeight`."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from twin8.backends.devices import wave_of
from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.common.tensor import checked_device, describe
from twin8.common.torch_compat import GetAttrKey, register_pytree_node
from twin8.ops.int_gemm import packing
from twin8.ops.int_gemm.dequantize import dequantize_ints
from twin8.ops.int_gemm.nibbles import check_codes, pack_int4, unpack_int4
from twin8.ops.int_gemm.packing import Layout

Tensor = torch.Tensor

GROUP_SIZES = (32, 64, 128)
_STATE_VERSION = 1


class IntWeight:
    """An immutable weight `[N, K]`, or a stack `[E, N, K]`, standing for `(code - zero) * scale`.

    It holds one copy, in the order of its device's matrix instruction. `codes()`, `scale` and
    `zero` give new tensors in the ordinary order. Make one by `twin8.quantize_weight` or
    `from_codes`.
    """

    __module__ = "twin8"  # saved files name the class, so this must never change
    __slots__ = ("_blocks", "_channel_scale", "_layout")

    _blocks: Tensor
    _channel_scale: Tensor | None  # the scales of groups lie in the blocks
    _layout: Layout

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("make an IntWeight by twin8.quantize_weight() or IntWeight.from_codes()")

    @classmethod
    @torch.inference_mode(False)  # or no backward pass could save it
    def from_codes(
        cls,
        codes: Tensor,
        scale: Tensor,
        bits: int,
        *,
        zero: Tensor | None = None,
        group_size: int | None = None,
    ) -> "IntWeight":
        """From integers that were rounded elsewhere. It keeps none of its arguments.

        Args:
            codes: signed, in int8, `[N, K]` or `[E, N, K]`.
            scale: `[N]`, or `[N, ceil(K / group_size)]`, in any float dtype.
            zero: in the range of the codes, and shaped as `scale` is.
        """
        check_format(bits, group_size)
        check_codes("codes", codes, bits)
        check_matrices("codes", codes)
        channels, k, has_zeros = codes.shape[-2], codes.shape[-1], int(zero is not None)
        order = packing.ORDERS[wave_of(codes.device)]
        layout = Layout(channels, k, bits, group_size or 0, has_zeros, order)
        scale = _by_group("scale", _checked_scale(scale), codes, layout)
        if zero is not None:
            check_codes("zero", zero, bits)
            zero = _by_group("zero", zero, codes, layout)

        blocks = codes.new_empty((*codes.shape[:-2], *layout.shape), dtype=torch.uint8)
        for e in range(len(codes)) if codes.ndim == 3 else [...]:
            packing.pack(codes[e], scale[e], None if zero is None else zero[e], layout, blocks[e])
        own_scale = scale.flatten(-2).clone(memory_format=torch.contiguous_format)
        return of_parts(blocks, None if group_size else own_scale, layout)

    @property
    def shape(self) -> torch.Size:
        return self._blocks.shape[:-3] + (self._layout.channels, self._layout.k)  # noqa: RUF005

    @property
    def bits(self) -> int:
        return self._layout.bits

    @property
    def group_size(self) -> int | None:
        return self._layout.group or None

    @property
    def device(self) -> torch.device:
        return self._blocks.device

    @property
    def scale(self) -> Tensor:
        """In fp32: `[N]`, or `[N, groups]`."""
        if self._channel_scale is not None:
            return self._channel_scale.clone()
        return self._of_each(packing.scales_in)

    @property
    def zero(self) -> Tensor | None:
        """In int8, and shaped as `scale` is."""
        if not self._layout.has_zeros:
            return None
        zero = self._of_each(packing.zeros_in)
        return zero if self._layout.group else F.pad(zero, (0, 1))[..., 0].contiguous()

    def codes(self) -> Tensor:
        """Signed, in int8."""
        return self._of_each(packing.codes_in)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The real values: the product is taken in fp32 and then converted to `dtype`."""
        if dtype == torch.float64:
            return self.dequantize().double()
        if not isinstance(dtype, torch.dtype) or dtype not in INPUT_KERNEL_NAMES:
            raise TypeError(f"dtype must be float32, float16, bfloat16 or float64, got {dtype!r}")
        if self._blocks.ndim == 3:
            return dequantize_ints(self._blocks, self._channel_scale, self._layout, dtype)  # type: ignore[no-any-return]
        real = self._blocks.new_empty(self.shape, dtype=dtype)
        for e in range(len(self)):
            real[e] = self[e].dequantize(dtype)
        return real

    @torch.inference_mode(False)
    def to(self, device: torch.device | str | int) -> "IntWeight":
        """The same codes and scales on another device, in that device's order."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"device must be a device, got {device}; use .dequantize(dtype)")
        device, layout, scale = checked_device(device), self._layout, self._channel_scale
        moved = of_parts(
            self._blocks.to(device), scale if scale is None else scale.to(device), layout
        )
        if (order := packing.ORDERS[wave_of(device)]) == layout.order:
            return moved
        blocks = moved._of_each(lambda each, _: packing.repacked(each, layout, order))
        return of_parts(blocks, moved._channel_scale, layout._replace(order=order))

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["IntWeight"]:
        return iter([self[e] for e in range(len(self))])

    def __copy__(self) -> "IntWeight":
        return self

    def __getitem__(self, index: int | slice) -> "IntWeight":
        """A matrix of a stack, or a slice of the stack. It shares the stack's memory."""
        if self._blocks.ndim == 3:
            raise TypeError("only a stack [E, N, K] can be indexed; index .codes() instead")
        if isinstance(index, (tuple, list)) or (isinstance(index, slice) and (index.step or 1) < 1):
            raise TypeError(f"a stack takes one integer or a forward slice as index, got {index!r}")
        if not isinstance(index, slice):
            index = operator.index(index)
        scale = self._channel_scale
        return of_parts(self._blocks[index], scale if scale is None else scale[index], self._layout)

    def __getstate__(self) -> dict[str, Any]:
        codes, k = self.codes(), self._layout.k
        codes = pack_int4(F.pad(codes, (0, k % 2))) if self.bits == 4 else codes
        sizes = {"depth": k, "bits": self.bits, "group_size": self.group_size}
        parts = {"codes": codes, "scale": self.scale, "zero": self.zero}
        return {"version": _STATE_VERSION, **sizes, **parts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != _STATE_VERSION:
            raise ValueError(
                f"this IntWeight was saved in version {state['version']}, and this twin8 reads "
                f"version {_STATE_VERSION}; update twin8"
            )
        codes, bits, zero = state["codes"], state["bits"], state["zero"]
        codes = unpack_int4(codes)[..., : state["depth"]] if bits == 4 else codes
        made = self.from_codes(
            codes, state["scale"], bits, zero=zero, group_size=state["group_size"]
        )
        for name in IntWeight.__slots__:
            setattr(self, name, getattr(made, name))

    def __repr__(self) -> str:
        return (
            f"IntWeight(shape={list(self.shape)}, bits={self.bits}, group_size={self.group_size}, "
            f"zero_point={bool(self._layout.has_zeros)}, device='{self.device}')"
        )

    def _of_each(self, read: Callable[[Tensor, Layout], Tensor]) -> Tensor:
        """Stacks what it gives for each matrix."""
        blocks, layout = self._blocks, self._layout
        if blocks.ndim == 3:
            return read(blocks, layout)
        matrices = blocks if len(blocks) else blocks.new_zeros(1, *layout.shape)
        return torch.stack([read(each, layout) for each in matrices])[: len(blocks)]


def of_parts(blocks: Tensor, channel_scale: Tensor | None, layout: Layout) -> IntWeight:
    weight = object.__new__(IntWeight)
    weight._blocks, weight._channel_scale, weight._layout = blocks, channel_scale, layout
    return weight


def from_runs(
    make: Callable[[slice], IntWeight], channels: int, k: int, device: torch.device
) -> IntWeight:
    """Joins the runs of channels that `make` gives, so that the codes are never all unpacked."""
    whole = None
    for rows in packing.channel_runs(channels, k, device):
        run = make(rows)
        if whole is None:
            layout, scale = run._layout._replace(channels=channels), run._channel_scale
            scale = None if scale is None else scale.new_empty(channels)
            whole = of_parts(run._blocks.new_empty(layout.shape), scale, layout)
        whole._blocks[rows.start // packing.BLOCK_CHANNELS :][: len(run._blocks)] = run._blocks
        if whole._channel_scale is not None:
            whole._channel_scale[rows] = run.scale
    return make(slice(0)) if whole is None else whole


def check_format(bits: object, group_size: object) -> None:
    if type(bits) is not int or bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, got {bits!r}")
    if group_size is not None and (type(group_size) is not int or group_size not in GROUP_SIZES):
        raise ValueError(
            f"group_size must be 32, 64, 128, or None for a scale a row; got {group_size!r}"
        )


def check_matrices(name: str, tensor: Tensor) -> None:
    if tensor.ndim not in (2, 3):
        raise ValueError(f"{name} must be [N, K] or a stack [E, N, K], got {list(tensor.shape)}")


def _checked_scale(scale: object) -> Tensor:
    if not isinstance(scale, Tensor) or not scale.is_floating_point():
        raise TypeError(f"scale must be a float tensor, got {describe(scale)}")
    scale = scale.detach().float()
    if not (scale.is_meta or scale.isfinite().all()):
        raise ValueError("scale must be finite in fp32, but it has a NaN or an Inf")
    return scale


def _by_group(name: str, terms: Tensor, codes: Tensor, layout: Layout) -> Tensor:
    """With a last axis for the groups, which may be left out if there is one."""
    rows = tuple(codes.shape[:-1])
    if terms.shape != (*rows, layout.groups) and (terms.shape != rows or layout.groups != 1):
        expected = [*rows, layout.groups] if layout.group else list(rows)
        raise ValueError(
            f"{name} must have shape {expected} for codes of shape {list(codes.shape)} with "
            f"group_size={layout.group or None}, got {list(terms.shape)}"
        )
    if terms.device != codes.device:
        raise ValueError(f"{name} is on {terms.device}, but the codes are on {codes.device}")
    return terms.reshape(*rows, layout.groups)


def _parts(weight: IntWeight) -> list[tuple[Any, Tensor]]:
    parts = ((name, getattr(weight, name)) for name in ("_blocks", "_channel_scale"))
    return [(GetAttrKey(name), part) for name, part in parts if part is not None]


def _from_leaves(leaves: Iterable[Any], sizes: Any) -> IntWeight:
    blocks, scale, *_ = *leaves, None
    if isinstance(scale, Tensor) and scale.dtype != torch.float32:
        raise TypeError(f"an IntWeight's scale must stay float32, but was made {scale.dtype}")
    return of_parts(blocks, scale, Layout(*sizes))


torch.serialization.add_safe_globals([IntWeight])
register_pytree_node(
    IntWeight,
    lambda weight: ([part for _, part in _parts(weight)], list(weight._layout)),
    _from_leaves,
    serialized_type_name="twin8.IntWeight",
    flatten_with_keys_fn=lambda weight: (_parts(weight), list(weight._layout)),
)
