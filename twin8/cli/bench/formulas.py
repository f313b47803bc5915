"""The scalings and fused casts as a user would write them for torch.compile."""

import torch
import torch.nn.functional as F

from twin8.common.tensor import BY_ROW, Block
from twin8.ops.cast.problem import Operands, Recipe

Tensor = torch.Tensor


def cast(recipe: Recipe, operands: Operands) -> list[Tensor]:
    """q and its scale, then qt and its scale, then dbias. Blocks must divide the matrix."""
    real = _value(recipe, operands)
    if operands.amax is not None:
        operands.amax.copy_(torch.maximum(operands.amax, real.abs().amax()))
    results = _quantize(real, recipe, operands.scale)
    if recipe.transpose:
        qt, scale = _quantize(real.T, recipe, None) if recipe.block else (results[0].T, results[1])
        results += [qt.contiguous(), scale]
    if recipe.fusion.kind == "dbias":
        results.append(real.sum(0).to(operands.x.dtype))
    return results


def dequantize(data: Tensor, scale: Tensor, block: Block, dtype: torch.dtype) -> list[Tensor]:
    blocks = _in_blocks(data.float(), block)
    return [(blocks * scale[:, None, :, None]).reshape(data.shape).to(dtype)]


def _value(recipe: Recipe, operands: Operands) -> Tensor:
    """The gated ops are timed with SiLU, and dbias with GELU or nothing."""
    x, (kind, _, eps, *_) = operands.x.float(), recipe.fusion
    weight, bias, act_input = (
        None if t is None else t.float()
        for t in (operands.weight, operands.bias, operands.act_input)
    )
    if kind == "rms":
        return F.rms_norm(x, x.shape[-1:], weight, eps)
    if kind == "layer":
        return F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    if kind == "glu":
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up
    if act_input is None:
        return x
    if kind == "dbias":
        value: Tensor = torch.ops.aten.gelu_backward(x, act_input, approximate="tanh")
        return value
    gate, up = act_input.chunk(2, -1)
    return torch.cat([torch.ops.aten.silu_backward(x * up, gate), x * F.silu(gate)], -1)


def _quantize(real: Tensor, recipe: Recipe, scale: Tensor | None) -> list[Tensor]:
    (dtype, limit), shape = recipe.fmt, real.shape
    if recipe.block:
        real = _in_blocks(real, recipe.block)
    if scale is None:
        peak = real.abs().amax((1, 3), keepdim=True) if recipe.block else real.abs().amax()
        scale = peak.clamp(min=2.0**-100) / limit
    return [(real * (1 / scale)).clamp(-limit, limit).to(dtype).reshape(shape), scale]


def _in_blocks(matrix: Tensor, block: Block) -> Tensor:
    rows, cols = (1, matrix.shape[1]) if block == BY_ROW else block
    return matrix.view(-1, rows, matrix.shape[1] // cols, cols)
