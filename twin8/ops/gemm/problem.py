"""What a GEMM is asked to do, and the operands that kernels can read."""

import math
from typing import Any, NamedTuple

import torch

from twin8.common.formats import ENCODINGS
from twin8.common.target import Target, computes_in_fnuz
from twin8.common.tensor import BY_ROW, Block, ceil_div, matrix_shape, scaling_of, unchecked
from twin8.ops.views import WIDEST_LOAD, aligned, layout_of
from twin8.runtime.plan import Call, Steps
from twin8.runtime.symbols import bucket

Tensor = torch.Tensor

K_TILE = 128  # kTileK in gemm.cuh
FAR_PITCH = 2**24  # in bytes: 128 rows then span 2 GiB
_LARGEST_SIDE = 2**30  # kernels count M, N and K in 32 bits


class Tensors(NamedTuple):
    """Or buffers. Beside integer weights, x is 16-bit and has no scale, nor has w with groups."""

    x: Any
    x_scale: Any
    w: Any
    w_scale: Any
    bias: Any  # or a residual, which is dense and has the result's shape and dtype

    @property
    def has_residual(self) -> bool:
        return self.bias is not None and self.bias.ndim > 1


class Groups(NamedTuple):
    """Of a grouped GEMM. If its rows are grouped, its `Tensors` are those of the first group."""

    number: int  # of groups
    offsets: Any
    stacks: tuple[Any, ...] = ()  # of all groups: w, its scale and the bias. Empty if K is grouped

    def tma_strides(self, pitch: int) -> tuple[int, int]:
        """The rows and the elements along K from one group's w to the next's."""
        stride = self.stacks[0].stride(0) if self.stacks and self.number > 1 else 0
        return int(stride) // int(pitch), int(stride) % int(pitch)


class Options(NamedTuple):
    x_block: Block
    w_block: Block
    act: str | None
    out_dtype: torch.dtype
    fast_accum: bool
    over_tokens: bool = False  # K counts tokens, as in a wgrad, and so varies in place of M
    ints: Any = None  # the Layout of w, if it is integers
    follows_gather: bool = False  # x comes from gather_columns.cu
    groups: Groups | None = None

    @property
    def op(self) -> str:
        return "int_linear" if self.ints else "linear"

    @property
    def mode(self) -> str:
        """As tuning files name it."""
        if self.ints:
            return f"int{self.ints.bits}{'-groups' * bool(self.ints.group)}"
        blocks = has_blocks(self.x_block) or has_blocks(self.w_block)
        return "block" if blocks else "fast" if self.fast_accum else "precise"


class Gemm(NamedTuple):
    tensors: Tensors  # they are `readable`
    options: Options
    target: Target
    m: int
    n: int
    k: int

    @property
    def matrices(self) -> int:
        """How many weights it may read."""
        groups = self.options.groups
        return min(groups.number, self.m) if groups and groups.stacks else 1

    def typical(self) -> "Gemm":
        """At the end of its range of token counts. One kernel is chosen for the whole range."""
        size = "k" if self.options.over_tokens else "m"
        return self._replace(**{size: bucket(getattr(self, size))})  # type: ignore[arg-type]


def gemm_of(tensors: Tensors, options: Options, target: Target) -> Gemm:
    (m, k), n = matrix_shape(tensors.x.shape), int((options.ints or tensors.w.shape)[0])
    return Gemm(
        tensors, options, target, *((int(m), n, k) if options.over_tokens else (m, n, int(k)))
    )


def has_blocks(block: Block) -> bool:
    return len(block) == 2 and block[1] != 0


def readable(tensors: Tensors, options: Options, target: Target, recodes: bool = True) -> Steps:
    """Gives them with aligned rows, in the target's encoding. It copies only what it must."""
    x, x_scale, w, w_scale, bias = tensors
    w_shape = list((options.ints or w.shape)[:2])
    if any(side > _LARGEST_SIDE for side in (*matrix_shape(x.shape), w_shape[0])):
        raise ValueError(
            f"M, N and K may each be at most 2**30, got x {list(x.shape)} and w {w_shape}; "
            "split the GEMM"
        )
    of_x, of_w = (recodes and is_foreign(each, target) for each in (x, w))
    x, x_scale = yield from readable_operand(x, x_scale, options.x_block, of_x)
    if not options.ints:
        w, w_scale = yield from readable_operand(w, w_scale, options.w_block, of_w)
    return Tensors(x, x_scale, w, w_scale, bias)


def readable_operand(data: Any, scale: Any, block: Block, recodes: bool) -> Steps:
    if recodes:
        twin = data.new_empty(data.shape, dtype=ENCODINGS[data.dtype].twin)
        given, data, scale = (data, scale), twin, scale.new_empty(scale.shape)
        yield Call(_recode, (data, scale, *given, block))
    if pitch_of(data) is None:
        piece = WIDEST_LOAD // data.itemsize
        padded = data.new_empty((*data.shape[:-1], ceil_div(data.shape[-1], piece) * piece))
        yield Call(_pad, (padded, data))
        data = padded
    if scale is not None and scale.ndim > 2 and not scale.is_contiguous():
        scale = yield from aligned(scale)
    return data, scale


def _recode(codes: Tensor, scales: Tensor, data: Tensor, scale: Tensor, block: Block) -> None:
    recoded = unchecked(data, scale, scaling_of(block)).recode(codes.dtype)
    codes.copy_(recoded.data)
    scales.copy_(recoded.scale)


def _pad(padded: Tensor, data: Tensor) -> None:
    bits = torch.uint8 if data.itemsize == 1 else data.dtype
    padded.view(bits).zero_()[..., : data.shape[-1]] = data.view(bits)


def recoding_may_change(data: Any, target: Target) -> bool:
    """Only e4m3fn has no value that its twin lacks."""
    return is_foreign(data, target) and data.dtype != torch.float8_e4m3fn


def is_foreign(data: Any, target: Target) -> bool:
    return data.dtype in ENCODINGS and ENCODINGS[data.dtype].fnuz != computes_in_fnuz(target.arch)


def pitch_of(data: Any) -> Any:
    """The bytes from row to row, if rows are evenly spaced, apart, and made of aligned pieces."""
    view, size = layout_of(data).as_matrix(), data.itemsize
    if len(view.row_dims) > 1 or view.cols * size % WIDEST_LOAD or not view.is_aligned(WIDEST_LOAD):
        return None
    pitch = view.row_dims[0].stride if view.rows > 1 else view.cols
    return pitch * size if pitch >= view.cols else None


def pitches(gemm: Gemm) -> tuple[int, int]:
    x, _, w, *_ = gemm.tensors
    return pitch_of(x), math.prod(gemm.options.ints.shape[1:]) if gemm.options.ints else pitch_of(w)


def has_far_rows(gemm: Gemm) -> bool:
    """Whether the shared kernels need 64-bit offsets within a tile: see window.cuh."""
    scales = zip(gemm.tensors[1::2], gemm.options[:2], strict=True)
    of_scales = (4 * s.stride(0) for s, block in scales if s is not None and has_blocks(block))
    return any(pitch >= FAR_PITCH for pitch in (*pitches(gemm), *of_scales))


def scale_grid(scale: Any, block: Block) -> dict[str, int]:
    """`ScaleGrid` in gemm.cuh."""
    strides = (0, 0)
    if scale is not None and has_blocks(block):
        strides = scale.stride()
    elif scale is not None and block == BY_ROW:
        strides = scale.stride(0) if scale.ndim == 2 else 1, 0
    shift = block[0].bit_length() - 1 if block else 0
    return {"row_stride": strides[0], "step_stride": strides[1], "row_shift": shift}
