"""The cross-entropy against PyTorch's own in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support import INF, INPUT_DTYPES, NAN, assert_same
from twin8.ops import cross_entropy as module
from twin8.ops.cross_entropy import cross_entropy, forward_op, gradient_op

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
each_dtype = pytest.mark.parametrize("dtype", INPUT_DTYPES, ids=str)
with_kernels = pytest.mark.parametrize("backend", ["gfx942", GPU], indirect=True)
on_a_gpu = pytest.mark.parametrize("backend", [GPU], indirect=True)


def labels_for(logits, seed=0):
    seeded = torch.Generator().manual_seed(seed)
    return torch.randint(logits.shape[-1], logits.shape[:-1], generator=seeded).to(logits.device)


def step(logits, labels, ignore_index=-100, shift=False, mean=True, run=cross_entropy):
    logits = logits.detach().requires_grad_()
    loss = run(logits, labels, ignore_index, shift=shift, mean=mean)
    return loss.detach(), *torch.autograd.grad(3 * loss, logits)


def in_float64(logits, labels, ignore_index, *, shift, mean):
    if shift:
        logits, labels = logits[..., :-1, :], labels[..., 1:]
    rows, reduction = logits.double().flatten(0, -2), "mean" if mean else "sum"
    return F.cross_entropy(rows, labels.flatten(), ignore_index=ignore_index, reduction=reduction)


def check(logits, labels, **options):
    before = logits.clone()
    loss, grad = step(logits, labels, **options)
    want, want_grad = step(logits.double(), labels, **options, run=in_float64)
    assert (loss.dtype, grad.dtype) == (torch.float32, logits.dtype)
    assert_same(logits, before)
    torch.testing.assert_close(loss.double(), want, rtol=2e-6, atol=2e-6, equal_nan=True)
    # Only at the label do terms cancel. Elsewhere even the least probability has all its digits.
    info = torch.finfo(logits.dtype)
    least = torch.where(want_grad > 0, max(info.tiny * info.eps, 1e-36), 2e-6)
    bound = (info.eps / 2 + 1e-5) * want_grad.abs() + least
    assert torch.equal(grad.isnan(), want_grad.isnan())
    assert not ((grad - want_grad).abs() > bound).any()
    return loss, grad


@settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(1, 2), st.integers(1, 4), st.integers(1, 150) | st.just(8300)),
    dtype=st.sampled_from(INPUT_DTYPES),
    offset=st.sampled_from([0, -300, 20_000]),
    ignore_index=st.sampled_from([-100, 0, 2**40]),
    shift=st.booleans(),
    mean=st.booleans(),
    seed=st.integers(0, 99),
)
@example((1, 3, 50257), torch.bfloat16, 0, -100, False, True, 0)
@example((1, 3, 32064), torch.bfloat16, 0, -100, True, True, 0)
def test_loss_and_gradient(backend, shape, dtype, offset, ignore_index, shift, mean, seed):
    logits = (4 * backend.randn(*shape, dtype=torch.float32, seed=seed) + offset).to(dtype)
    labels = labels_for(logits, seed)
    labels.view(-1)[seed % 5 :: 3] = ignore_index
    check(logits, labels, ignore_index=ignore_index, shift=shift, mean=mean)


@with_kernels
def test_a_label_in_every_column_of_a_misaligned_row(backend):
    check(backend.randn(83, 83), torch.arange(83, device=backend.device))


@with_kernels
def test_more_rows_than_one_block_has_threads(backend):
    logits = backend.randn(1100, 3)
    check(logits, labels_for(logits), ignore_index=1)


def test_the_reference_works_in_pieces(monkeypatch):
    monkeypatch.setattr(module, "_REFERENCE_ELEMENTS", 100)
    logits = torch.randn(2, 5, 30, generator=torch.Generator().manual_seed(0))
    check(logits, labels_for(logits), shift=True)


def test_any_layout(backend):
    x = backend.randn(4, 6, 40)
    for logits in (x[..., :33], x.transpose(0, 2), x.flatten()[1:201].view(5, 40), x[:, 1:]):
        labels = labels_for(logits)
        check(logits, torch.stack([labels, labels + 1], -1)[..., 0], shift=True)
    check(x, labels_for(x)[:1].expand(4, 6), shift=True)


@each_dtype
def test_masked_and_extreme_logits(backend, dtype):
    logits, info = backend.randn(4, 4501, dtype=dtype), torch.finfo(dtype)
    logits[0, :4400], logits[1], logits[2, 1::2] = -INF, info.min, info.min
    logits[3, 5], logits[3, 6] = info.max, info.min
    loss, _ = check(logits, backend.tensor([4500, 1, 2, 5], torch.int64))
    assert loss.isfinite()
    loss, _ = check(logits, backend.tensor([0, 1, 2, 5], torch.int64))
    assert loss == INF


@pytest.mark.parametrize(
    ("where", "value"), [(0, NAN), (100, NAN), (0, INF), (100, INF), (slice(None), -INF)], ids=str
)
def test_a_row_without_a_softmax_gives_nan(backend, where, value):
    logits = backend.randn(3, 201)
    logits[1, where] = value
    loss, grad = check(logits, backend.tensor([5, 6, 7], torch.int64))
    assert loss.isnan()
    assert grad.isnan().all(1).tolist() == [False, True, False]


def test_an_ignored_row_is_not_read(backend):
    logits, labels = backend.randn(3, 201), backend.tensor([5, -100, 7], torch.int64)
    expected = check(logits, labels)
    logits[1] = NAN
    torch.testing.assert_close(step(logits, labels), expected, rtol=0, atol=0)


@pytest.mark.parametrize("label", [40, -1, 2**32 + 1, -(2**63)])
def test_a_label_out_of_range_gives_nan(backend, label):
    loss, grad = step(backend.randn(2, 40), backend.tensor([3, label], torch.int64))
    assert loss.isnan()
    assert grad[0].isfinite().all()
    assert grad[1].isnan().all()


def test_too_few_labels(backend):
    with pytest.raises(ValueError, match="3 rows of logits need as many labels, got 2"):
        step(backend.randn(3, 8), backend.tensor([1, 2], torch.int64))


def test_a_retained_graph_gives_the_same_bits_whatever_becomes_of_the_labels(backend):
    logits = backend.randn(5, 3001).requires_grad_()
    labels = labels_for(logits)
    expected = step(logits, labels)
    with torch.autocast(backend.device.type):
        loss = cross_entropy(logits, labels, -100, shift=False, mean=True)
    labels.zero_()
    for _ in range(2):
        got = loss, *torch.autograd.grad(3 * loss, logits, retain_graph=True)
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, logits, create_graph=True)


@with_kernels
def test_token_counts_share_a_plan(backend, plans, launches):
    for batch, tokens in ((2, 9), (3, 7), (2, 15)):
        logits = backend.randn(batch, tokens, 65)
        check(logits, labels_for(logits), shift=True)
    assert len(plans) == 2
    assert launches == ["cross_entropy", "cross_entropy_finish", "cross_entropy_gradient"] * 3


@pytest.mark.heavy
@with_kernels
def test_a_row_past_two_to_the_31_elements(backend):
    """On the CPU only the last row's pages are ever touched, which rules out a backward pass."""
    logits = torch.empty(1026, 2**21 + 1, dtype=torch.bfloat16, device=backend.device)
    labels = torch.full((1026,), -100, device=backend.device)
    logits[-1], labels[-1] = backend.randn(2**21 + 1), 2**21
    want, want_grad = step(logits[-1:], labels[-1:], run=in_float64)
    loss = cross_entropy(logits, labels, -100, shift=False, mean=True)
    torch.testing.assert_close(loss, want.float())
    if backend.name == "gpu":
        _, grad = step(logits, labels)
        assert not grad[:-1].any()
        torch.testing.assert_close(grad[-1:], want_grad, rtol=2**-7, atol=0)


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["reference", GPU], indirect=True)
def test_opcheck(backend):
    logits = backend.randn(2, 3, 20)
    arguments = logits, labels_for(logits), -100, True, True
    grad, *saved = forward_op(*arguments)
    torch.library.opcheck(torch.ops.twin8.cross_entropy.default, arguments)
    torch.library.opcheck(torch.ops.twin8.cross_entropy_gradient.default, (logits, *saved, grad))


@pytest.mark.heavy
@on_a_gpu
def test_a_cuda_graph_follows_new_logits_and_labels(backend):
    def both_passes():
        loss, *saved = forward_op(logits, labels, -100, True, True)
        return loss, gradient_op(logits, *saved, three)

    logits, three = backend.randn(2, 9, 50257), backend.tensor(3)
    labels, graph = labels_for(logits), torch.cuda.CUDAGraph()
    both_passes()
    with torch.cuda.graph(graph):
        got = both_passes()
    logits.mul_(2)
    labels[0] = -100
    graph.replay()
    torch.testing.assert_close(got, check(logits, labels, shift=True), rtol=0, atol=0)
