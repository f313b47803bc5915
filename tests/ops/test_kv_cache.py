"""RoPE into a KV cache, against complex numbers in float64."""

import pytest
import torch

import twin8
from twin8.ops.kv_cache import rope_into_cache


def arguments(backend, is_fp8, length, size=64):
    """Three sequences with four query heads and two KV heads, and a cache of ones."""
    joined = backend.randn(3, 1, 8 * size)
    angles = backend.randn(3, 1, size // 2, dtype=torch.float32, seed=1).repeat(1, 1, 2)
    cache = [joined.new_ones(3, 2, 5, size) for _ in "kv"] + [None, None]
    if is_fp8:
        k, v = (twin8.quantize(each, scaling="row") for each in cache[:2])
        cache = [k.data, v.data, k.scale, v.scale]
    filled = joined.new_tensor(length, dtype=torch.int32)
    return [joined, *cache, filled, angles.cos(), angles.sin(), None, None, None, False]


def held(given):
    pairs = zip(given[1:3], given[3:5], strict=True)
    return torch.cat([x.double() if scale is None else x.double() * scale for x, scale in pairs], 1)


@pytest.mark.parametrize("size", [64, 256])
@pytest.mark.parametrize(("is_fp8", "error"), [(False, 2**-8), (True, 2**-4)])
def test_only_the_last_slot_gets_the_new_token(backend, is_fp8, error, size):
    given = arguments(backend, is_fp8, 4, size)
    expected, heads = held(given), given[0].view(3, 8, size).double()
    turn = torch.complex(*(each[..., : size // 2].double() for each in given[6:8]))
    turned = torch.complex(*heads[:, :6].chunk(2, -1)) * turn
    turned = torch.cat((turned.real, turned.imag), -1)
    expected[:, :, 3] = torch.cat((turned[:, 4:], heads[:, 6:]), 1)
    torch.testing.assert_close(
        rope_into_cache(*given).double(), turned[:, :4], rtol=2**-8, atol=1e-6
    )
    torch.testing.assert_close(held(given), expected, rtol=error, atol=1e-5)


@pytest.mark.parametrize("length", [-1, 0, 6])
def test_a_length_outside_the_capacity_writes_nothing(backend, length):
    given = arguments(backend, True, length)
    before = held(given)
    rope_into_cache(*given)
    assert torch.equal(held(given), before)


def test_zeros_and_nans_stay_what_they_are(backend):
    given = arguments(backend, True, 1)
    given[0][0], given[0][1, 0, -1] = 0, torch.nan
    rope_into_cache(*given)
    assert not held(given)[0, :, 0].any()
    assert held(given)[1, :, 0].isnan().any(-1).tolist() == [False, False, False, True]


def test_more_than_one_token_is_refused(backend):
    given = arguments(backend, False, 1)
    with pytest.raises(ValueError, match="is not one token"):
        rope_into_cache(given[0].repeat(1, 2, 1), *given[1:])
