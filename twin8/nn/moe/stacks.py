"""Casts a stack of weights [groups, A, B] to FP8, as the one matrix [groups * A, B]."""

from typing import Any

import torch
import torch.nn.functional as F

from twin8.common.tensor import BY_ROW, ceil_div
from twin8.nn.casts import Casts, Quantized

Tensor = torch.Tensor


def castable(stack: Tensor, casts: Casts) -> Tensor:
    """Contiguous, and with zeros below each matrix if a block would otherwise lie in two."""
    padding = -stack.shape[1] % (casts.weight_block() or BY_ROW)[0]
    return (F.pad(stack, (0, 0, 0, padding)) if padding else stack).contiguous()


def cast_stack(stack: Any, height: int, casts: Casts, is_flipped: bool) -> Quantized:
    """Of a `castable` stack whose A is `height`. Flipped, it gives [groups, B, A].

    The flipped matrices lie side by side. With row scales, all groups then share each scale.
    """
    (groups, padded, width), block = map(int, stack.shape), casts.weight_block()
    matrix = stack.as_strided((groups * padded, width), (width, 1))
    (codes, scale), _ = casts.weight([matrix.t() if is_flipped else matrix])
    shape = (width, height) if is_flipped else (height, width)
    step = padded if is_flipped else padded * width
    codes = codes.as_strided((groups, *shape), (step, *codes.stride()))
    if not block:
        return Quantized(codes, scale.as_strided((groups, 1, 1), (0, 0, 0)))
    grid = [ceil_div(size, side) if side else 1 for size, side in zip(shape, block, strict=True)]
    step = (grid[1] if block != BY_ROW else 0) if is_flipped else grid[0] * grid[1]
    return Quantized(codes, scale.as_strided((groups, *grid), (step, *scale.stride())))
