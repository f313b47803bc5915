"""A quantized weight as the compressed-tensors format stores it, whichever device holds it."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F

from twin8.common.formats import LARGEST_SCALE, LEAST_SCALE, dtype_name
from twin8.common.tensor import BY_ROW, Fp8Tensor, block_of, ceil_div, scale_shape, scaling_of
from twin8.ops.int_gemm import fp4, ordering, packing
from twin8.ops.int_gemm.weight import GROUP_SIZES, IntWeight, from_fp4, from_runs, with_order

Tensor = torch.Tensor
Quantized = Fp8Tensor | IntWeight

OCP = torch.float8_e4m3fn
BLOCK = (128, 128)
FP4_BLOCKS = {"mxfp4": fp4.MX_BLOCK, "nvfp4": fp4.NV_BLOCK}


class Scheme(NamedTuple):
    """How one layer is quantized."""

    kind: str  # "fp8", "int8", "int4", "mxfp4" or "nvfp4"
    scaling: str  # "tensor", "channel", "block" or "group"
    group: int = 0
    has_zeros: bool = False
    inputs: str | None = None  # one of FP8_INPUTS; beside integers, "static" is in int8
    bound: float | None = None  # of an input's magnitude
    is_reordered: bool = False  # in activation order

    @property
    def bits(self) -> int:
        return int(self.kind[-1])

    @property
    def is_published_packed(self) -> bool:
        """Serving engines take packed integers to mean that inputs are not quantized."""
        return self.kind != "fp8" and self.inputs is None


def scheme_of(weight: Quantized, inputs: str | None, bound: float | None) -> Scheme:
    if isinstance(weight, Fp8Tensor):
        scaling = {(): "tensor", BY_ROW: "channel", BLOCK: "block"}[block_of(weight.scaling)]
        return Scheme("fp8", scaling, 0, False, inputs, bound)
    layout, group = weight._layout, weight.group_size or 0
    kinds = {block: kind for kind, block in FP4_BLOCKS.items()}
    kind, scaling = (
        kinds.get(layout.fp4_block, f"int{layout.bits}"),
        "group" if group else "channel",
    )
    has_zeros, is_reordered = bool(layout.has_zeros), bool(layout.is_reordered)
    return Scheme(kind, scaling, group, has_zeros, inputs, bound, is_reordered)


def names_of(scheme: Scheme) -> list[str]:
    """The keys of `state_of`."""
    others = {"fp8": ["weight"], "mxfp4": ["weight_packed"]}
    others["nvfp4"] = ["weight_packed", "weight_scale_2"]
    weight = others.get(scheme.kind, ["weight_packed", "weight_shape"])
    weight += ["weight_g_idx"] * scheme.is_reordered
    zeros, static = scheme.has_zeros, scheme.inputs == "static"
    return [*weight, "weight_scale", *["weight_zero_point"] * zeros, *["input_scale"] * static]


def tensors_of(
    weight: Quantized,
    input_scale: Tensor | None,
    packed: bool = True,
    rows: Callable[[Tensor], Tensor] = lambda whole: whole,
) -> dict[str, Tensor]:
    """`state_of`, but with NVFP4's outer scale as the format has it: one number that divides."""
    tensors = state_of(weight, input_scale, packed, rows)
    if (outer := tensors.pop("weight_scale_2", None)) is not None:
        if not (outer.is_meta or (outer == outer[0]).all()):
            raise ValueError("the format has one outer scale for an NVFP4 matrix, not one a row")
        tensors["weight_global_scale"] = 1 / outer[:1]
    return tensors


def state_of(
    weight: Quantized,
    input_scale: Tensor | None,
    packed: bool = True,
    rows: Callable[[Tensor], Tensor] = lambda whole: whole,
) -> dict[str, Tensor]:
    """By their names within the layer. Integers that are not `packed` take a byte each.

    `rows` takes a part of the matrix, from its codes and likewise from its scales and zero points.
    """
    tensors = {} if input_scale is None else {"input_scale": input_scale.reshape(1)}
    if isinstance(weight, Fp8Tensor):
        ocp = weight.recode(OCP)
        scale = rows(ocp.scale) if ocp.scale.ndim else ocp.scale.reshape(1)
        return {"weight": rows(ocp.data), "weight_scale": scale, **tensors}
    if weight._layout.fp4_block:
        return {name: rows(each) for name, each in _fp4_tensors(weight).items()} | tensors
    if (g_idx := weight.g_idx) is not None:
        tensors["weight_g_idx"] = g_idx
    by_group, codes = (len(weight), weight._layout.groups), rows(weight.codes())
    tensors["weight_scale"] = rows(weight.scale.reshape(by_group))
    if (zero := weight.zero) is not None:
        zero = rows(zero.reshape(by_group))
        down_columns = _packed(zero.T, weight.bits).T.contiguous() if packed else zero
        tensors["weight_zero_point"] = down_columns
    if not packed:
        return {"weight": codes, **tensors}
    shape = torch.tensor(codes.shape, device="cpu")
    return {"weight_packed": _packed(codes, weight.bits), "weight_shape": shape, **tensors}


def _fp4_tensors(weight: IntWeight) -> dict[str, Tensor]:
    blocks, layout, of_channels = weight._blocks, weight._layout, weight._channel_scale
    assert of_channels is not None
    nibbles = F.pad(packing.nibbles_in(blocks, layout), (0, layout.k % 2))
    tensors = {"weight_packed": nibbles[:, ::2] | nibbles[:, 1::2] << 4}
    stored = packing.fp4_scales_in(blocks, layout)
    if layout.fp4_block == fp4.MX_BLOCK:
        return tensors | {"weight_scale": fp4.to_e8m0(stored, of_channels)}
    scale, outer = fp4.to_e4m3(stored, of_channels)
    return tensors | {"weight_scale": scale, "weight_scale_2": outer}


def _packed(codes: Tensor, bits: int) -> Tensor:
    """Offsets the codes to unsigned, and packs each row into int32s, lowest bits first."""
    unsigned = (codes.view(torch.uint8) + 2 ** (bits - 1)).contiguous()
    unsigned = F.pad(unsigned, (0, -codes.shape[1] % (32 // bits)))
    octets = unsigned[:, ::2] | unsigned[:, 1::2] << 4 if bits == 4 else unsigned
    return octets.flatten().view(torch.int32).view(len(codes), octets.shape[1] // 4)


def _unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    octets = words.flatten().view(torch.uint8).view(len(words), 4 * words.shape[1])
    unsigned = _nibbles(octets) if bits == 4 else octets
    return (unsigned[:, :count] - (1 << bits - 1)).view(torch.int8)


def _nibbles(octets: Tensor) -> Tensor:
    return torch.stack((octets & 15, octets >> 4), -1).flatten(1)


class LayerReader:
    """Checks one layer's tensors as it reads them. A fault is a ValueError that names one."""

    def __init__(
        self, prefix: str, tensors: Mapping[str, Callable[[], Tensor]], device: torch.device
    ) -> None:
        self._prefix, self._device = prefix, device
        self.unread = dict(tensors)  # by their names within the layer

    def weight(self, scheme: Scheme, shape: tuple[int, int]) -> Quantized:
        read = {"fp8": self._fp8, "mxfp4": self._fp4, "nvfp4": self._fp4}.get(
            scheme.kind, self._ints
        )
        weight: Quantized = read(scheme, shape)  # type: ignore[assignment]
        for name in ("weight_zero_point", "input_zero_point"):  # some writers keep needless ones
            if name in self.unread and self._read(name).float().any():
                raise self._fault(name, "is not zero, but the scheme is symmetric")
        return weight

    def input_scale(self, scheme: Scheme) -> Tensor | None:
        if scheme.inputs != "static":
            return None
        name = self._either("input_scale", "activation_scale")
        scale = self._scale(name, {(): (), (1,): (), (1, 1): ()})
        if not (scale.is_meta or LEAST_SCALE <= scale <= LARGEST_SCALE):
            raise self._fault(name, f"must be from 2**-126 to 2**125, but is {scale:g}")
        return scale

    def _fp8(self, scheme: Scheme, shape: tuple[int, int]) -> Fp8Tensor:
        codes = self._exactly("weight", OCP, shape)
        if not codes.is_meta and _has_nan(codes):
            raise self._fault("weight", "has a NaN")
        grid = scale_shape(shape, BLOCK)
        name = self._either("weight_scale", "weight_scale_inv")  # both multiply
        scale = self._scale(name, {grid: grid} if scheme.scaling == "block" else _by_row(shape[0]))
        block = BLOCK if scheme.scaling == "block" else BY_ROW if scale.ndim else ()
        return Fp8Tensor(codes, scale, scaling_of(block))

    def _fp4(self, scheme: Scheme, shape: tuple[int, int]) -> IntWeight:
        (channels, k), outer = shape, None
        octets = self._exactly("weight_packed", torch.uint8, (channels, ceil_div(k, 2)))
        scale, grid = self._read("weight_scale"), (channels, ceil_div(k, FP4_BLOCKS[scheme.kind]))
        if scheme.kind == "mxfp4":
            scale = scale.view(torch.uint8) if scale.dtype == torch.float8_e8m0fnu else scale
            self._check("weight_scale", scale, torch.uint8, grid)
            if not scale.is_meta and scale.max() > fp4.LARGEST_E8M0:
                raise self._fault("weight_scale", "has a NaN, or a scale that overflows fp32")
        else:
            self._check("weight_scale", scale, OCP, grid)
            if not scale.is_meta and not (scale.float() >= 0).all():
                raise self._fault("weight_scale", "has a NaN or a negative scale")
            outer = self._outer_scale(channels)

        def run(rows: slice) -> IntWeight:
            own = None if outer is None else outer[rows]
            return from_fp4(_nibbles(octets[rows])[:, :k], scale[rows].to(self._device), own)

        return from_runs(run, channels, k, self._device)

    def _outer_scale(self, channels: int) -> Tensor:
        name = self._either("weight_global_scale", "weight_scale_2")
        scale = self._scale(name, _by_row(channels)).flatten().expand(channels)
        scale = 1 / scale if name == "weight_global_scale" else scale
        if not (scale.is_meta or (scale.abs() <= fp4.LARGEST_OUTER_SCALE).all()):
            raise self._fault(name, "makes the weights overflow fp32")
        return scale

    def _ints(self, scheme: Scheme, shape: tuple[int, int]) -> IntWeight:
        (channels, k), bits = shape, scheme.bits
        is_packed = "weight_packed" in self.unread or "weight" not in self.unread
        if is_packed:
            words = channels, ceil_div(k * bits, 32)
            codes = self._exactly("weight_packed", torch.int32, words)
            stated = self._read("weight_shape") if "weight_shape" in self.unread else None
            if stated is not None and stated.tolist() != list(shape):
                raise self._fault("weight_shape", f"differs from the layer's, {list(shape)}")
        else:
            codes = self._exactly("weight", torch.int8, shape)

        grid = channels, ceil_div(k, scheme.group) if scheme.group else 1
        scale = self._scale("weight_scale", {grid: grid} if grid[1] > 1 else _by_row(channels))
        zero = self._zeros(scheme, grid, is_packed) if scheme.has_zeros else None
        fitting = (size for size in GROUP_SIZES if scheme.group and scheme.group % size == 0)
        group, order = max(fitting, default=None), self._order(scheme, k)

        def of_run(terms: Tensor, rows: slice) -> Tensor:
            """A group wider than the kernels take is split, and its scale or zero repeated."""
            terms = terms.expand(grid)[rows]
            if group is None or group == scheme.group:
                return terms
            return terms[:, torch.arange(0, k, group, device=self._device) // scheme.group]

        def run(rows: slice) -> IntWeight:
            own = _unpacked(codes[rows], bits, k) if is_packed else codes[rows]
            own = own if order is None else own.index_select(1, order)
            scales, zeros = of_run(scale, rows), None if zero is None else of_run(zero, rows)
            return IntWeight.from_codes(own, scales, bits, zero=zeros, group_size=group)

        try:
            return with_order(from_runs(run, channels, k, self._device), order)
        except ValueError as error:
            raise self._fault("weight", f"is not {scheme.kind}: {error}") from None

    def _order(self, scheme: Scheme, k: int) -> Tensor | None:
        if "weight_g_idx" not in self.unread and not scheme.is_reordered:
            return None
        g_idx = self._read("weight_g_idx")
        try:
            order = ordering.order_of(g_idx, k, scheme.group or k)
        except ValueError as error:
            raise self._fault("weight_g_idx", str(error)) from None
        return None if order is None else order.to(self._device)

    def _zeros(self, scheme: Scheme, grid: tuple[int, int], is_packed: bool) -> Tensor:
        name, (channels, groups) = "weight_zero_point", grid
        zero = self._read(name).to(self._device)
        if zero.dtype == torch.int8 and (zero.shape == grid or zero.numel() == groups == 1):
            return zero.reshape(-1, groups)
        words = ceil_div(channels * scheme.bits, 32), groups
        self._check(name, zero, *((torch.int32, words) if is_packed else (torch.int8, grid)))
        return _unpacked(zero.T, scheme.bits, channels).T

    def _scale(self, name: str, shapes: Mapping[tuple[int, ...], tuple[int, ...]]) -> Tensor:
        """`shapes` maps each stored shape that is accepted to the shape to return."""
        scale = self._read(name)
        if not scale.is_floating_point() or tuple(scale.shape) not in shapes:
            allowed = " or ".join(str(list(shape)) for shape in shapes)
            raise self._fault(name, f"must be floats of shape {allowed}, but is {_told(scale)}")
        scale = scale.float().reshape(shapes[tuple(scale.shape)])
        if not (scale.is_meta or scale.isfinite().all()):
            raise self._fault(name, "has a NaN or an Inf")
        return scale.to(self._device)

    def _exactly(self, name: str, dtype: torch.dtype, shape: tuple[int, int]) -> Tensor:
        tensor = self._read(name)
        self._check(name, tensor, dtype, shape)
        return tensor.to(self._device)

    def _check(self, name: str, t: Tensor, dtype: torch.dtype, shape: tuple[int, int]) -> None:
        if t.dtype != dtype or t.shape != shape:
            expected = f"{dtype_name(dtype)} of shape {list(shape)}"
            raise self._fault(name, f"must be {expected}, but is {_told(t)}")

    def _either(self, name: str, other_name: str) -> str:
        return other_name if other_name in self.unread else name

    def _read(self, name: str) -> Tensor:
        if name not in self.unread:
            others = f"; the layer has {', '.join(self.unread)}" * bool(self.unread)
            raise self._fault(name, f"is missing{others}")
        return self.unread.pop(name)().detach()

    def _fault(self, name: str, what: str) -> ValueError:
        return ValueError(f"{self._prefix}{name} {what}")


def _has_nan(codes: Tensor) -> bool:
    """e4m3's NaNs are 0x7F and 0xFF: the largest signed byte and the largest unsigned one."""
    return any(codes.view(t).max() == torch.iinfo(t).max for t in (torch.int8, torch.uint8))


def _by_row(channels: int) -> dict[tuple[int, ...], tuple[int, ...]]:
    column = channels, 1
    return {(): (), (1,): (), (1, 1): (), (channels,): column, column: column}


def _told(tensor: Tensor) -> str:
    return f"{dtype_name(tensor.dtype)} of shape {list(tensor.shape)}"
