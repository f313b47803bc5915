"""`varlen_attention`, against each of its sequences alone."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import twin8
from tests.nn.support import assert_identical, distance, unemulated, with_kernels
from tests.ops.attention.support import (
    assert_within,
    both_passes,
    errors,
    exact,
    in_float64,
    operands,
)
from tests.support import INF, NAN, assert_same

INT32 = torch.iinfo(torch.int32)


def packed(q_ends, k_ends):
    """`varlen_attention` on a batch of one, in the layout of `attention`."""

    def attend(q, k, v, **options):
        bounds = (torch.tensor(ends, dtype=torch.int32).to(q.device) for ends in (q_ends, k_ends))
        tensors = (x[0].transpose(0, 1) for x in (q, k, v))
        out, lse = twin8.varlen_attention(*tensors, *bounds, q.shape[2], k.shape[2], **options)
        return out.transpose(0, 1)[None], lse[None]

    return attend


def one_by_one(q_ends, k_ends, alone=exact):
    def attend(q, k, v, **options):
        rows = itertools.pairwise([0, *q_ends, q.shape[2]])
        keys = [(0, 0), *itertools.pairwise(k_ends), (0, 0)]
        results = [
            alone(
                q[:, :, a:b], k[:, :, c:d], v[:, :, c:d], q_offset=d - c, k_offset=b - a, **options
            )
            for (a, b), (c, d) in zip(rows, keys, strict=True)
        ]
        return [torch.cat(each, 2) for each in zip(*results, strict=True)]

    return attend


def assert_right(given, ends, **options):
    """It leaves out the sinks' gradient, a sum that can cancel by chance."""
    got = both_passes(*given, packed(*ends), **options)[:5]
    assert_within(got, in_float64(*given, one_by_one(*ends), **options)[:5])
    return got


@pytest.mark.parametrize("is_causal", [False, True])
def test_sequences_of_any_lengths_with_gaps_around_them(backend, is_causal):
    ends = (2, 2, 131, 140, 150, 150, 190), (5, 9, 138, 138, 300, 300, 301)
    given = operands(backend.device, 200, 310, size=72, value_size=40)
    out, of_q, of_k, of_v, _ = assert_right(given, ends, is_causal=is_causal)
    assert not torch.cat((out, of_q), 3)[:, :, [0, 1, 131, 139, 190, 199]].any()
    assert not torch.cat((of_k, of_v), 3)[:, :, [0, 4, 5, 8, 301, 309]].any()


@with_kernels
@settings(max_examples=8)
@given(
    lengths=st.lists(st.tuples(*[st.sampled_from([0, 1, 7, 64, 128, 131])] * 2), max_size=3),
    window=st.none() | st.integers(1, 140),
    softcap=st.sampled_from([None, 3.0]),
    has_sinks=st.booleans(),
)
def test_any_lengths_and_options(backend, lengths, window, softcap, has_sinks):
    ends = [[0, *itertools.accumulate(each)] for each in zip((30, 40), *lengths, strict=True)]
    given = operands(backend.device, ends[0][-1], ends[1][-1])
    sinks = backend.tensor([2.0, 0.0]) if has_sinks else None
    assert_right(given, ends, is_causal=True, window=window, softcap=softcap, sinks=sinks)


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize(
    "sizes", [(128, 128), (192, 128), (256, 256), (64, 256), (256, 64)], ids=str
)
def test_more_work_than_the_gpu_has_blocks(sizes):
    lengths = torch.randint(0, 300, (60,), generator=torch.Generator().manual_seed(0)).tolist()
    ends = [0, *itertools.accumulate([*lengths, 3000])]
    given = operands("cuda", ends[-1], heads=(8, 2), size=sizes[0], value_size=sizes[1])
    got = assert_right(given, (ends, ends), is_causal=True)
    print("errors:", errors(got, in_float64(*given, one_by_one(ends, ends), is_causal=True)))


@pytest.mark.parametrize("value", [1e30, INF, NAN])
def test_a_sequence_is_as_if_alone_whatever_its_neighbours_hold(backend, value):
    given, ends, own = operands(backend.device, 190), (0, 30, 170, 190), slice(30, 170)
    alone = both_passes(*(x[:, :, own] for x in given))
    for x in given:
        x[:, :, :30] = x[:, :, 170:] = value
    got = [each[:, :, own] for each in both_passes(*given, packed(ends, ends))]
    assert_same(got[0], alone[0])
    assert max(errors(got, alone)) < 1e-3


@with_kernels
@pytest.mark.parametrize(
    "ends",
    [(0, 150, 20, 140), (0, -5, 10**6, 3), (INT32.max, INT32.min, INT32.max, 0), (140, 0, 140, 0)],
    ids=str,
)
def test_bad_lengths_stay_within_the_buffers(backend, ends):
    """The emulator checks every access, and on a GPU the sanitizer does."""
    given, good = operands(backend.device, 140, heads=(1, 1)), (0, 10, 10, 140)
    for bounds in ((ends, good), (good, ends), (ends, ends)):
        both_passes(*given, packed(*bounds), is_causal=True)
    assert_right(given, (good, good))


@pytest.mark.parametrize("sizes", [(0, 5), (5, 0), (0, 0)], ids=str)
def test_no_tokens(backend, sizes):
    given = operands(backend.device, *sizes)
    out, *grads, lse = both_passes(*given, packed((0, sizes[0]), (0, sizes[1])))
    assert_identical([out, *grads], [torch.zeros_like(x) for x in (given[0], *given[:3])])
    assert lse.isneginf().all()


@unemulated
@pytest.mark.heavy
def test_compiles_as_one_graph(backend):
    torch.compiler.reset()
    compiled = torch.compile(twin8.varlen_attention, fullgraph=True, backend="aot_eager")
    for ends in ((0, 9, 40), (0, 100, 101, 150)):
        x, bounds = (
            backend.randn(ends[-1], 2, 64).requires_grad_(),
            backend.tensor(ends, torch.int32),
        )
        got, expected = (
            attend(x, x, x, bounds, bounds, ends[-1], ends[-1], is_causal=True)
            for attend in (compiled, twin8.varlen_attention)
        )
        assert_same(got.detach(), expected.detach())
        assert distance(*(torch.autograd.grad(y, x, y)[0] for y in (got, expected))) < 5e-3


@pytest.mark.gpu
def test_a_graph_of_both_passes_follows_new_lengths():
    given = [x[0].transpose(0, 1) for x in operands("cuda", 500)]
    bounds = torch.tensor([0, 100, 500], dtype=torch.int32, device="cuda")

    def attend(q, k, v, **options):
        return twin8.varlen_attention(q, k, v, bounds, bounds, 500, 500, is_causal=True, **options)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = both_passes(*given, attend)
    bounds[1:] -= 77
    graph.replay()
    assert max(errors(got, both_passes(*given, attend))) < 1e-3


X, BOUNDS = torch.zeros(4, 2, 8), torch.tensor([0, 4], dtype=torch.int32)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ((X[None], X, X, BOUNDS, BOUNDS, 4, 4), r"q must be \[tokens, heads, head size\]"),
        ((X, X, X, BOUNDS.long(), BOUNDS, 4, 4), "cu_seq_q must be an int32 tensor"),
        ((X, X, X, BOUNDS, [0, 4], 4, 4), "cu_seq_k must be an int32 tensor"),
        ((X, X, X, BOUNDS[:0], BOUNDS, 4, 4), "must list 0 and then"),
        ((X, X, X, BOUNDS, BOUNDS[:1], 4, 4), "must have one length, got 2 and 1"),
        ((X, X, X, BOUNDS, BOUNDS.to("meta"), 4, 4), "cu_seq_k is on meta"),
        ((X, X, X, BOUNDS, BOUNDS, BOUNDS[1], 4), "max_q and max_k must be integers"),
        ((X, X, X, BOUNDS, BOUNDS, 4, -1), "must not be negative"),
    ],
)
def test_wrong_arguments(given, words):
    with pytest.raises((TypeError, ValueError), match=words):
        twin8.varlen_attention(*given)
