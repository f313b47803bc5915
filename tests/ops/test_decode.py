"""Decode attention against float64, one sequence and one head at a time."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import twin8
from tests.support import NAN
from twin8.ops.decode import decode_attention

BF16, F16 = torch.bfloat16, torch.float16
each_cache = pytest.mark.parametrize("is_fp8", [False, True], ids=["16-bit", "fp8"])


def exact(q, k, v, starts, length, scale, window, softcap):
    out = torch.zeros_like(q, dtype=torch.float64)
    for b, start in enumerate(starts):
        seen = slice(max(start, length - (window or length)), length)
        for h in range(q.shape[1]):
            keys, values = (x[b, h * k.shape[1] // q.shape[1], seen].double() for x in (k, v))
            scores = keys @ q[b, h].double() * scale
            scores = softcap * torch.tanh(scores / softcap) if softcap else scores
            out[b, h] = scores.softmax(0) @ values
    return out


def inputs(backend, batch, heads, capacity, size=64, dtype=BF16):
    """Values differ in size from key to key, so that a scale from the wrong place shows."""
    q = backend.randn(batch, heads[0], size, dtype=dtype)
    k, v = (backend.randn(batch, heads[1], capacity, size, dtype=dtype, seed=s) for s in (1, 2))
    sizes = backend.randn(batch, heads[1], capacity, 1, dtype=dtype, seed=3).exp2()
    return q, k * sizes.rsqrt(), v * sizes


def run(q, k, v, is_fp8, starts, length, window=None, softcap=None):
    """The result, and that in float64 from the values that the cache holds."""
    cache, scale = (k, v, None, None), q.shape[2] ** -0.5
    if is_fp8:
        k8, v8 = (twin8.quantize(x, scaling="row") for x in (k, v))
        cache, k, v = (k8.data, v8.data, k8.scale, v8.scale), k8.dequantize(), v8.dequantize()
    bounds = (q.new_tensor(each, dtype=torch.int32) for each in (length, starts))
    options = scale, window, softcap
    return decode_attention(q, *cache, *bounds, *options), exact(q, k, v, starts, length, *options)


def assert_close(got, want):
    assert ((got - want).norm(dim=-1) <= 0.008 * want.norm(dim=-1)).all()


@each_cache
@pytest.mark.parametrize(
    ("heads", "size", "dtype"),
    [((8, 2), 128, BF16), ((3, 3), 64, F16), ((18, 1), 64, BF16), ((9, 1), 256, BF16)],
    ids=str,
)
def test_each_form_of_head(backend, is_fp8, heads, size, dtype):
    assert_close(*run(*inputs(backend, 2, heads, 300, size, dtype), is_fp8, [0, 77], 290))


@each_cache
@settings(max_examples=15)
@given(
    length=st.integers(0, 400),
    starts=st.lists(st.integers(0, 400), min_size=2, max_size=2),
    window=st.sampled_from([None, 1, 100]),
)
def test_hidden_keys_have_no_effect(backend, is_fp8, length, starts, window):
    q, k, v = inputs(backend, 2, (3, 1), 400)
    for b, start in enumerate(starts):
        for x in (k, v):
            x[b, :, : max(start, length - (window or length))] = x[b, :, length:] = NAN
    assert_close(*run(q, k, v, is_fp8, starts, length, window))


def test_more_splits_than_the_merge_loads_at_once(backend):
    assert_close(*run(*inputs(backend, 1, (2, 1), 2500, 256), False, [0], 2490))


@each_cache
def test_softcap(backend, is_fp8):
    q, k, v = inputs(backend, 1, (3, 1), 150)
    got, want = run(8 * q, k, v, is_fp8, [0], 150, softcap=5.0)
    assert_close(got, want)
    assert (want - run(8 * q, k, v, is_fp8, [0], 150)[1]).norm() > 0.5 * want.norm()


@pytest.mark.parametrize("size", [2**-14, 2**11])
def test_an_fp8_cache_of_any_size_suits_fp16_queries(backend, size):
    q, k, v = inputs(backend, 1, (3, 3), 40, dtype=F16)
    assert_close(*run(q, k, v.clamp(-8, 8) * size, True, [0], 40))


@each_cache
@pytest.mark.parametrize("operand", [1, 2], ids=["key", "value"])
def test_a_nan_that_is_seen_reaches_its_own_heads_alone(backend, is_fp8, operand):
    qkv = inputs(backend, 1, (6, 2), 150)
    qkv[operand][0, 1, 140] = NAN
    got, _ = run(*qkv, is_fp8, [0], 150)
    assert got.isnan().all(-1).tolist() == [[False] * 3 + [True] * 3]
    assert got[0, :3].isfinite().all()


def test_a_length_past_the_capacity_reads_nothing_beyond_it(backend):
    qkv = inputs(backend, 1, (3, 1), 40)
    assert torch.equal(*(run(*qkv, False, [0], length)[0] for length in (40, 2**31 - 1)))


@pytest.mark.gpu
@pytest.mark.heavy
def test_one_graph_serves_every_length():
    q, k, v = (
        torch.randn(s, device="cuda").bfloat16() for s in ((1, 8, 128), *[(1, 2, 999, 128)] * 2)
    )
    length, graph = q.new_ones((), dtype=torch.int32), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = decode_attention(q, k, v, None, None, length, None, 0.1, None, None)
    for count in (1, 999, 130):
        length.fill_(count)
        graph.replay()
        assert_close(out, exact(q, k, v, [0], count, 0.1, None, None))


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, lambda q: q[0], "does not suit q"),
        (0, lambda q: q[:, :3], "does not suit q"),
        (0, lambda q: q.half(), "must be FP8 or have q's dtype"),
        (3, lambda _: torch.ones(1), "k_scale must be None"),
        (5, lambda length: length.long(), "length must be int32"),
        (8, lambda _: 0, "window must be positive"),
    ],
)
def test_wrong_argument(backend, place, change, message):
    q, k, v = inputs(backend, 1, (4, 2), 5)
    arguments = [q, k, v, None, None, q.new_ones((), dtype=torch.int32), None, 1.0, None, None]
    changed = change(arguments[place])
    arguments[place] = changed.to(backend.device) if torch.is_tensor(changed) else changed
    with pytest.raises((ValueError, TypeError), match=message):
        decode_attention(*arguments)
