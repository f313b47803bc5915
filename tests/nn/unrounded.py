"""Switches off the rounding to FP8, whose error would hide a small mistake in a tiny model."""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F

from twin8.common.formats import ENCODINGS
from twin8.nn import casts
from twin8.ops.cast.reference import dequantize


def _spread(scale, shape, block):
    return dequantize(torch.ones(shape), scale, block, torch.float64)


def _gemm(a, a_scale, b, b_scale, bias, a_block, b_block, _, dtype, *__):
    a = a.double() * _spread(a_scale, a.shape, a_block)
    b = b.double() * _spread(b_scale, b.shape, b_block)
    return F.linear(a, b, None if bias is None else bias.double()).to(dtype, copy=True)


@contextlib.contextmanager
def no_rounding():
    """Codes are float64, on the CPU. Scales, padding and amaxes stay real, so they are checked."""
    rounding = casts._cast

    def cast(parts, prologue, stored, *rest, **options):
        real = rounding(parts, prologue, stored, *rest, **options)
        if stored[0] not in ENCODINGS:
            return real
        joined = torch.cat([each.float() for each in parts], options.get("join_dim", 0))
        joined = parts[0] if len(parts) == 1 else joined  # a residual sum is rounded to its dtype
        value = rounding([joined], prologue, (torch.float32, False, ())).q.data

        def codes(of, q):
            return q._replace(data=of / _spread(q.scale, of.shape, stored[2]))

        if (flipped := real.flipped).data is not None:
            rows = value.flatten(0, -2).T
            flipped = codes(F.pad(rows, (0, flipped.data.shape[1] - rows.shape[1])), flipped)
        return real._replace(q=codes(value, real.q), flipped=flipped)

    with mock.patch.multiple(casts, _cast=cast, fp8_linear=_gemm, ENCODINGS={torch.float64}):
        yield
