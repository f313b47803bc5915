"""Attention in float64, written apart from the library."""

import ml_dtypes
import numpy as np
import torch

import twin8

MOST_ERROR, MOST_GRADIENT_ERROR = 7e-2, 1.2e-1


def operands(device, rows, keys=None, heads=(2, 1), size=64, batch=1, dtype=torch.bfloat16):
    """Unit normal q, k, v and a gradient."""
    seeded = torch.Generator().manual_seed(rows)
    of_q, of_k = (
        (batch, heads[0], rows, size),
        (batch, heads[1], rows if keys is None else keys, size),
    )
    return [torch.randn(s, generator=seeded).to(device, dtype) for s in (of_q, of_k, of_k, of_q)]


def exact(q, k, v, is_causal=False, scale=None, q_offset=0, k_offset=0, return_lse=True):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    seen = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device)
    seen = seen.tril(q_offset - k_offset) if is_causal else seen
    sees_any = seen.any(1, keepdim=True)
    scores = scores.masked_fill(~seen & sees_any, -torch.inf)
    return scores.softmax(3) * sees_any @ v, scores.logsumexp(3).where(sees_any[:, 0], -torch.inf)


def both_passes(q, k, v, grad, attend=twin8.attention, lse_grad=None, **options):
    """The output, the gradients of q, k and v, and the log-sum-exp."""
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out, lse = attend(*leaves, return_lse=True, **options)
    given = {r: g.to(r.dtype) for r, g in ((out, grad), (lse, lse_grad)) if g is not None}
    grads = torch.autograd.grad([*given], leaves, [*given.values()], materialize_grads=True)
    return [out.detach(), *grads, lse.detach()]


def in_float64(q, k, v, grad, **options):
    return both_passes(q.double(), k.double(), v.double(), grad, exact, **options)


def on_fp8_grid(x):
    """Values that rounding leaves alone, for a magnitude of up to 7."""
    codes = (x.float().cpu().numpy() * 64).astype(ml_dtypes.float8_e4m3fn)
    return (torch.from_numpy(codes.astype(np.float32)) / 64).to(x)


def errors(got, expected):
    """Relative, of the output and the three gradients."""
    pairs = zip(got[:4], expected[:4], strict=True)
    return [((a.double() - b).norm() / b.norm().clamp(min=0.3)).item() for a, b in pairs]


def assert_within(got, expected, most=MOST_ERROR, of_gradients=MOST_GRADIENT_ERROR, of_lse=0.25):
    assert [each.shape for each in got] == [each.shape for each in expected]
    of_out, *others = errors(got, expected)
    assert of_out <= most
    assert all(each <= of_gradients for each in others), others
    torch.testing.assert_close(got[4].double(), expected[4], rtol=0, atol=of_lse)


def states(device, **options):
    formats = {"q": "e4m3", "k": "e4m3", "v": "e4m3", "grad": "e5m2"}
    return {n: twin8.DelayedScaling(f, 4, device=device, **options) for n, f in formats.items()}
