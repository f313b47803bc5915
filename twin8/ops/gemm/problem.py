"""What a matrix product is asked to do, and the operands that kernels can read."""

from typing import NamedTuple

import torch

from twin8.common.formats import ENCODINGS
from twin8.common.target import Target, computes_in_fnuz
from twin8.common.tensor import BY_ROW, Block, ceil_div, matrix_shape, scaling_of, unchecked
from twin8.ops.views import WIDEST_LOAD, layout_of

Tensor = torch.Tensor

STEP_DEPTH = 128  # kStepDepth in product.cuh
MODES = ("fast", "precise", "block")
_LARGEST_SIDE = 2**30  # kernels count rows, columns and depth in 32 bits


class Tensors(NamedTuple):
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


class Operand(NamedTuple):
    rows: int
    pitch: int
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
    mode: str  # one of MODES
    bias_dtype: torch.dtype | None
    bias_stride: int
    dense: bool  # every tensor is contiguous and aligned, but the rows of x may lie apart

    @property
    def steps(self) -> int:
        return ceil_div(self.depth, STEP_DEPTH)


def has_blocks(block: Block) -> bool:
    return len(block) == 2 and block[1] != 0


def padded_depth(depth: int) -> int:
    return ceil_div(depth, WIDEST_LOAD) * WIDEST_LOAD


def problem_of(tensors: Tensors, options: Options) -> GemmProblem:
    """For tensors that are `readable`."""
    x, x_scale, w, w_scale, bias = tensors
    operands = _operand(x, x_scale, options.x_block), _operand(w, w_scale, options.w_block)
    blocks = any(operand.has_blocks for operand in operands)
    return GemmProblem(
        *operands,
        x.shape[-1],
        options.act,
        options.out_dtype,
        "block" if blocks else "fast" if options.fast_accum else "precise",
        None if bias is None else bias.dtype,
        0 if bias is None else bias.stride(0),
        all(_is_dense(t) for t in tensors[1 if operands[0].rows > 1 else 0 :] if t is not None),
    )


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % WIDEST_LOAD == 0


def readable(tensors: Tensors, options: Options, target: Target) -> Tensors:
    """The same product in the target's encoding, with aligned rows. It copies only what it must."""
    x, x_scale, w, w_scale, bias = tensors
    if max(*matrix_shape(x.shape), len(w)) > _LARGEST_SIDE:
        raise ValueError(
            f"M, N and K may each be at most 2**30, got x {list(x.shape)} and w {list(w.shape)}; "
            "split the product"
        )
    return Tensors(
        *_readable(x, x_scale, options.x_block, target),
        *_readable(w, w_scale, options.w_block, target),
        bias,
    )


def _readable(data: Tensor, scale: Tensor, block: Block, target: Target) -> tuple[Tensor, Tensor]:
    if ENCODINGS[data.dtype].fnuz != computes_in_fnuz(target.arch):
        recoded = unchecked(data, scale, scaling_of(block)).recode(ENCODINGS[data.dtype].twin)
        data, scale = recoded.data, recoded.scale
    if _pitch(data) is None:
        depth = data.shape[-1]
        padded = data.new_zeros(*data.shape[:-1], padded_depth(depth), dtype=torch.uint8)
        padded[..., :depth] = data.view(torch.uint8)
        data = padded.view(data.dtype)
    return data, scale.contiguous() if scale.ndim > 2 else scale


def _pitch(data: Tensor) -> int | None:
    """The distance between rows, if they are evenly spaced, apart, and made of aligned pieces."""
    view = layout_of(data).as_matrix()
    if len(view.row_dims) > 1 or view.cols % WIDEST_LOAD or not view.is_aligned(WIDEST_LOAD):
        return None
    pitch = view.row_dims[0].stride if view.rows > 1 else view.cols
    return pitch if pitch >= view.cols else None


def _operand(data: Tensor, scale: Tensor, block: Block) -> Operand:
    strides, pitch = (0, 0), _pitch(data)
    assert pitch is not None
    if has_blocks(block):
        strides = scale.stride(0), scale.stride(1)
    elif block == BY_ROW:
        strides = scale.stride(0) if scale.ndim == 2 else 1, 0
    return Operand(data.numel() // data.shape[-1], pitch, data.dtype, block, strides)
