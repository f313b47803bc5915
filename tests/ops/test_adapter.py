"""A LoRA adapter's two ops against autograd in float64."""

import pytest
import torch

from tests.nn.support import distance
from tests.runtime.support import with_kernels
from tests.support import INPUT_DTYPES
from twin8.ops.adapter import adapter_gradients, add_adapter

SCALE, OWN = 1.7, slice(8, 32)  # of the columns of a joined projection


def in_float64(x, down, up, kept, grad):
    """The inner product, the adapter's output, and the gradients of x, down and up."""
    x, down, up = leaves = [t.double().cpu().requires_grad_() for t in (x, down, up)]
    inner = (x if kept is None else x * kept.cpu()) @ down.T
    y = SCALE * inner @ up.T
    return inner.flatten(0, -2), y, *torch.autograd.grad(y, leaves, grad.double().cpu())


@pytest.mark.parametrize("drops", [False, True])
@pytest.mark.parametrize("is_fp32", [False, True], ids=["own-weights", "fp32-weights"])
@pytest.mark.parametrize("dtype", INPUT_DTYPES)
@with_kernels
def test_both_passes(backend, dtype, is_fp32, drops):
    most = 4 * torch.finfo(dtype).eps if dtype == torch.float32 else torch.finfo(dtype).eps
    of_weights = torch.float32 if is_fp32 else dtype
    down, up = (
        backend.randn(*shape, dtype=of_weights, seed=seed) / 4
        for seed, shape in enumerate([(4, 40), (24, 4)])
    )
    for length in (5, 7, 1):  # a later call may reuse a plan
        x, grad_x, y, grad = (
            backend.randn(3, length, width, dtype=dtype, seed=2 + seed)
            for seed, width in enumerate([40, 40, 48, 48])
        )
        kept = backend.randn(*x.shape, seed=9) > -0.5 if drops else None
        inner, added, of_x, *of_both = in_float64(x, down, up, kept, grad[..., OWN])
        expected = [inner, y.double().cpu(), grad_x.double().cpu() + of_x, *of_both, *of_both]
        expected[1][..., OWN] += added

        operands, before = (x, down, up, kept, SCALE), y.clone()
        got = [add_adapter(y[..., OWN], *operands), y, grad_x]
        for target in (grad_x, None):  # the input of the first layer may need no gradient
            got += adapter_gradients(grad[..., OWN], target, got[0], *operands)
        for a, b in zip(got, expected, strict=True):
            assert (a.shape, a.dtype) == (b.shape, dtype)
            assert distance(a, b) < most
        before[..., OWN] = y[..., OWN]
        assert torch.equal(y, before)
