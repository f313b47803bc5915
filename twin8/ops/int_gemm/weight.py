"""`IntWeight`."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from twin8.backends.devices import wave_of
from twin8.common.formats import INPUT_KERNEL_NAMES, dtype_name
from twin8.common.tensor import ceil_div, checked_device, describe
from twin8.common.torch_compat import GetAttrKey, register_pytree_node
from twin8.ops.int_gemm import fp4, ordering, packing
from twin8.ops.int_gemm.dequantize import dequantize_ints
from twin8.ops.int_gemm.nibbles import check_codes, pack_int4, unpack_int4
from twin8.ops.int_gemm.packing import Layout

Tensor = torch.Tensor

GROUP_SIZES = (32, 64, 128)
_STATE_VERSIONS = (1, 2)  # the second is for FP4 and activation order
_FIELDS_ALWAYS_GIVEN = 6  # of a Layout: programs from torch.export compare them


class IntWeight:
    """An immutable weight `[N, K]`, or a stack `[E, N, K]`, standing for `(code - zero) * scale`.

    It holds one copy, in the order of its device's matrix instruction. `codes()`, `scale` and
    `zero` give new tensors in the ordinary order. Make one by `twin8.quantize_weight` or
    `from_codes`. A checkpoint's FP4 weight is one too, whose codes are twice its e2m1 values.
    """

    __module__ = "twin8"  # saved files name the class, so this must never change
    __slots__ = ("_blocks", "_channel_scale", "_layout", "_order")

    _blocks: Tensor
    _channel_scale: Tensor | None  # the scales of groups lie in the blocks
    _layout: Layout
    _order: Tensor | None  # of the columns, if it is not the ordinary one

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
        g_idx: Tensor | None = None,
    ) -> "IntWeight":
        """From integers that were rounded elsewhere. It keeps none of its arguments.

        Args:
            codes: signed, in int8, `[N, K]` or `[E, N, K]`.
            scale: `[N]`, or `[N, ceil(K / group_size)]`, in any float dtype.
            zero: in the range of the codes, and shaped as `scale` is.
            g_idx: each column's group, for one matrix in activation order.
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

        columns = None if g_idx is None else _checked_order(g_idx, codes, layout)
        return _packed(codes, scale, zero, columns, layout)

    @property
    def shape(self) -> torch.Size:
        return self._blocks.shape[:-3] + (self._layout.channels, self._layout.k)  # noqa: RUF005

    @property
    def bits(self) -> int:
        return self._layout.bits

    @property
    def group_size(self) -> int | None:
        return self._layout.group or self._layout.fp4_block or None

    @property
    def device(self) -> torch.device:
        return self._blocks.device

    @property
    def scale(self) -> Tensor:
        """In fp32: `[N]`, or `[N, groups]`."""
        if self._channel_scale is None:
            return self._of_each(packing.scales_in)
        if not self._layout.fp4_block:
            return self._channel_scale.clone()
        stored = self._of_each(packing.fp4_scales_in)
        return fp4.block_scales(stored, self._layout.fp4_block) * self._channel_scale[..., None] / 2

    @property
    def g_idx(self) -> Tensor | None:
        """Each column's group, in int32, or None if groups are of neighbouring columns."""
        if self._order is None:
            return None
        return ordering.places_in(self._order).int() // self._layout.group

    @property
    def _beside(self) -> Tensor | None:
        """The one tensor that ops take beside the blocks. No weight has both of these."""
        return self._channel_scale if self._order is None else self._order

    @property
    def zero(self) -> Tensor | None:
        """In int8, and shaped as `scale` is."""
        if not self._layout.has_zeros:
            return None
        zero = self._of_each(packing.zeros_in)
        return zero if self._layout.group else F.pad(zero, (0, 1))[..., 0].contiguous()

    def codes(self) -> Tensor:
        """Signed, in int8."""
        if self._layout.fp4_block:
            return (2 * fp4.values_of(self._of_each(packing.nibbles_in))).to(torch.int8)
        codes = self._of_each(packing.codes_in)
        if self._order is None:
            return codes
        return codes.gather(-1, ordering.places_in(self._order)[..., None, :].expand_as(codes))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The real values: the product is taken in fp32 and then converted to `dtype`."""
        if dtype == torch.float64:
            return self.dequantize().double()
        if not isinstance(dtype, torch.dtype) or dtype not in INPUT_KERNEL_NAMES:
            raise TypeError(f"dtype must be float32, float16, bfloat16 or float64, got {dtype!r}")
        if self._blocks.ndim == 3:
            return dequantize_ints(self._blocks, self._beside, self._layout, dtype)  # type: ignore[no-any-return]
        real = self._blocks.new_empty(self.shape, dtype=dtype)
        for e in range(len(self)):
            real[e] = self[e].dequantize(dtype)
        return real

    @torch.inference_mode(False)
    def to(self, device: torch.device | str | int) -> "IntWeight":
        """The same codes and scales on another device, in that device's order."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"device must be a device, got {device}; use .dequantize(dtype)")
        device, layout, beside = checked_device(device), self._layout, self._beside
        moved = of_parts(
            self._blocks.to(device), beside if beside is None else beside.to(device), layout
        )
        if (order := packing.ORDERS[wave_of(device)]) == layout.order:
            return moved
        blocks = moved._of_each(lambda each, _: packing.repacked(each, layout, order))
        return of_parts(blocks, moved._beside, layout._replace(order=order))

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
        beside = None if self._beside is None else self._beside[index]
        return of_parts(self._blocks[index], beside, self._layout)

    def _unpacked(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The codes, scales and zero points, as `packing.pack` takes them."""
        scale = self._of_each(packing.fp4_scales_in) if self._layout.fp4_block else self.scale
        return self._of_each(packing.codes_in), scale, self.zero

    def __getstate__(self) -> dict[str, Any]:
        (codes, scale, zero), layout = self._unpacked(), self._layout
        codes = pack_int4(F.pad(codes, (0, layout.k % 2))) if self.bits == 4 else codes
        state = {"version": 1, "depth": layout.k, "bits": self.bits, "group_size": self.group_size}
        if layout.fp4_block or layout.is_reordered:
            state |= {"version": 2, "channel_scale": self._channel_scale, "order": self._order}  # type: ignore[dict-item]
        return {**state, "codes": codes, "scale": scale, "zero": zero}

    @torch.inference_mode(False)
    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] not in _STATE_VERSIONS:
            raise ValueError(
                f"this IntWeight was saved in version {state['version']}, and this twin8 reads up "
                f"to version {_STATE_VERSIONS[-1]}; update twin8"
            )
        codes, scale, bits, zero = (state[key] for key in ("codes", "scale", "bits", "zero"))
        codes = unpack_int4(codes)[..., : state["depth"]] if bits == 4 else codes
        if state.get("channel_scale") is not None:
            made = _of_fp4(codes, scale, state["channel_scale"], state["group_size"])
        else:
            made = self.from_codes(codes, scale, bits, zero=zero, group_size=state["group_size"])
        if (order := state.get("order")) is not None:
            made = with_order(made, order)
        for name in IntWeight.__slots__:
            setattr(self, name, getattr(made, name))

    def __repr__(self) -> str:
        remark = "fp4=True, " * bool(self._layout.fp4_block)
        remark += "activation_order=True, " * self._layout.is_reordered
        return (
            f"IntWeight(shape={list(self.shape)}, bits={self.bits}, group_size={self.group_size}, "
            f"zero_point={bool(self._layout.has_zeros)}, {remark}device='{self.device}')"
        )

    def _of_each(self, read: Callable[[Tensor, Layout], Tensor]) -> Tensor:
        """Stacks what it gives for each matrix."""
        blocks, layout = self._blocks, self._layout
        if blocks.ndim == 3:
            return read(blocks, layout)
        matrices = blocks if len(blocks) else blocks.new_zeros(1, *layout.shape)
        return torch.stack([read(each, layout) for each in matrices])[: len(blocks)]


def of_parts(blocks: Tensor, beside: Tensor | None, layout: Layout) -> IntWeight:
    weight = object.__new__(IntWeight)
    weight._blocks, weight._layout = blocks, layout
    weight._channel_scale, weight._order = (None, beside) if layout.is_reordered else (beside, None)
    return weight


def with_order(weight: IntWeight, order: Tensor | None) -> IntWeight:
    """For a weight in groups, whose column i is to stand for column `order[i]`."""
    if order is None:
        return weight
    return of_parts(weight._blocks, order, weight._layout._replace(is_reordered=1))


@torch.inference_mode(False)
def from_fp4(nibbles: Tensor, scales: Tensor, outer: Tensor | None) -> IntWeight:
    """From each e2m1 code's bits, in uint8, and the scales of blocks.

    Those are MXFP4's exponents in uint8, or NVFP4's e4m3, which each channel's `outer` multiplies.
    """
    if outer is None:
        return _of_fp4(nibbles.char() - 8, *fp4.from_e8m0(scales), fp4.MX_BLOCK)
    stored, of_channels = fp4.from_e4m3(scales, outer)
    # In bf16 the kernels have no scale of zero, so such a block's codes become zeros.
    is_zero = (stored == 0).repeat_interleave(fp4.NV_BLOCK, -1)[:, : nibbles.shape[1]]
    codes = torch.where(is_zero, nibbles & 8, nibbles).char() - 8
    return _of_fp4(codes, stored, of_channels, fp4.NV_BLOCK)


def _of_fp4(codes: Tensor, scales: Tensor, of_channels: Tensor, block: int) -> IntWeight:
    layout = Layout(*codes.shape[-2:], 4, 0, 0, packing.ORDERS[wave_of(codes.device)], block)  # type: ignore[call-arg]
    return of_parts(_blocks_of(codes, scales, None, layout), of_channels, layout)


def _packed(codes: Tensor, scale: Tensor, zero: Any, order: Any, layout: Layout) -> IntWeight:
    blocks = _blocks_of(codes if order is None else codes[:, order], scale, zero, layout)
    own_scale = scale.flatten(-2).clone(memory_format=torch.contiguous_format)
    return with_order(of_parts(blocks, None if layout.group else own_scale, layout), order)


def _blocks_of(codes: Tensor, scale: Tensor, zero: Tensor | None, layout: Layout) -> Tensor:
    blocks = codes.new_empty((*codes.shape[:-2], *layout.shape), dtype=torch.uint8)
    for e in range(len(codes)) if codes.ndim == 3 else [...]:
        packing.pack(codes[e], scale[e], None if zero is None else zero[e], layout, blocks[e])
    return blocks


def joined(parts: Sequence[IntWeight], is_concatenated: bool) -> IntWeight:
    """Matrices of one shape as one: each below the last, or with their rows in turn."""

    def join(tensors: Iterable[Any]) -> Any:
        if (tensors := list(tensors))[0] is None:
            return None
        return torch.stack(tensors, 0 if is_concatenated else 1).flatten(0, 1)

    first = parts[0]
    groups = [None if each.g_idx is None else each.g_idx.tolist() for each in parts]
    if any(each != groups[0] for each in groups):
        raise ValueError("they have different activation orders (g_idx)")
    layout = first._layout._replace(channels=len(parts) * len(first))
    if is_concatenated and len(first) % packing.BLOCK_CHANNELS == 0:  # then nothing is repacked
        blocks = join(each._blocks for each in parts)
    else:
        codes, scale, zero = map(join, zip(*(each._unpacked() for each in parts), strict=True))
        zero = None if zero is None else zero.view(len(codes), -1)
        blocks = _blocks_of(codes, scale.view(len(codes), -1), zero, layout)
    of_channels = join(each._channel_scale for each in parts)
    return of_parts(blocks, first._order if layout.is_reordered else of_channels, layout)


def part_of(weight: IntWeight, rows: slice, cols: slice, group: int) -> IntWeight:
    """Of a matrix. The columns start at a multiple of `group`, which divides the weight's own."""
    layout, (codes, scale, zero) = weight._layout, weight._unpacked()
    codes, unit = codes[rows, cols], layout.fp4_block or group

    def of_part(terms: Any) -> Any:
        if terms is None:
            return None
        terms = terms.view(layout.channels, -1)[rows]
        if not unit:
            return terms
        terms = terms.repeat_interleave((layout.group or unit) // unit, 1)
        return terms[:, cols.start // unit : ceil_div(cols.stop, unit)]

    own = layout._replace(channels=codes.shape[0], k=codes.shape[1], group=group)
    blocks = _blocks_of(codes, of_part(scale), of_part(zero), own)
    of_channels = None if weight._channel_scale is None else weight._channel_scale[rows].clone()
    return of_parts(blocks, weight._order if layout.is_reordered else of_channels, own)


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
        if whole._channel_scale is not None and run._channel_scale is not None:
            whole._channel_scale[rows] = run._channel_scale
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


def _checked_order(g_idx: Tensor, codes: Tensor, layout: Layout) -> Tensor | None:
    if codes.ndim != 2 or not layout.group:
        raise ValueError("g_idx needs a group_size, and codes of one matrix [N, K]")
    try:
        order = ordering.order_of(g_idx, layout.k, layout.group)
    except ValueError as error:
        raise ValueError(f"g_idx {error}") from None
    return None if order is None else order.to(codes.device)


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
    parts = ((name, getattr(weight, name)) for name in ("_blocks", "_channel_scale", "_order"))
    return [(GetAttrKey(name), part) for name, part in parts if part is not None]


def _from_leaves(leaves: Iterable[Any], sizes: Any) -> IntWeight:
    (blocks, beside, *_), layout = (*leaves, None), Layout(*sizes)
    name, dtype = ("order", torch.int32) if layout.is_reordered else ("scale", torch.float32)
    if isinstance(beside, Tensor) and beside.dtype != dtype:
        raise TypeError(
            f"an IntWeight's {name} must stay {dtype_name(dtype)}, but was made {beside.dtype}"
        )
    return of_parts(blocks, beside, layout)


def _sizes(weight: IntWeight) -> list[int]:
    sizes = list(weight._layout)
    return sizes if any(sizes[_FIELDS_ALWAYS_GIVEN:]) else sizes[:_FIELDS_ALWAYS_GIVEN]


torch.serialization.add_safe_globals([IntWeight])
register_pytree_node(
    IntWeight,
    lambda weight: ([part for _, part in _parts(weight)], _sizes(weight)),
    _from_leaves,
    serialized_type_name="twin8.IntWeight",
    flatten_with_keys_fn=lambda weight: (_parts(weight), _sizes(weight)),
)
