"""Attention on one device, on every backend."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import twin8
from tests.nn.support import assert_identical, distance, with_kernels
from tests.ops.attention.support import (
    assert_within,
    both_passes,
    errors,
    exact,
    in_float64,
    on_fp8_grid,
    operands,
    states,
)
from tests.support import INF, NAN, assert_same
from twin8.ops.attention import op
from twin8.ops.attention.problem import Operands, Options, Result

F16, F32 = torch.float16, torch.float32


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [
        {"rows": 300, "heads": (4, 2), "size": 128},
        {"rows": 129, "keys": 257, "batch": 2, "dtype": F16},
        {"rows": 260, "keys": 70, "heads": (3, 3), "dtype": F16},
        {"rows": 70, "keys": 140, "heads": (1, 1), "size": 192, "value_size": 128},
        {"rows": 70, "heads": (1, 1), "size": 256},
        {"rows": 140, "size": 8, "value_size": 24},
    ],
    ids=["square", "wide", "tall", "narrower values", "widest", "narrowest"],
)
def test_against_float64(backend, sizes, is_causal):
    given = operands(backend.device, **sizes)
    got = both_passes(*given, is_causal=is_causal)
    assert [each.dtype for each in got] == [given[0].dtype] * 4 + [F32]
    assert_within(got, in_float64(*given, is_causal=is_causal))
    assert_identical(twin8.attention(*given[:3], is_causal=is_causal), got[0])


OPTIONS = {
    "window": {"is_causal": True, "window": 150},
    "softcap": {"softcap": 2},
    "sinks": {"is_causal": True, "sinks": torch.linspace(3, 4, 8)},
}
OPTIONS["all"] = OPTIONS["window"] | OPTIONS["softcap"] | OPTIONS["sinks"]


def on(device, options):
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(backend, name):
    given = operands(backend.device, 60, 200, heads=(8, 1))
    options = on(backend.device, OPTIONS[name]) | {"q_offset": 140, "lse_grad": given[3][..., 0]}
    assert_within(both_passes(*given, **options), in_float64(*given, **options))


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True}, *OPTIONS.values()],
    ids=["no mask", "causal", *OPTIONS],
)
@pytest.mark.parametrize(
    ("rows", "keys", "size", "dtype"), [(4096, 4096, 128, torch.bfloat16), (2100, 4301, 64, F16)]
)
def test_long_sequences(rows, keys, size, dtype, options):
    given = operands("cuda", rows, keys, (8, 2), size, dtype=dtype)
    if rows != keys:
        given = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in given]
    options = on("cuda", options) | {"q_offset": keys - rows}
    got, expected = both_passes(*given, **options), in_float64(*given, **options)
    print(f"errors at {rows}x{keys}, {[*options]}:", [f"{e:.4f}" for e in errors(got, expected)])
    assert_within(got, expected)


def test_an_ignored_outlier_among_the_last_keys_stays_out_of_the_gradients(backend):
    q, k, v, grad = operands(backend.device, 70, 140, heads=(1, 1))
    q[..., 0], k[:, :, -1, 0] = q[..., 0].abs() + 1, -1000
    assert_within(both_passes(q, k, v, grad), in_float64(q, k, v, grad))


@pytest.mark.parametrize("base", [1e4, 1e6])
def test_keys_with_a_large_common_part_after_rope(backend, base):
    """Such scores are far from unit normal, and the gradient of q is a small difference."""
    q, k, v, grad = operands(backend.device, 260, heads=(1, 1), dtype=F32)
    pair = torch.arange(32, device=q.device)
    angles = torch.arange(260, device=q.device)[:, None] * base ** (-pair / 32)

    def rotated(x):
        turned = torch.complex(*x.chunk(2, 3)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat((turned.real, turned.imag), 3)

    for bias in (30 * v[:, :, :1], 100 * v[:, :, :1] * (pair >= 24).repeat(2)):
        given = [x.half() for x in (rotated(q), rotated(k + bias), v, grad)]
        assert_within(both_passes(*given, is_causal=True), in_float64(*given, is_causal=True))


@with_kernels
@settings(max_examples=20)
@given(
    rows=st.integers(1, 280),
    keys=st.integers(1, 280),
    q_offset=st.integers(0, 200),
    k_offset=st.integers(0, 200),
    scale=st.sampled_from([None, 0.05, -0.1, 0]),
    window=st.none() | st.integers(1, 300),
)
def test_any_lengths_and_offsets(backend, rows, keys, q_offset, k_offset, scale, window):
    """These values need no rounding, so a wrong mask cannot hide."""
    given = [on_fp8_grid(x) for x in operands(backend.device, rows, keys)]
    options = {"is_causal": True, "q_offset": q_offset, "k_offset": k_offset, "scale": scale}
    got, expected = (run(*given, window=window, **options) for run in (both_passes, in_float64))
    assert_within(got, expected, 0.05, 0.08, 0.04)


@pytest.mark.parametrize("with_output", [True, False])
def test_the_log_sum_exp_has_a_gradient(backend, with_output):
    q, k, v, grad = operands(backend.device, 140, 150)
    options = {"is_causal": True, "q_offset": 5, "lse_grad": grad[..., 0] * 4}
    given = q, k, v, grad if with_output else None
    assert_within(both_passes(*given, **options), in_float64(*given, **options))


def test_small_probabilities_and_long_sums(backend):
    keys = 2**17 if backend.name in ("gpu", "reference") else 4096
    q, k = (torch.zeros(1, 1, n, 64, dtype=F16, device=backend.device) for n in (1, keys))
    q[..., 0], k[:, :, 1:, 0], v = 1, -8, torch.ones_like(k)
    v[:, :, 0, 1] = 0
    out, lse = twin8.attention(q, k, v, scale=1, return_lse=True)
    others = (keys - 1) * math.exp(-8)
    assert out[0, 0, 0, :2].tolist() == pytest.approx([1, others / (1 + others)], rel=3e-3)
    assert lse.item() == pytest.approx(math.log1p(others), abs=3e-3)


@pytest.mark.parametrize("order", [1, -1])
def test_tiles_of_very_different_sizes(backend, order):
    q, k, v, _ = operands(backend.device, 16, 512)

    def by_tile(*factors):
        return backend.tensor(factors[::order], q.dtype).repeat_interleave(128)[:, None]

    for k_factor, v_factor in [
        (by_tile(1, 0, 2**-60, 1), by_tile(2**100, 0, 2**-90, 2**99)),
        (by_tile(2**30, 1, 0, 2**12), by_tile(2**-80, 2**-80, 2**-81, 0)),
    ]:
        given = on_fp8_grid(q), on_fp8_grid(k) * k_factor, on_fp8_grid(v) * v_factor
        assert distance(twin8.attention(*given), exact(*(x.double() for x in given))[0]) < 0.03


def test_extreme_operands(backend):
    q, k, v, grad = operands(backend.device, 130, dtype=F16)
    out = twin8.attention(q * 0, k * 0, on_fp8_grid(v), is_causal=True)
    means = on_fp8_grid(v).cumsum(2, dtype=F32) / torch.arange(1, 131, device=v.device)[:, None]
    assert distance(out, means.expand_as(out)) < 1e-3
    v[0, 0, 3, 3] = 65504  # which rounds to 65536
    assert all(each.isfinite().all() for each in both_passes(q, k, v, grad / 1024))
    assert twin8.attention(q, k, torch.full_like(v, -65504)).eq(-65504).all()


@pytest.mark.parametrize("delayed", [False, True])
@pytest.mark.parametrize("value", [NAN, INF])
def test_what_is_not_finite_is_not_swallowed(backend, value, delayed):
    for which in range(3):
        given, state = operands(backend.device, 140, heads=(2, 2)), states(backend.device)
        if delayed:
            twin8.attention(*given[:3], state=state)
            twin8.update_scales(state)
        given[which][0, 1, 5, 7] = value
        out = twin8.attention(*given[:3], state=state)
        assert not out[0, 1, 5, 7].isfinite()
        assert out[0, 0].isfinite().all()
        assert not state["qkv"[which]].amax.isfinite()


def test_merging(backend):
    def merged(earlier, own):
        """Each is an output and its log-sum-exp."""
        q, k, v = torch.zeros(3, 1, 1, 1, 64, dtype=F16, device=backend.device)
        q[..., 0], k[..., 0] = 1, own[1] not in (0, -INF)
        last, scale = -(own[1] == -INF), abs(own[1]) if k.any() else 1.0
        before = Result(torch.full_like(q, earlier[0], dtype=F32), backend.tensor([[[earlier[1]]]]))
        options = Options(1, 64, -1, last, scale, 0.0, F32, by_token=False, is_partial=True)
        out, lse = op.attend(Operands(q, *op.tiles_of(k, v + own[0])), options, before)
        return out.mean().item(), lse.item()

    assert merged((0, -INF), (0, -INF)) == (0, -INF)
    assert merged((1, 0), (5, -INF)) == pytest.approx((1, 0), abs=1e-6)
    assert merged((1, 0), (5, 100)) == pytest.approx((5, 100))
    assert merged((1, 0), (5, math.log(3))) == pytest.approx((4, math.log(4)), rel=1e-5)


def test_a_later_outlier_leaves_the_first_value(backend):
    q, v = torch.zeros(2, 1, 1, 2, 8, dtype=torch.bfloat16, device=backend.device)
    v[:, :, 0], v[:, :, 1] = 1, 1e30
    out = twin8.attention(q, q, v, is_causal=True)[0, 0, :, 0]
    assert out.tolist() == [1, pytest.approx(5e29, rel=0.04)]


@pytest.mark.parametrize("factor", [0, 1e-30, 9, 1e3, 1e30, INF, NAN])
def test_what_the_mask_hides_changes_no_bit(backend, factor):
    """Queries 100 to 169 see neither token 20 nor 170, though they see others in both tiles."""
    given, options = operands(backend.device, 200, heads=(1, 1)), {"is_causal": True, "window": 80}
    before = both_passes(*given, **options)
    for x in given:
        x[:, :, [20, 170]] *= factor
    after = both_passes(*given, **options)
    for i in (0, 4):
        assert_same(after[i][:, :, 100:170], before[i][:, :, 100:170])
    assert distance(after[1][:, :, 100:170], before[1][:, :, 100:170]) < 1e-3


def test_values_of_any_sizes_in_one_tile(backend):
    q, k, v, grad = operands(backend.device, 140, heads=(1, 1))
    v *= (torch.arange(140, device=v.device) * 0.7 - 50).exp2()[:, None].to(v.dtype)
    got, expected = (run(q, k, v, grad, is_causal=True) for run in (both_passes, in_float64))
    sizes = expected[0].norm(dim=3, keepdim=True)  # each row counts alike
    for i, most in ((0, 0.06), (1, 0.12)):
        assert distance(got[i] / sizes, expected[i] / sizes) < most


@with_kernels
def test_views_equal_their_dense_copies(backend):
    packed = backend.randn(2, 140, 3, 2, 64)
    q, k, v = (packed[:, :, i].transpose(1, 2) for i in range(3))
    out = twin8.attention(q, k, v)
    assert out.transpose(1, 2).is_contiguous()
    misaligned, by_column = backend.randn(2, 2, 140, 65)[..., 1:], backend.randn(2, 2, 64, 140).mT
    for views in [(q, k, v), (misaligned, by_column, v[:1].expand(2, -1, -1, -1))]:
        grad = backend.randn(1, 1, 1, 1).expand_as(q)
        dense = both_passes(*(x.contiguous() for x in (*views, grad)))
        got = both_passes(*views, grad)
        assert_same(got[0], dense[0])
        assert max(errors(got, dense)) < 5e-3


@pytest.mark.parametrize("sizes", [(0, 5, 1), (5, 0, 1), (5, 5, 0)], ids=str)
def test_empty(backend, sizes):
    given = operands(backend.device, *sizes[:2], batch=sizes[2])
    out, *grads, lse = both_passes(*given, is_causal=True)
    assert_identical([out, *grads], [torch.zeros_like(x) for x in (given[0], *given[:3])])
    assert lse.isneginf().all()


@with_kernels
def test_delayed_scales(backend):
    given, state = operands(backend.device, 150), states(backend.device)
    given[2] *= 2**-20  # which a first scale of 1 would lose
    assert_same(both_passes(*given, state=state)[0], both_passes(*given)[0])
    twin8.attention(*(x / 2 for x in given[:3]), state=state)
    assert [each.amax.item() for each in state.values()] == [x.abs().max().item() for x in given]
    twin8.update_scales(state)
    assert_within(both_passes(*given, state=torch.nn.ModuleDict(state)), in_float64(*given))

    outliers = torch.full_like(given[2], 3)
    out = twin8.attention(*given[:2], outliers, state={"v": state["v"]})
    assert distance(out, torch.full_like(out, given[2].abs().max())) < 1e-2  # they saturate
    assert state["v"].amax == 3


def test_fp32_on_the_cpu_and_autocast():
    given = operands("cpu", 70, dtype=F32)
    given[1] += 30 * given[2][:, :, :1]
    assert_within(both_passes(*given), in_float64(*given))
    with torch.autocast("cpu", torch.bfloat16):
        out, *grads, _ = both_passes(given[0], given[1].bfloat16(), *given[2:])
    assert [each.dtype for each in (out, *grads)] == [torch.bfloat16, F32, torch.bfloat16, F32]


def test_a_backward_pass_after_its_emulation(emulator):
    q, k, v, grad = operands("cpu", 40)
    with twin8.emulate("gfx942"):
        out = twin8.attention(q.requires_grad_(), k, v)
    assert distance(torch.autograd.grad(out, q, grad)[0], both_passes(q, k, v, grad)[1]) < 5e-3
