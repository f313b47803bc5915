"""What a matrix product is asked to do, and the operands that kernels can read."""

from typing import NamedTuple

import torch

from twin8.common.formats import ENCODINGS
from twin8.common.target import Target, computes_in_fnuz
from twin8.common.tensor import BY_ROW, Block, ceil_div, matrix_shape, scaling_of, unchecked
from twin8.ops.ints.packing import Layout, repacked
from twin8.ops.views import WIDEST_LOAD, layout_of

Tensor = torch.Tensor

STEP_DEPTH = 128  # kStepDepth in product.cuh
MODES = ("fast", "precise", "block")
INT_MODES = ("int8", "int4", "int8-groups", "int4-groups")
_LARGEST_SIDE = 2**30  # kernels count rows, columns and depth in 32 bits


class Tensors(NamedTuple):
    """Beside integer weights, x is 16-bit and has no scale, nor has w if it has groups."""

    x: Tensor
    x_scale: Tensor
    w: Tensor
    w_scale: Tensor
    bias: Tensor | None


class Options(NamedTuple):
    x_block: Block
    w_block: Block
    act: str | None
    out_dtype: torch.dtype
    fast_accum: bool
    ints: Layout | None = None  # of w, if it is integers


def int_options(layout: Layout, act: str | None, out_dtype: torch.dtype) -> Options:
    """An operand whose scales are used up before the epilogue counts as having blocks."""
    used_up = (1, STEP_DEPTH)
    return Options(used_up, used_up if layout.group else BY_ROW, act, out_dtype, False, layout)


class Operand(NamedTuple):
    rows: int
    pitch: int  # in bytes
    dtype: torch.dtype
    block: Block
    scale_strides: tuple[int, int]  # by row of the scales, and by step

    @property
    def has_blocks(self) -> bool:
        return has_blocks(self.block)


class GemmProblem(NamedTuple):
    x: Operand
    w: Operand
    depth: int
    act: str | None
    out_dtype: torch.dtype
    mode: str  # one of MODES or INT_MODES
    bias_dtype: torch.dtype | None
    bias_stride: int
    dense: bool  # every tensor is contiguous and aligned, but the rows of x may lie apart
    ints: Layout | None = None

    @property
    def steps(self) -> int:
        return ceil_div(self.depth, STEP_DEPTH)


def has_blocks(block: Block) -> bool:
    return len(block) == 2 and block[1] != 0


def padded_depth(depth: int) -> int:
    return ceil_div(depth, WIDEST_LOAD) * WIDEST_LOAD


def problem_of(tensors: Tensors, options: Options) -> GemmProblem:
    """For tensors that are `readable`."""
    (x, x_scale, w, w_scale, bias), ints = tensors, options.ints
    if ints is None:
        operands = _operand(x, x_scale, options.x_block), _operand(w, w_scale, options.w_block)
        blocks = any(operand.has_blocks for operand in operands)
        mode = "block" if blocks else "fast" if options.fast_accum else "precise"
    else:
        of_w = Operand(ints.channels, w[0].numel(), w.dtype, options.w_block, (1, 0))
        operands = _operand(x, None, options.x_block), of_w
        mode = f"int{ints.bits}{'-groups' * bool(ints.group)}"
    return GemmProblem(
        *operands,
        x.shape[-1],
        options.act,
        options.out_dtype,
        mode,
        None if bias is None else bias.dtype,
        0 if bias is None else bias.stride(0),
        all(_is_dense(t) for t in tensors[1 if operands[0].rows > 1 else 0 :] if t is not None),
        ints,
    )


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % WIDEST_LOAD == 0


def readable(tensors: Tensors, options: Options, target: Target, recodes: bool = True) -> Tensors:
    """With aligned rows, and recoded to the target's encoding. It copies only what it must."""
    x, x_scale, w, w_scale, bias = tensors
    w_shape = list(w.shape if options.ints is None else options.ints[:2])
    if max(*matrix_shape(x.shape), w_shape[0]) > _LARGEST_SIDE:
        raise ValueError(
            f"M, N and K may each be at most 2**30, got x {list(x.shape)} and w {w_shape}; "
            "split the product"
        )
    if options.ints is not None:
        if options.ints.wave != target.wave:  # it was made outside this emulation
            w = repacked(w, options.ints, target.wave)
        return Tensors(_with_aligned_rows(x), x_scale, w, w_scale, bias)
    return Tensors(
        *_readable(x, x_scale, options.x_block, recodes and _is_foreign(x, target)),
        *_readable(w, w_scale, options.w_block, recodes and _is_foreign(w, target)),
        bias,
    )


def recoding_may_change(data: Tensor, target: Target) -> bool:
    """Only e4m3fn has no value that its twin lacks."""
    return _is_foreign(data, target) and data.dtype != torch.float8_e4m3fn


def rows_changed_by_recoding(data: Tensor) -> Tensor:
    """Those with an Inf, or with one of FNUZ's largest values. A NaN may count too."""
    return (data.view(torch.uint8) & 0x7F).amax(-1) > ENCODINGS[data.dtype].last_shared_code


def _is_foreign(data: Tensor, target: Target) -> bool:
    return data.dtype in ENCODINGS and ENCODINGS[data.dtype].fnuz != computes_in_fnuz(target.arch)


def _readable(data: Tensor, scale: Tensor, block: Block, recodes: bool) -> tuple[Tensor, Tensor]:
    if recodes:
        recoded = unchecked(data, scale, scaling_of(block)).recode(ENCODINGS[data.dtype].twin)
        data, scale = recoded.data, recoded.scale
    return _with_aligned_rows(data), scale.contiguous() if scale.ndim > 2 else scale


def _with_aligned_rows(data: Tensor) -> Tensor:
    if _pitch(data) is not None:
        return data
    depth, bits = data.shape[-1], data.view(torch.uint8) if data.itemsize == 1 else data.detach()
    padded = bits.new_zeros(*data.shape[:-1], padded_depth(depth))
    padded[..., :depth] = bits
    return padded.view(data.dtype)


def _pitch(data: Tensor) -> int | None:
    """The bytes from row to row, if they are evenly spaced, apart, and made of aligned pieces."""
    view, size = layout_of(data).as_matrix(), data.itemsize
    if len(view.row_dims) > 1 or view.cols * size % WIDEST_LOAD or not view.is_aligned(WIDEST_LOAD):
        return None
    pitch = view.row_dims[0].stride if view.rows > 1 else view.cols
    return pitch * size if pitch >= view.cols else None


def _operand(data: Tensor, scale: Tensor | None, block: Block) -> Operand:
    strides, pitch = (0, 0), _pitch(data)
    assert pitch is not None
    if scale is not None and has_blocks(block):
        strides = scale.stride(0), scale.stride(1)
    elif scale is not None and block == BY_ROW:
        strides = scale.stride(0) if scale.ndim == 2 else 1, 0
    return Operand(data.numel() // data.shape[-1], pitch, data.dtype, block, strides)
