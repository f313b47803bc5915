import math

import pytest
import torch

from twin8.distributed.wire import Codec

STEP = 0.009  # a little above the RMS error of unit-normal rows in int8


def with_rope(x):
    size = x.shape[3]
    channel, token = (torch.arange(n, device=x.device).double() for n in (size // 2, x.shape[2]))
    angles = token[:, None] * 1e4 ** (-2 * channel / size)
    turned = torch.complex(*x.double().chunk(2, 3)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat((turned.real, turned.imag), 3).to(x.dtype)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[2]))


def sent(k, v, exact_keys=False):
    message = Codec(k, v, exact_keys).encode(k, v)
    return *Codec(k * 0, v * 0, exact_keys).decode(message), message.nbytes


def rms(got, expected):
    return (got.double() - expected.double()).square().mean().sqrt().item()


@pytest.mark.parametrize("tokens", [1, 2, 4, 6, 37, 256, 270, 16384])
def test_a_common_part_costs_no_precision_after_rope(tokens):
    k = with_rope(normal(1, 3, tokens, 24) + 30 * normal(1, 3, 1, 24))
    v = normal(1, 3, tokens, 8)
    got_k, got_v, _ = sent(k, v)
    assert rms(got_k, k) < STEP * (1 if tokens > 6 else 4)
    assert rms(got_v, v) < STEP


@pytest.mark.parametrize("bad", [1e4, 1e30, torch.inf, torch.nan])
def test_one_key_does_not_spoil_the_others(bad):
    k = with_rope(normal(1, 1, 200, 64) + 30 * normal(1, 1, 1, 64))
    k[0, 0, 7, 3] = bad
    got, others = sent(k, k)[0], torch.arange(200) != 7
    assert rms(got[:, :, others], k[:, :, others]) < STEP
    expected = bad if math.isfinite(bad) else math.nan
    assert got[0, 0, 7, 3].item() == pytest.approx(expected, rel=0.01, nan_ok=True)


def test_a_wide_channel_does_not_coarsen_the_others():
    k = normal(1, 1, 200, 64)
    k[..., 0] *= 8
    assert rms(sent(k, k)[0][..., 1:], k[..., 1:]) < STEP


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_values_of_any_size_come_back(dtype):
    info = torch.finfo(dtype)
    sizes = torch.tensor([0, 128 * info.tiny, 1, -info.max, info.max], dtype=dtype)
    v = sizes.view(1, 1, -1, 1).repeat(1, 1, 1, 8)
    got_k, got_v, _ = sent(torch.zeros_like(v), v)
    torch.testing.assert_close(got_v, v, rtol=0.01, atol=0)
    assert not got_k.any()


def test_exact_keys_take_three_quarters_of_the_bytes():
    k = normal(2, 2, 50, 128).bfloat16()
    got, _, size = sent(k, k, exact_keys=True)
    assert torch.equal(got, k)
    assert size / (2 * k.nbytes) == pytest.approx(0.75, abs=0.005)
