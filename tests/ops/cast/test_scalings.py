"""Scales by row and by block, and the way back, on every backend."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import twin8
from tests.ops.cast.test_shapes import VIEWS
from tests.support import (
    FP8_DTYPES,
    INF,
    INPUT_DTYPES,
    NAN,
    assert_casts_equal_reference,
    assert_same,
    every_value,
    hex_of,
)

pytestmark = pytest.mark.thinned

each_scaling = pytest.mark.parametrize("scaling", ["row", (1, 128), (128, 128), (3, 20)], ids=str)
SHAPES = [(64, 400), (768, 2816), (1, 1), (1, 43), (43, 1), (43, 43), (257, 385)]


def uneven(backend, *shape, dtype=torch.bfloat16):
    """Rows and columns of very different sizes, so that a wrong scale shows."""
    x = backend.randn(*shape, dtype=torch.float32)
    sizes = backend.randn(*shape[:-1], 1, seed=1) + backend.randn(shape[-1], seed=2)
    return (x * sizes.float().exp2()).to(dtype)


@each_scaling
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shape(backend, shape, scaling):
    assert_casts_equal_reference(uneven(backend, *shape), scaling=scaling)


@each_scaling
@pytest.mark.parametrize(("dtype", "fmt"), [(torch.float32, "e5m2"), (torch.half, FP8_DTYPES[2])])
def test_other_dtypes_and_leading_dimensions(backend, dtype, fmt, scaling):
    assert_casts_equal_reference(uneven(backend, 3, 50, 200, dtype=dtype), fmt, scaling=scaling)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("cols", [1024, 1099, 40001])
def test_short_blocks_of_wide_rows(backend, cols, dtype):
    x = uneven(backend, 3, cols + 1, dtype=dtype)
    for view in (x[:, 1:], x[:, 1:].contiguous()):
        assert_casts_equal_reference(view, scaling=(1, 128))


@each_scaling
def test_every_bf16_value(backend, scaling):
    x = every_value(torch.bfloat16).view(256, 256).to(backend.device)
    assert_casts_equal_reference(x, scaling=scaling)


@pytest.mark.parametrize("scaling", ["row", (1, 128)], ids=str)
@pytest.mark.parametrize("view", VIEWS)
def test_view_equals_its_dense_copy(backend, view, scaling):
    assert_casts_equal_reference(VIEWS[view](uneven(backend, 256, 384)), scaling=scaling)


@pytest.mark.parametrize("cols", [8, 1000, 4096, 28672, 32776, 70001])
def test_rows_of_any_length(backend, cols):
    x = backend.randn(3, cols)
    x[0, 0], x[1, cols // 2], x[2, -1] = 448, -896, 1792
    assert_casts_equal_reference(x, scaling="row")
    scales = twin8.quantize(x, scaling="row").scale / (1 + backend.fnuz)
    assert scales.tolist() == [[1], [2], [4]]


def test_a_row_of_zeros(backend):
    x = backend.tensor([[0, 0, 0, 0], [1, -2, 0.5, 4]])
    for q in (twin8.quantize(x, scaling="row"), twin8.cast_transpose(x.T, scaling="row")[1]):
        assert hex_of(q) == "00 00 00 00 6E F6 66 7E"
        assert ((q.scale > 0) & (q.scale < INF)).all()


@each_scaling
@pytest.mark.parametrize("special", [NAN, -INF])
def test_a_non_finite_value_spoils_only_what_shares_its_scale(backend, scaling, special):
    x = backend.randn(130, 130)
    x[129, 129] = special
    assert_casts_equal_reference(x, scaling=scaling)
    for q in twin8.cast_transpose(x, scaling=scaling):
        assert q.dequantize()[129, 129].isnan()
        assert q.dequantize()[:120].isfinite().all()


@each_scaling
@pytest.mark.parametrize("shape", [(0, 16), (16, 0), (3, 0, 5)], ids=str)
def test_empty(backend, shape, scaling):
    assert_casts_equal_reference(backend.randn(*shape), scaling=scaling)
    assert twin8.quantize(backend.randn(*shape), scaling=scaling).dequantize().shape == shape


@settings(max_examples=30)
@given(shape=st.tuples(*[st.integers(1, 150)] * 2), block=st.tuples(*[st.integers(1, 200)] * 2))
def test_any_block(backend, shape, block):
    assert_casts_equal_reference(uneven(backend, *shape), scaling=block)


@pytest.mark.parametrize("dtype", INPUT_DTYPES, ids=str)
@pytest.mark.parametrize("fp8", FP8_DTYPES, ids=str)
def test_dequantize_every_code(backend, fp8, dtype):
    data = torch.arange(256, dtype=torch.uint8).repeat(6, 1).view(fp8)
    scale = torch.tensor([[1.0], [0.0123], [1e-7], [2.0**-130], [137.0], [3e36]])
    real = twin8.Fp8Tensor(data, scale, "row").to(backend.device).dequantize(dtype)
    assert_same(real, (data.float() * scale).to(dtype))


@pytest.mark.parametrize("scaling", ["tensor", "row", (1, 128), (128, 128), (3, 20)], ids=str)
@pytest.mark.parametrize("view", ["rows", "transposed", "misaligned columns", "heads", "scalar"])
def test_dequantize_views_of_codes_and_scales(backend, view, scaling):
    data = VIEWS[view](twin8.quantize(backend.randn(256, 384)).data)
    shape = twin8.quantize(torch.empty(data.shape, device="meta"), scaling=scaling).scale.shape
    scale = backend.randn(*shape, 2, dtype=torch.float32)[..., 1]
    each = scale
    if isinstance(scaling, tuple):
        each = scale.repeat_interleave(scaling[0], 0).repeat_interleave(scaling[1], 1)
        cols = data.shape[-1] if data.ndim else 1
        each = each[: data.numel() // cols, :cols].reshape(data.shape)
    real = twin8.Fp8Tensor(data, scale, scaling).dequantize()
    assert real.is_contiguous()
    assert_same(real, (data.float() * each).reshape(data.shape))


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize("scaling", ["row", (1, 128)], ids=str)
@pytest.mark.parametrize("shape", [(524289, 4096), (2**26 + 1, 2), (2, 2**26 + 1)], ids=str)
def test_sizes_past_32_bit_offsets_and_16_bit_grids(shape, scaling):
    if torch.cuda.get_device_properties(0).total_memory < 40 * 2**30:
        pytest.skip("needs 40 GiB of GPU memory")
    x = torch.ones(shape, dtype=torch.bfloat16, device="cuda")
    x[-1, -1] = 2
    for q in (*twin8.cast_transpose(x, scaling=scaling), twin8.quantize(x, scaling=scaling)):
        real = q.dequantize(torch.bfloat16).flatten()
        assert [bound.item() for bound in (*real[:-1].aminmax(), real[-1])] == [1, 1, 2]
        del real
    del x, q
    torch.cuda.empty_cache()
