"""The reference, against ml_dtypes and NumPy, which share no code with PyTorch."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import twin8
from tests.support import FP8_DTYPES, codes, every_value


def expected_codes(x, fmt, scale):
    fp8 = getattr(ml_dtypes, str(fmt).removeprefix("torch."))
    largest = np.float32(ml_dtypes.finfo(fp8).max)
    with np.errstate(all="ignore"):
        scaled = np.clip(x * (np.float32(1) / np.float32(scale)), -largest, largest)
        rounded = scaled.astype(fp8).view(np.uint8)
    return np.where(np.isfinite(x), rounded, 0x80 if "fnuz" in str(fmt) else 0x7F)


@pytest.mark.parametrize("scale", [1.0, 0.0123, 2.0**-120, 1e30])
@pytest.mark.parametrize("fmt", FP8_DTYPES, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value(dtype, fmt, scale):
    x = every_value(dtype)
    got = codes(twin8.quantize(x, fmt, scale=scale)).numpy()
    np.testing.assert_array_equal(got, expected_codes(x.float().numpy(), fmt, scale))


@given(
    values=st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1),
    fmt=st.sampled_from(FP8_DTYPES),
)
def test_a_measured_scale_follows_its_formula(values, fmt):
    x = np.array(values, dtype=np.float32)
    scale = np.float32(max(np.abs(x).max(), 2.0**-100)) / np.float32(torch.finfo(fmt).max)
    q = twin8.quantize(torch.from_numpy(x), fmt)
    assert q.scale.item() == scale
    np.testing.assert_array_equal(codes(q).numpy(), expected_codes(x, fmt, scale))


def test_leading_dimensions_count_as_rows():
    x = torch.arange(12.0).view(2, 2, 3)
    q, qt = twin8.cast_transpose(x, scale=1.0)
    assert torch.equal(q.dequantize(), x)
    assert qt.dequantize().tolist() == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]


@given(shape=st.tuples(*[st.integers(1, 12)] * 2), block=st.tuples(*[st.integers(1, 14)] * 2))
def test_each_row_and_block_is_a_tensor_of_its_own(shape, block):
    x = np.random.default_rng(0).lognormal(0, 3, shape).astype(np.float32)
    for scaling in ("row", block):
        pair = twin8.cast_transpose(torch.from_numpy(x), scaling=scaling)
        for q, real in zip(pair, (x, x.T), strict=True):
            rows, cols = (1, real.shape[1]) if scaling == "row" else block
            for (i, j), scale in np.ndenumerate(q.scale.numpy()):
                part = np.s_[i * rows : (i + 1) * rows, j * cols : (j + 1) * cols]
                assert scale == real[part].max() / np.float32(448)
                assert (codes(q).numpy()[part] == expected_codes(real[part], q.dtype, scale)).all()
