"""The part that a chunk's keys have in common, which would use up the bits of their codes."""

import math

import torch

Tensor = torch.Tensor

_SAMPLES = 128  # the tokens that a centre is fitted to
_TRIALS, _TRIALS_A_BIN = 9, 4  # the frequencies tried around the FFT's peak


def centres(frequency: Tensor, of_cos: Tensor, of_sin: Tensor, tokens: int) -> Tensor:
    angles = frequency * (torch.arange(tokens, device=frequency.device) - tokens // 2)[:, None]
    return angles.cos().mul_(of_cos).addcmul_(angles.sin_(), of_sin)


def fitted(k: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sinusoid over the tokens that is nearest to each channel.

    RoPE turns the keys' common part into just that. Without RoPE, its frequency is zero.
    """
    tokens, where = k.shape[-2], k.device
    peaks = torch.fft.rfft(k, dim=-2).abs().argmax(-2, keepdim=True)
    places = torch.arange(min(tokens, _SAMPLES), device=where)
    if tokens > _SAMPLES:  # uneven, or some frequency would look constant
        places = (places * _SAMPLES + places * places * 37 % _SAMPLES) * tokens // _SAMPLES**2
    sample = k[..., places, :], counts[..., places, :], (places - tokens // 2)[:, None]

    trials = torch.arange(_TRIALS, device=where).view(-1, *[1] * k.ndim) - _TRIALS // 2
    steps, step = (peaks * _TRIALS_A_BIN + trials).float(), 2 * math.pi / (tokens * _TRIALS_A_BIN)
    gains = _least_squares(steps * step, *sample)[2]
    best = gains[1:-1].argmax(0, keepdim=True)
    low, middle, high = (gains.gather(0, best + i)[0] for i in range(3))
    vertex = ((high - low) / (2 * (2 * middle - low - high))).nan_to_num(0).clamp(-1, 1)
    frequency = (steps.gather(0, best + 1)[0] + vertex) * step
    of_cos, of_sin, _ = _least_squares(frequency, *sample)
    return frequency, of_cos.bfloat16().nan_to_num(0, 0, 0), of_sin.bfloat16().nan_to_num(0, 0, 0)


def _least_squares(
    frequency: Tensor, k: Tensor, counts: Tensor, places: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The coefficients of the cosine and the sine, and how much of k's squares they explain."""
    angles = frequency * places
    cos, sin = angles.cos().mul_(counts), angles.sin_().mul_(counts)
    pairs = (cos, cos), (sin, sin), (cos, sin), (cos, k), (sin, k)
    cc, ss, cs, ck, sk = ((a * b).sum(-2, keepdim=True) for a, b in pairs)
    cc, ss = cc + 1e-3, ss + 1e-3  # at a frequency of zero there is no sine
    determinant = cc * ss - cs * cs
    of_cos, of_sin = (ck * ss - sk * cs) / determinant, (sk * cc - ck * cs) / determinant
    return of_cos, of_sin, of_cos * ck + of_sin * sk
