"""`grouped_linear`, against a product in float64 for each group."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import twin8
from tests.nn.support import distance
from tests.ops.cast.support import on_meta
from tests.support import E4M3
from twin8.common.target import Target
from twin8.common.tensor import BY_ROW
from twin8.ops.grouped.op import grouped_fp8_linear
from twin8.runtime.plan import plan_of

BF16, F32 = torch.bfloat16, torch.float32
UNEVEN = [0, 1, 300, 0, 129]
WEIGHTS = {
    "tensor": lambda w: twin8.quantize(w),
    "row": lambda w: twin8.quantize(w, scaling="row"),
    "blocks": lambda w: twin8.quantize(w, scaling=(128, 128)),
    "int8": lambda w: twin8.quantize_weight(w, 8),
    "int4": lambda w: twin8.quantize_weight(w, 4, group_size=64, zero_point=True),
}


def operands(backend, counts, kind="row", n=136, k=192, spare=0):
    """Each group's weight has another size, so that another's scale shows."""
    x = backend.randn(sum(counts) + spare, k, dtype=BF16)
    sizes = torch.arange(1, len(counts) + 1, device=backend.device).view(-1, 1, 1)
    w = WEIGHTS[kind](backend.randn(len(counts), n, k, seed=1) * sizes)
    if not kind.startswith("int"):
        x = twin8.quantize(x, scaling=(1, 128) if kind == "blocks" else "row")
    return x, w, torch.tensor(counts, device=backend.device).cumsum(0, dtype=torch.int32)


def exact(x, w, ends, bias=None):
    x = x.double() if isinstance(x, torch.Tensor) else x.dequantize(torch.float64)
    w, y = w.dequantize(torch.float64), x.new_zeros(len(x), w.shape[1])
    for e, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        y[start:end] = x[start:end] @ w[e].T + (0 if bias is None else bias[e])
    return y


def assert_right(got, want):
    assert ((got - want).norm(dim=1) <= 0.006 * want.norm(dim=1)).all()


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("counts", [UNEVEN, [0, 0, 70, 0]], ids=["uneven", "all to one"])
def test_each_kind_of_weight(backend, kind, counts):
    x, w, offsets = operands(backend, counts, kind, spare=3)
    bias = backend.randn(len(counts), 136, seed=2) * 9
    got = twin8.grouped_linear(x, w, offsets, bias)
    assert got.dtype == BF16
    assert_right(got, exact(x, w, offsets.tolist(), bias))


@pytest.mark.parametrize(("n", "k"), [(256, 256), (7, 5), (1, 130)])
@pytest.mark.parametrize("kind", ["row", "blocks", "int8"])
def test_any_size_of_weight(backend, kind, n, k):
    x, w, offsets = operands(backend, [9, 0, 20], kind, n, k)
    got, want = twin8.grouped_linear(x, w, offsets, out_dtype=F32), exact(x, w, offsets.tolist())
    assert distance(got, want) < 0.003


@settings(max_examples=10)
@given(
    ends=st.lists(
        st.integers(-50, 250) | st.sampled_from([-(2**31), 2**31 - 1]), min_size=4, max_size=4
    )
)
def test_a_group_ends_at_the_largest_offset_so_far_within_the_rows(backend, ends):
    """The emulator and the sanitizer check that no access leaves its buffer."""
    x, w, offsets = operands(backend, [50] * 4, n=32, k=128)
    got = twin8.grouped_linear(x, w, offsets.new_tensor(ends))
    sound = [min(end, 200) for end in itertools.accumulate(ends, max, initial=0)][1:]
    assert_right(got, exact(x, w, sound))


def test_no_rows(backend):
    x, w, offsets = operands(backend, [0, 0])
    assert twin8.grouped_linear(x, w, offsets).shape == (0, 136)


@pytest.mark.parametrize("kind", ["row", "int4"])
def test_gradients_reach_a_float_input_and_the_bias(backend, kind):
    _, w, offsets = operands(backend, [0, 1, 40, 9], kind)
    x, bias = backend.randn(53, 192, dtype=BF16), backend.randn(4, 136, seed=2)
    leaves, grad = (x.requires_grad_(), bias.requires_grad_()), backend.randn(53, 136, dtype=BF16)
    got = torch.autograd.grad(twin8.grouped_linear(x, w, offsets, bias), leaves, grad)
    want = torch.autograd.grad(exact(x, w, offsets.tolist(), bias), leaves, grad.double())
    assert distance(got[0], want[0]) < 0.05
    assert not got[0][50:].any()
    torch.testing.assert_close(got[1], want[1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x, w, o: (x, w, o.long()), TypeError, "offsets must be an int32 tensor"),
        (lambda x, w, o: (x, w, o.tolist()), TypeError, "offsets must be an int32 tensor"),
        (lambda x, w, o: (x, w, o.repeat(2)), ValueError, "no leading 0"),
        (lambda x, w, o: (x, w, o.to("meta")), ValueError, "offsets is on meta"),
        (lambda x, w, o: (x[None], w, o), ValueError, r"x must be \[M, K\]"),
        (lambda x, w, o: (x[:, 1:], w, o), ValueError, "the same K"),
        (lambda x, w, o: (x, w[0], o), ValueError, r"\[groups, N, K\]"),
        (lambda x, w, o: (x, w.dequantize(), o), TypeError, "an Fp8Tensor or an IntWeight"),
        (lambda x, w, o: (x, w, o, x[0, :136]), ValueError, r"bias must have shape \[2, 136\]"),
    ],
)
def test_wrong_arguments_are_named(backend, change, error, message):
    with pytest.raises(error, match=message):
        twin8.grouped_linear(*change(*operands(backend, [3, 4], "int8")))


def test_it_compiles_whole():
    x, w = torch.randn(9, 32), twin8.quantize(torch.randn(2, 16, 32), scaling="row")
    compiled = torch.compile(twin8.grouped_linear, fullgraph=True, backend="aot_eager")
    offsets = torch.tensor([4, 9], dtype=torch.int32)
    assert torch.equal(compiled(x, w, offsets), twin8.grouped_linear(x, w, offsets))


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize("kind", ["row", "blocks", "int4"])
def test_one_graph_serves_any_offsets(backend, kind):
    x, w, offsets = operands(backend, [500, 700, 848], kind, 512, 1024)
    twin8.grouped_linear(x, w, offsets)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = twin8.grouped_linear(x, w, offsets)
    for ends in ([0, 0, 2048], [1, 1300, 2000], [0, 0, 0]):
        offsets.copy_(torch.tensor(ends))
        graph.replay()
        assert_right(got, exact(x, w, ends))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize("kind", ["row", "blocks"])
@pytest.mark.parametrize("counts", [[700, 0, 129, 301], [4000, 1, 2300]], ids=["short", "tall"])
def test_groups_that_are_large_enough_for_clusters(backend, kind, counts):
    x, w, offsets = operands(backend, counts, kind, 640, 4096, spare=5)
    assert_right(twin8.grouped_linear(x, w, offsets), exact(x, w, offsets.tolist()))


@pytest.mark.parametrize(
    ("groups", "rows", "n", "k", "cluster"),
    [
        (8, 2048, 28672, 4096, (2, 1)),
        (8, 1024, 28672, 4096, (1, 2)),
        (8, 4, 28672, 4096, (1, 1)),
        (128, 1024, 1536, 2048, (1, 1)),
    ],
)
def test_hoppers_tiles_share_loads_only_where_that_pays(groups, rows, n, k, cluster):
    x, w = on_meta(groups * rows, k, dtype=E4M3), on_meta(groups, n, k, dtype=E4M3)
    scales = on_meta(len(x), 1, dtype=F32), on_meta(groups, n, 1, dtype=F32)
    rest = None, on_meta(groups, dtype=torch.int32), BY_ROW, BY_ROW, BF16, None
    call = grouped_fp8_linear.split((x, scales[0], w, scales[1], *rest))
    defines = dict(plan_of(*call, Target("sm_90", 132)).steps[-1].spec.defines)
    assert (defines["CLUSTER_ROWS"], defines["CLUSTER_COLS"]) == cluster
