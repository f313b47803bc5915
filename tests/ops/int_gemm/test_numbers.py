"""GEMMs with integer weights against float64, on every backend."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import twin8
from tests.support import INF, NAN, SAMPLES
from twin8.backends.devices import device_for
from twin8.ops.families import own_families

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
TOLERANCES = {F16: {"rtol": 1e-3, "atol": 2e-3}, BF16: {"rtol": 1e-2, "atol": 1e-2}}
ACTS = {None: lambda x: x, "relu": F.relu, "silu": F.silu}
ACTS["gelu"] = lambda x: F.gelu(x, approximate="tanh")
FORMS = [(8, None, False), (4, None, True), (4, 128, True), (8, 64, True), (4, 32, False)]

each_pairing = pytest.mark.parametrize(
    ("dtype", "bits"), list(itertools.product((F16, BF16), (8, 4))), ids=str
)
each_form = pytest.mark.parametrize("form", FORMS, ids=str)


def kernels(backend):
    return [None, "portable"] if backend.name == "gpu" else [None]


def own_family(backend):
    return own_families("int_linear", device_for(backend.device).target)[0]


def random_weight(backend, n, k, bits=8, group_size=None, zero_point=False):
    """With its real values, worked out apart from the library."""
    seeded, half = torch.Generator().manual_seed(n + k), 2 ** (bits - 1)
    shape = (n, -(-k // group_size) if group_size else 1)
    codes = torch.randint(-half, half, (n, k), generator=seeded, dtype=torch.int8)
    zero = torch.randint(-half, half, shape, generator=seeded, dtype=torch.int8) * zero_point
    scale = (0.5 + torch.rand(shape, generator=seeded)) / half / max(k, 1) ** 0.5
    group = torch.arange(k) // (group_size or k or 1)
    real = (codes.double() - zero[:, group]) * scale[:, group]
    codes, scale, zero, real = (each.to(backend.device) for each in (codes, scale, zero, real))
    options = {"zero": zero if zero_point else None, "group_size": group_size}
    return twin8.IntWeight.from_codes(codes, scale, bits, **options), real


def assert_exact_sum(y, expected):
    torch.testing.assert_close(y.double(), expected, rtol=1e-4, atol=1e-4)


@each_pairing
def test_an_identity_returns_the_codes(backend, dtype, bits):
    half = 2 ** (bits - 1)
    codes = torch.randint(-half, half, (70, 144), generator=torch.Generator().manual_seed(0))
    codes.view(-1)[: 2 * half] = torch.arange(-half, half)
    codes, x = codes.to(backend.device, torch.int8), torch.eye(144).to(backend.device, dtype)
    w = twin8.IntWeight.from_codes(codes, torch.ones(70, device=backend.device), bits)
    for kernel in kernels(backend):
        assert torch.equal(twin8.linear(x, w, kernel=kernel), codes.T.to(dtype))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_the_farthest_zero_points_are_exact(backend, dtype):
    codes = (
        torch.arange(-128, 128, dtype=torch.int8, device=backend.device).view(16, 16).repeat(2, 1)
    )
    zero = torch.tensor([-128, 127], dtype=torch.int8, device=backend.device).repeat_interleave(16)
    w = twin8.IntWeight.from_codes(codes, torch.ones_like(zero, dtype=F32), 8, zero=zero)
    x = torch.eye(16).to(backend.device, dtype)
    for kernel in kernels(backend):
        assert torch.equal(twin8.linear(x, w, kernel=kernel).T, codes.to(dtype) - zero[:, None])


@each_form
def test_scales_are_applied_in_fp32(backend, form):
    w, real = random_weight(backend, 70, 300, *form)
    x = backend.randn(2, 5, 300)
    for kernel in kernels(backend):
        assert_exact_sum(twin8.linear(x, w, out_dtype=F32, kernel=kernel), x.double() @ real.T)


@each_form
def test_dequantize(backend, form):
    w, real = random_weight(backend, 70, 131, *form)
    assert torch.equal(w.dequantize(), real.float())
    assert torch.equal(w.dequantize(BF16), real.float().bfloat16())


@pytest.mark.parametrize(("act", "bias_dtype"), [("relu", F32), ("gelu", F16), ("silu", BF16)])
def test_bias_and_activation(backend, act, bias_dtype):
    (w, real), x = random_weight(backend, 70, 264, 4), backend.randn(9, 264, dtype=F16)
    bias = backend.randn(140, dtype=bias_dtype)[::2]
    expected = ACTS[act](x.double() @ real.T + bias)
    for kernel in [*kernels(backend), *["dequantize"] * (backend.name != "reference")]:
        y = twin8.linear(x, w, bias, act=act, kernel=kernel)
        torch.testing.assert_close(y.double(), expected, rtol=2e-3, atol=3e-3)


@settings(max_examples=15)
@given(st.integers(1, 40), st.integers(1, 150), st.integers(1, 400), st.sampled_from(FORMS[::2]))
def test_any_shape(backend, m, n, k, form):
    (w, real), x = random_weight(backend, n, k, *form), backend.randn(m, k)
    for kernel in kernels(backend):
        assert_exact_sum(twin8.linear(x, w, out_dtype=F32, kernel=kernel), x.double() @ real.T)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 32, 16), (3, 0, 16), (3, 5, 0)])
@pytest.mark.parametrize("form", FORMS[1:3], ids=str)
def test_an_empty_gemm_gives_the_bias(backend, m, n, k, form):
    bias = backend.randn(n)
    y = twin8.linear(backend.randn(m, k), random_weight(backend, n, k, *form)[0], bias)
    assert torch.equal(y, bias.expand(m, n))


def test_views_of_x_equal_their_dense_copies(backend):
    w, _ = random_weight(backend, 40, 64)
    wide = backend.randn(64, 130)
    for x in (
        wide[:7, 1:65],
        wide[:, :7].T,
        wide[0, :64].expand(7, 64),
        wide[:28:4, :64],
        wide[3, 2:66],
    ):
        assert torch.equal(twin8.linear(x, w), twin8.linear(x.clone().contiguous(), w))


@pytest.mark.parametrize("split", ["split1", "split2"])
def test_nothing_is_narrowed_early(backend, split):
    codes = torch.full((16, 256), 127, dtype=torch.int8, device=backend.device)
    w = twin8.IntWeight.from_codes(codes, backend.tensor([1 / 256] * 16), 8)
    kernel = None if backend.name == "reference" else f"{own_family(backend)}-{split}"
    assert (
        twin8.linear(torch.full((2, 256), 8.0).to(backend.device, F16), w, kernel=kernel) == 1016
    ).all()


def test_many_rows_of_fp16_do_not_overflow_before_the_epilogue(backend):
    codes = torch.full((8, 128), 127, dtype=torch.int8, device=backend.device)
    w = twin8.IntWeight.from_codes(codes, backend.tensor([1] * 8), 8)
    x = torch.full((257, 128), 8.0).to(backend.device, F16)
    assert (twin8.linear(x, w, backend.tensor([-130000] * 8)) == 48).all()


def test_what_is_not_finite_stays_in_its_row(backend):
    (w, real), x = random_weight(backend, 40, 72), backend.randn(4, 72)
    x[1, 71], x[3, 0] = NAN, INF
    y = twin8.linear(x, w, out_dtype=F32)
    assert not y[1::2].isfinite().any()
    assert_exact_sum(y[::2], x[::2].double() @ real.T)


@pytest.mark.parametrize("act", [None, "silu"])
def test_gradients_reach_x_and_the_bias(backend, act):
    with torch.inference_mode():
        w, real = random_weight(backend, 40, 72, 4, 32, True)
    real = real.clone()
    given = [each.requires_grad_() for each in (backend.randn(2, 3, 72), backend.randn(40))]
    exact, grad = (
        [each.detach().double().requires_grad_() for each in given],
        backend.randn(2, 3, 40),
    )
    got = torch.autograd.grad(twin8.linear(given[0], w, given[1], act=act), given, grad)
    expected = torch.autograd.grad(ACTS[act](exact[0] @ real.T + exact[1]), exact, grad.double())
    torch.testing.assert_close(
        [each.double() for each in got], list(expected), rtol=0.02, atol=0.02
    )


@pytest.mark.heavy
def test_compiles_as_one_graph(backend):
    def block(x, w):
        return twin8.linear(twin8.linear(x, w, act="relu"), w)

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    w, _ = random_weight(backend, 72, 72, 4, 32, True)
    for tokens in (6, 9):
        x = backend.randn(tokens, 72).requires_grad_()
        results = [
            (y := call(x, w), *torch.autograd.grad(y.sum(), x)) for call in (compiled, block)
        ]
        torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
class TestAtFullSize:
    @each_pairing
    @pytest.mark.heavy
    def test_the_shapes_of_decoding(self, backend, dtype, bits):
        for n, k in itertools.product((1024, 2048, 4096), (4096, 8192, 16384)):
            w = twin8.quantize_weight(0.002 * torch.randn(n, k, device="cuda").to(dtype), bits)
            real = w.codes().double() * w.scale[:, None]
            for m in (1, 2, 8, 33, 66, 125, 177, 195, 256):
                x = torch.randn(m, k, device="cuda").to(dtype)
                y = twin8.linear(x, w)
                torch.testing.assert_close(y.double(), x.double() @ real.T, **TOLERANCES[dtype])
                assert torch.equal(y, twin8.linear(x, w))

    @each_pairing
    @pytest.mark.heavy
    def test_a_bias_and_each_activation(self, backend, dtype, bits):
        w = twin8.quantize_weight(0.002 * torch.randn(1024, 8192, device="cuda").to(dtype), bits)
        x, bias = backend.randn(256, 8192, dtype=dtype), backend.randn(1024, dtype=dtype)
        before = x.double() @ (w.codes().double() * w.scale[:, None]).T + bias
        for act, function in ACTS.items():
            y = twin8.linear(x, w, bias, act=act)
            torch.testing.assert_close(y.double(), function(before), **TOLERANCES[dtype])

    @each_form
    @pytest.mark.heavy
    def test_every_tile_over_several_rounds(self, backend, form):
        family = own_family(backend)
        (w, real), x = random_weight(backend, 9000, 1500, *form), backend.randn(600, 1500)
        for i, tile in enumerate(family.variants()):
            if family.takes_groups(tile) or not form[1]:
                kernel = f"{family}-{tile.rows}x{tile.cols}-split{1 + (i + form[2]) % 2}"
                y = twin8.linear(x, w, out_dtype=F32, kernel=kernel)
                assert_exact_sum(y, x.double() @ real.T)

    @each_form
    def test_few_rows_at_any_number_of_k_tiles(self, backend, form):
        kernel = f"{own_family(backend)}-split1"
        for steps in range(1, 10):
            (w, real), x = (
                random_weight(backend, 200, 128 * steps, *form),
                backend.randn(3, 128 * steps),
            )
            assert_exact_sum(twin8.linear(x, w, out_dtype=F32, kernel=kernel), x.double() @ real.T)

    @pytest.mark.heavy
    def test_it_replays_in_a_graph(self, backend):
        (w, real), x = random_weight(backend, 256, 4096, 4), backend.randn(3, 4096)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = twin8.linear(x, w, out_dtype=F32)
        x.copy_(backend.randn(3, 4096, seed=1))
        graph.replay()
        assert_exact_sum(y, x.double() @ real.T)

    @pytest.mark.parametrize(("bits", "group_size"), [(8, None), (4, None), (4, 128)])
    def test_only_the_packed_weight_and_its_scales_stay_in_memory(self, backend, bits, group_size):
        real, x = backend.randn(1024, 2048), backend.randn(2, 2048)
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        w = twin8.quantize_weight(real, bits, group_size=group_size)
        twin8.linear(x, w)
        held = torch.cuda.memory_stats()["requested_bytes.all.current"] - before
        assert held <= real.numel() * bits // 8 + w.scale.nbytes

    def test_fp32_is_refused(self, backend):
        with pytest.raises(TypeError, match="x must be float16 or bfloat16"):
            twin8.linear(backend.randn(2, 16, dtype=F32), random_weight(backend, 8, 16)[0])


@pytest.mark.parametrize("wave", [32, 64])
@pytest.mark.parametrize("bits", [4, 8])
def test_the_constants_of_an_exported_program_keep_their_meaning(backend, bits, wave):
    """An exported program holds packed codes and their layout, here of the first release."""
    sample = torch.load(SAMPLES / "packed-ints-v1.pt", map_location=backend.device)
    blocks, layout, real = sample[f"int{bits}-wave{wave}"]
    x = backend.randn(3, real.shape[1])
    y = torch.ops.twin8.int_linear(x, blocks, None, None, layout, None, F32, None)
    assert_exact_sum(y, x.double() @ real.double().T)
    assert torch.equal(torch.ops.twin8.dequantize_ints(blocks, None, layout, F32), real)
