"""Values that break FP8 casts, on every backend."""

import pytest
import torch

import twin8
from tests.support import (
    E4M3,
    E4M3FNUZ,
    FP8_DTYPES,
    INF,
    INPUT_DTYPES,
    NAN,
    assert_casts_equal_reference,
    assert_same,
    codes,
    every_value,
    hex_of,
)


@pytest.fixture(params=["quantize", "cast_transpose"])
def cast(request):
    if request.param == "quantize":
        return twin8.quantize
    return lambda *args, **kwargs: twin8.cast_transpose(*args, **kwargs)[1]


@pytest.mark.parametrize("fmt", [*FP8_DTYPES, "e4m3", "e5m2"], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value(backend, dtype, fmt):
    x = every_value(dtype).view(256, 256).to(backend.device)
    for scale in (1.0, 0.0123, 2.0**-120):
        assert_casts_equal_reference(x, fmt, scale)
    assert_casts_equal_reference(x.nan_to_num(0, 0, 0), fmt)


@pytest.mark.parametrize("fmt", FP8_DTYPES, ids=str)
def test_fp32_at_and_beside_every_tie(backend, fmt):
    grid = torch.arange(128, dtype=torch.uint8).view(fmt).float().nan_to_num(0, 0).unique()
    ties = (grid[1:] + grid[:-1]) / 2
    x = torch.stack([ties.nextafter(grid[:-1]), ties, ties.nextafter(grid[1:])])
    assert_casts_equal_reference(torch.cat([x, -x]).to(backend.device), fmt, 1.0)


def test_zero_amax(backend, cast):
    zeros = cast(backend.tensor([0, 0, 0, 0]))
    assert hex_of(zeros) == "00 00 00 00"
    assert 0 < zeros.scale < INF
    assert hex_of(cast(backend.tensor([1, -2, 0.5, 4]))) == "6E F6 66 7E"


def test_tiny_amax(backend, cast):
    assert cast(backend.tensor([2.0**-123, 0])).dequantize().isfinite().all()
    assert hex_of(cast(backend.tensor([2**-10, -(2**-11), 0], torch.float16))) == "7E F6 00"


def test_overflow_saturates(backend, cast):
    amax = backend.tensor(0)
    q = cast(backend.tensor([1, 1.25, -2]), scale=1 / 448, amax=amax)
    assert hex_of(q) == "7E 7E FE"
    assert amax == 2
    assert q.dequantize().flatten().tolist() == [1, 1, -1]


def test_a_product_that_overflows_fp32_saturates(backend, cast):
    assert hex_of(cast(backend.tensor([3e38, -3e38]), scale=1e-30)) == "7E FE"


def test_negative_underflow_in_fnuz_is_zero(backend, cast):
    x = backend.tensor([-0.0, -1e-7, -(2**-11), -(2**-10)])
    assert hex_of(cast(x, E4M3FNUZ, scale=1.0)) == "00 00 00 81"


def test_an_explicit_dtype_has_its_full_range(backend, cast):
    x = backend.tensor([1000.0])
    assert cast(x, E4M3FNUZ, scale=1.0).dequantize().item() == 240
    assert cast(x, E4M3, scale=1.0).dequantize().item() == 448


@pytest.mark.parametrize("fmt", FP8_DTYPES, ids=str)
def test_nan_and_inf_become_nan(backend, cast, fmt):
    q = cast(backend.tensor([NAN, -NAN, INF, -INF, 0]), fmt, scale=1.0)
    assert hex_of(q) == ("80 " if "fnuz" in str(fmt) else "7F ") * 4 + "00"


@pytest.mark.parametrize("scale", [None, 1.0])
@pytest.mark.parametrize("special", [NAN, -NAN, INF, -INF])
def test_amax_does_not_swallow_non_finite_values(backend, cast, special, scale):
    amax = backend.tensor(5)
    q = cast(backend.tensor([1, special, 2]), scale=scale, amax=amax)
    assert_same(amax, torch.tensor(special).abs())
    assert q.dequantize().flatten()[1].isnan()
    assert_casts_equal_reference(backend.tensor([1, special, -2]), scale=scale)


@pytest.mark.parametrize(
    ("before", "after"), [(0, 2), (7, 7), (-3, 2), (-INF, 2), (INF, INF), (NAN, NAN), (-NAN, NAN)]
)
def test_amax_is_only_ever_raised(backend, cast, before, after):
    amax = backend.tensor([before])
    q = cast(backend.tensor([1, -2]), amax=amax)
    assert_same(amax, torch.tensor([float(after)]))
    assert hex_of(q) == "76 FE"  # the scale comes from x alone


@pytest.mark.parametrize("scale", [0.0, -0.5, INF, NAN, 1e-42])
def test_a_senseless_scale_tensor_gives_the_same_everywhere(backend, cast, scale):
    x, scale = torch.tensor([0.0, -0.0, 1.0, -3.0, INF]), torch.tensor(scale)
    expected = twin8.ops.cast.reference.quantize(x, twin8.get_format("e4m3", backend.device), scale)
    q = cast(x.to(backend.device), scale=scale.to(backend.device))
    assert hex_of(q) == hex_of(expected[0])


def test_the_result_does_not_alias_a_given_scale(backend, cast):
    scales = backend.tensor([9, 0.5, 9])
    q = cast(backend.tensor([1.0]), scale=scales[1:2])
    scales.zero_()
    assert q.scale.shape == ()
    assert q.scale == (1.0 if backend.fnuz else 0.5)


@pytest.mark.parametrize("scale", [None, 0.004])
@pytest.mark.parametrize("fmt", ["e4m3", "e5m2"])
@pytest.mark.parametrize("dtype", INPUT_DTYPES, ids=str)
def test_portable_formats_give_the_same_real_values(backend, dtype, fmt, scale):
    x = backend.randn(67, 130, dtype=dtype) ** 5
    ocp = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}[fmt]
    expected = twin8.Fp8Tensor(
        *twin8.ops.cast.reference.quantize(
            x.cpu(), twin8.get_format(ocp, "cpu"), scale and torch.tensor(scale)
        ),
        "tensor",
    )
    q, qt = twin8.cast_transpose(x, fmt, scale=scale)
    assert ("fnuz" in str(q.dtype)) == backend.fnuz
    assert torch.equal(q.dequantize().cpu(), expected.dequantize())
    assert torch.equal(qt.dequantize().cpu(), expected.dequantize().T)
    assert torch.equal(codes(q), codes(expected.recode(q.dtype)))
