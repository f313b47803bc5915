"""Shapes and views, on every backend."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import twin8
from tests.support import INPUT_DTYPES, assert_casts_equal_reference

pytestmark = pytest.mark.thinned

SHAPES = [(768, 1024), (120, 2080), (8, 8), (1, 3221), (2333, 1), (1481, 677), (1, 1), (257, 3)]
LARGE_SHAPES = [(2048, 12288), (256, 65536), (65536, 128)]

VIEWS = {
    "transposed": lambda x: x.T,
    "transposed slice": lambda x: x[3:, 5:-1].T,
    "rows": lambda x: x[64:192],
    "columns": lambda x: x[:, 128:256],
    "ragged columns": lambda x: x[:, :101],
    "misaligned columns": lambda x: x[:, 1:129],
    "misaligned": lambda x: x.flatten()[1 : 1 + 128 * 128].view(128, 128),
    "every other": lambda x: x[::2, ::3],
    "one column": lambda x: x[:, 7],
    "repeated row": lambda x: x[:1].expand(128, -1),
    "repeated column": lambda x: x[:, :1].expand(-1, 130),
    "repeated element": lambda x: x[2, 3].expand(40, 50),
    "overlapping": lambda x: x[0].unfold(0, 100, 3),
    "batch": lambda x: x.view(4, 64, -1),
    "sliced batch": lambda x: x.view(4, 64, -1)[:, :32],
    "heads": lambda x: x.view(2, 8, 48, 128).transpose(1, 2),
    "channels last": lambda x: x.view(4, 8, 96, 32).permute(0, 3, 1, 2),
    "negated lazily": lambda x: torch._neg_view(x),
    "scalar": lambda x: x[5, 5],
}


@pytest.mark.parametrize("dtype", INPUT_DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shape(backend, shape, dtype):
    assert_casts_equal_reference(backend.randn(*shape, dtype=dtype))
    assert_casts_equal_reference(backend.randn(*shape, dtype=dtype, seed=1), "e5m2", 1e-5)


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize("dtype", INPUT_DTYPES, ids=str)
@pytest.mark.parametrize("shape", LARGE_SHAPES, ids=str)
def test_large_shape(shape, dtype):
    torch.manual_seed(0)
    assert_casts_equal_reference(torch.randn(shape, dtype=dtype, device="cuda"))
    assert_casts_equal_reference(torch.randn(shape, dtype=dtype, device="cuda"), "e5m2", 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("view", VIEWS)
def test_view_equals_its_dense_copy(backend, view, dtype):
    assert_casts_equal_reference(VIEWS[view](backend.randn(256, 384, dtype=dtype)))


@pytest.mark.parametrize("scale", [None, 0.5])
@pytest.mark.parametrize("shape", [(0,), (0, 16), (16, 0), (3, 0, 5)], ids=str)
def test_empty(backend, shape, scale):
    x, amax = backend.randn(*shape), backend.tensor(-1)
    assert_casts_equal_reference(x, scale=scale)
    assert 0 < twin8.quantize(x, scale=scale, amax=amax).scale <= 1
    assert amax == -1


@pytest.mark.parametrize("shape", [(256, 8), (1, 256 * 8), (32, 64)], ids=str)
def test_the_largest_value_is_found_in_every_lane(backend, shape):
    x, amaxes = backend.randn(*shape), backend.tensor([[0] * 256] * 3)
    for position in range(256):
        y = x.clone()
        y.view(256, 8)[position, position % 8] = -448
        amaxes[0, position] = twin8.quantize(y, amax=amaxes[1, position]).scale * 448
        twin8.cast_transpose(y, scale=1.0, amax=amaxes[2, position])
    assert (amaxes[0] == (896 if backend.fnuz else 448)).all()
    assert (amaxes[1:] == 448).all()


def test_amax_looks_at_every_part_of_a_tensor_larger_than_its_grid(backend):
    x = backend.randn(1024).repeat(2**14 + 1)
    for position in (0, 9_999_999, x.numel() - 1):
        x[position] = 448 * (2 + position % 3)
        assert twin8.quantize(x).scale == (2 + position % 3) * (1 + backend.fnuz)
        x[position] = 0


@settings(max_examples=60)
@given(data=st.data())
def test_any_strided_view(backend, data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8, 17, 64]), min_size=1, max_size=3))
    strides = [data.draw(st.sampled_from([0, 1, 2, 8, 17, 64, 136])) for _ in shape]
    storage = backend.randn(30_000, seed=data.draw(st.integers(0, 99)))
    x = storage.as_strided(shape, strides, data.draw(st.integers(0, 16)))
    assert_casts_equal_reference(x, scale=data.draw(st.sampled_from([None, 0.003])))


@settings(max_examples=40)
@given(rows=st.integers(1, 300), cols=st.integers(1, 300))
def test_any_size(backend, rows, cols):
    assert_casts_equal_reference(backend.randn(rows, cols, seed=rows + cols))
