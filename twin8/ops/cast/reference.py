"""The definition of a cast, and of the way back."""

import torch
import torch.nn.functional as F

from twin8.common.formats import ENCODINGS, LEAST_AMAX, Format, given_scale_factor
from twin8.common.tensor import BY_ROW, Block, matrix_shape, scale_shape
from twin8.ops.activation import activation, derivative
from twin8.ops.cast.problem import Fusion, Operands, Recipe
from twin8.ops.cast.sharded import agree_on_peaks

Tensor = torch.Tensor


@torch.no_grad()
def cast(recipe: Recipe, operands: Operands) -> tuple[Tensor | None, ...]:
    """The `Results`, with None for those that the recipe does not have."""
    fmt, block, transpose, fusion, padded, _, shard = recipe
    x, total = operands.x, None
    if operands.joined:
        # In fp32, since a CPU's autocast cannot join the 16-bit dtype that is not its own.
        x = torch.cat([each.float() for each in (x, *operands.joined)], operands.join_dim)
    if operands.sources is not None:
        x = x[operands.sources.long()]
    if operands.factors is not None:
        x = x.float() * operands.factors[:, None]
    if operands.branch is not None:
        x = total = (x.float() + operands.branch).to(x.dtype).contiguous()
    real = fused_value(fusion, operands._replace(x=x))
    if not recipe.is_scaled:
        return real.to(fmt.dtype, copy=True).contiguous(), None, None, None, None, total
    matrix = real.reshape(matrix_shape(real.shape))
    of_q = shard.group if shard and (shard.dim or not block) else None
    of_qt = shard.group if shard and not shard.dim else None
    q, q_scale = quantize(real, fmt, operands.scale, operands.amax, block, operands.history, of_q)
    qt = qt_scale = dbias = None
    if transpose and block:
        qt, qt_scale = quantize(matrix.T, fmt, block=block, group=of_qt)
    elif transpose:
        codes = q.view(torch.uint8).view(matrix.shape)
        qt = codes.T.clone(memory_format=torch.contiguous_format).view(fmt.dtype)
    if qt is not None and padded:
        padding = recipe.result_shapes(x.shape).qt[1] - qt.shape[1]
        qt = F.pad(qt.view(torch.uint8), (0, padding)).view(fmt.dtype)
    if recipe.has_scales_by_column:
        _, *places = recipe.empty_results(operands)
        q_scale, qt_scale = places[0].copy_(q_scale), places[2].copy_(qt_scale)
    if fusion.kind == "dbias":
        dbias = matrix.sum(0, dtype=torch.float64).float().to(operands.x.dtype)
    return q, q_scale, qt, qt_scale, dbias, total


def fused_value(fusion: Fusion, operands: Operands) -> Tensor:
    """What a fused cast rounds, in fp32."""
    x, act = operands.x.float(), fusion.act
    if operands.weight is not None:
        x = x - x.mean(-1, keepdim=True) if fusion.kind == "layer" else x
        gain = 1 + operands.weight.float() if fusion.zero_centred else operands.weight.float()
        x = x * (x.square().mean(-1, keepdim=True) + fusion.eps).rsqrt() * gain
        return x if operands.bias is None else x + operands.bias.float()
    if fusion.kind == "glu":
        gate, up = x.tensor_split(2, -1) if operands.up is None else (x, operands.up.float())
        return activation(act, gate) * up
    if operands.act_input is None:
        return x
    if fusion.kind == "dbias":
        return x * derivative(act, operands.act_input.float())
    gate, up = operands.act_input.float().tensor_split(2, -1)
    return torch.cat([derivative(act, gate) * x * up, x * activation(act, gate)], -1)


@torch.no_grad()
def quantize(
    x: Tensor,
    fmt: Format,
    scale: Tensor | None = None,
    amax: Tensor | None = None,
    block: Block = (),
    history: Tensor | None = None,
    group: str | None = None,
) -> tuple[Tensor, Tensor]:
    real = x.float().contiguous()
    if scale is not None and history is None:
        scale = scale.reshape(()) * given_scale_factor(fmt)
    else:
        peaks = _peaks(real, block).abs()  # a NaN may have its sign set
        delayed = None if scale is None or history is None else scale.where(history[0] > 0, 0)
        if group and delayed is not None:
            agree_on_peaks(both := torch.stack((peaks, delayed.reshape(()))), group)
            peaks, delayed = both
        elif group:
            agree_on_peaks(peaks.view(-1), group)
        # Divisors are tensors: on a GPU, torch turns division by a number into a multiplication.
        scale = peaks.clamp(min=LEAST_AMAX) / real.new_full((), fmt.max)
        if delayed is not None:
            scale = scale.where(delayed == 0, delayed * given_scale_factor(fmt)).reshape(())
    scaled = real * _spread(real.new_ones(()) / scale, real.shape, block)
    codes = scaled.clamp_(-fmt.max, fmt.max).to(fmt.dtype).view(torch.uint8)
    codes.masked_fill_(scaled.isnan() | x.isinf(), ENCODINGS[fmt.dtype].nan_code)
    if amax is not None and real.numel():
        amax.copy_(torch.maximum(amax, real.abs().amax()))
    return codes.view(fmt.dtype), scale


@torch.no_grad()
def dequantize(data: Tensor, scale: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    return (data.float() * _spread(scale, data.shape, tuple(block))).to(dtype).contiguous()


def _peaks(real: Tensor, block: Block) -> Tensor:
    shape = scale_shape(real.shape, block)
    if real.numel() == 0:
        return real.new_zeros(shape)
    if not block:
        return real.abs().amax()
    matrix = real.abs().view(matrix_shape(real.shape))
    if block == BY_ROW:
        return matrix.amax(1).view(shape)
    rows, cols = map(min, block, matrix.shape)
    padded = F.pad(matrix, (0, -matrix.shape[1] % cols, 0, -matrix.shape[0] % rows))
    return padded.view(shape[0], rows, shape[1], cols).amax((1, 3))


def _spread(scale: Tensor, shape: tuple[int, ...], block: Block) -> Tensor:
    """The scale of each element, in a form that broadcasts to `shape`."""
    if not block or block == BY_ROW:
        return scale if shape else scale.reshape(())
    block_row, block_col = (
        torch.arange(size, device=scale.device) // side
        for size, side in zip(matrix_shape(shape), block, strict=True)
    )
    return scale[block_row][:, block_col].reshape(shape)
