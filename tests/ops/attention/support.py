"""Attention in float64, written apart from the library."""

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F

import twin8

MOST_ERROR, MOST_GRADIENT_ERROR = 6e-2, 1.2e-1


def operands(
    device, rows, keys=None, heads=(2, 1), size=64, batch=1, dtype=torch.bfloat16, value_size=None
):
    """Unit normal q, k, v and a gradient."""
    seeded = torch.Generator().manual_seed(rows)
    of_q, of_k = (batch, heads[0], rows), (batch, heads[1], rows if keys is None else keys)
    shapes = (*of_q, size), (*of_k, size), (*of_k, value_size or size), (*of_q, value_size or size)
    return [torch.randn(s, generator=seeded).to(device, dtype) for s in shapes]


def exact(
    q,
    k,
    v,
    is_causal=False,
    scale=None,
    window=None,
    softcap=None,
    sinks=None,
    q_offset=0,
    k_offset=0,
    return_lse=True,
):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    scores = scores if softcap is None else softcap * (scores / softcap).tanh()
    seen = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device)
    seen = seen.tril(q_offset - k_offset) if is_causal else seen
    seen = seen if window is None else seen.triu(q_offset - k_offset - window + 1)
    if sinks is not None:  # a key that every query sees, with a value of zero
        scores = torch.cat((scores, sinks[:, None, None].expand(*scores.shape[:3], 1)), 3)
        seen, v = F.pad(seen, (0, 1), value=True), F.pad(v, (0, 0, 0, 1))
    sees_any = seen.any(1, keepdim=True)
    scores = scores.masked_fill(~seen & sees_any, -torch.inf)
    return scores.softmax(3) * sees_any @ v, scores.logsumexp(3).where(sees_any[:, 0], -torch.inf)


def both_passes(q, k, v, grad, attend=twin8.attention, lse_grad=None, sinks=None, **options):
    """The output, the gradients of q, k and v, the log-sum-exp, and any sinks' gradient."""
    leaves = [x.detach().requires_grad_() for x in (q, k, v, sinks) if x is not None]
    options |= {} if sinks is None else {"sinks": leaves[3]}
    out, lse = attend(*leaves[:3], return_lse=True, **options)
    given = {r: g.to(r.dtype) for r, g in ((out, grad), (lse, lse_grad)) if g is not None}
    grads = torch.autograd.grad([*given], leaves, [*given.values()], materialize_grads=True)
    return [out.detach(), *grads[:3], lse.detach(), *grads[3:]]


def in_float64(q, k, v, grad, attend=exact, sinks=None, **options):
    sinks = None if sinks is None else sinks.double()
    return both_passes(q.double(), k.double(), v.double(), grad, attend, sinks=sinks, **options)


def on_fp8_grid(x):
    """Values that rounding leaves alone, for a magnitude of up to 7."""
    codes = (x.float().cpu().numpy() * 64).astype(ml_dtypes.float8_e4m3fn)
    return (torch.from_numpy(codes.astype(np.float32)) / 64).to(x)


def errors(got, expected):
    """Relative, of the output and the gradients."""
    pairs = zip([*got[:4], *got[5:]], [*expected[:4], *expected[5:]], strict=True)
    return [((a.double() - b).norm() / b.norm().clamp(min=0.3)).item() for a, b in pairs]


def assert_within(got, expected, most=MOST_ERROR, of_gradients=MOST_GRADIENT_ERROR, of_lse=0.06):
    assert [each.shape for each in got] == [each.shape for each in expected]
    of_out, *others = errors(got, expected)
    assert of_out <= most
    assert all(each <= of_gradients for each in others), others
    torch.testing.assert_close(got[4].double(), expected[4], rtol=0, atol=of_lse)


def states(device, **options):
    formats = {"q": "e4m3", "k": "e4m3", "v": "e4m3", "grad": "e5m2"}
    return {n: twin8.DelayedScaling(f, 4, device=device, **options) for n, f in formats.items()}
