"""What of `linear` the emulator cannot run: the Hopper kernel, the vendor's, streams and graphs."""

import itertools

import pytest
import torch

import twin8
from tests.ops.gemm.support import (
    OF_WGRAD,
    any_linear,
    ones,
    operands,
    tiles_of,
    with_strided_scales,
)
from tests.support import Backend, assert_gemm, exact_gemm, python
from twin8.backends.devices import device_for

pytestmark = pytest.mark.gpu

SCALINGS = {"fast": ("row", "row"), "precise": ("row", "row"), "block": ((1, 128), (128, 128))}
SCALINGS["wgrad"] = OF_WGRAD
FORMS = [
    (tile, mode)
    for tile in tiles_of("hopper")
    for mode in SCALINGS
    if mode == "fast" or not (tile.pingpong and tile.cols > 128)
]
CLUSTERS = FORMS[0][0].family.clusters
VENDOR_FIRST = """
from twin8.ops.families import families_of
families_of("linear").sort(key=lambda family: family.name != "vendor")
"""


@pytest.fixture
def gpu():
    backend = Backend("gpu", torch.device("cuda:0"))
    if not device_for(backend.device).target.multiplies_fp8:
        pytest.skip("needs FP8 tensor cores")
    return backend


@pytest.fixture
def hopper(gpu):
    if device_for(gpu.device).target.arch != "sm_90":
        pytest.skip("needs an H100 or H200")
    return gpu


@pytest.mark.parametrize(("tile", "mode"), FORMS, ids=str)
def test_every_tile(hopper, tile, mode):
    """With several tiles a block, ragged edges, and both ways out."""
    for number, (shape, splits, out_dtype) in enumerate(
        [
            ((2901, 3096, 656), 1, torch.bfloat16),
            ((2100, 3001, 100), 1, torch.float16),
            ((700, 1030, 2448), 7, torch.float32),
            ((1, 520, 3200), 1, torch.bfloat16),
        ]
    ):
        cluster = CLUSTERS[(number + FORMS.index((tile, mode))) % len(CLUSTERS)]
        kernel = str(tile._replace(cluster=cluster, splits=splits, panel=3))
        arguments = *operands(hopper, *shape, SCALINGS[mode]), hopper.randn(shape[1])
        options = {"out_dtype": out_dtype, "fast_accum": mode == "fast", "kernel": kernel}
        assert mode == "wgrad" or twin8.linear_kernel(*arguments, **options) == kernel
        y = any_linear(*arguments, **options)
        assert_gemm(y, exact_gemm(*arguments), 2e-3 if mode == "fast" else 5e-4)
        assert torch.equal(y, any_linear(*arguments, **options))
        strided = map(with_strided_scales, arguments[:2])
        assert torch.equal(y, any_linear(*strided, arguments[2], **options))


@pytest.mark.parametrize("mode", ["precise", "block", "wgrad"])
def test_more_tiles_a_block_than_a_wave_has_lanes(hopper, mode):
    x, w = operands(hopper, 9000, 8192, 32, SCALINGS[mode])
    for kernel in ("hopper-128x128-pingpong-cluster2x1", "hopper-64x64-cluster1x1"):
        assert_gemm(any_linear(x, w, None, torch.bfloat16, kernel=kernel), exact_gemm(x, w))


@pytest.mark.parametrize("mode", ["block", "wgrad"])
def test_block_scales_go_round_their_ring_many_times(hopper, mode):
    """In the kernel that a layer gets, with neighbouring steps' scales far apart."""
    x, w = operands(hopper, 2500, 3000, 8320, SCALINGS[mode])
    for q in (x, w):
        q.scale.mul_(hopper.randn(*q.scale.shape, seed=len(q.scale)).exp2())
    runs = [any_linear(x, w, None, torch.bfloat16, over_tokens=mode == "wgrad") for _ in range(5)]
    assert_gemm(runs[0], exact_gemm(x, w))
    assert all(torch.equal(each, runs[0]) for each in runs)


@pytest.mark.parametrize("scaling", ["tensor", "row"])
def test_the_vendor_runs_all_that_it_is_said_to_accept(gpu, scaling):
    accepted, dtypes = 0, (torch.bfloat16, torch.float16, torch.float32)
    for rows, fmts, out_dtype, bias_dtype, fast in itertools.product(
        (1, 37), itertools.product(("e4m3", "e5m2"), repeat=2), dtypes, (None, *dtypes), (0, 1)
    ):
        x, w = operands(gpu, rows, 48, 150, (scaling, scaling), fmts)
        arguments = (x, w, bias_dtype and gpu.randn(48, dtype=bias_dtype))
        options = {"out_dtype": out_dtype, "fast_accum": fast, "kernel": "vendor"}
        try:
            y = twin8.linear(*arguments, **options)
        except ValueError:
            continue
        accepted += 1
        assert_gemm(y, exact_gemm(*arguments), 1e-3)
    assert accepted == {"tensor": 60, "row": 16}[scaling]


@pytest.mark.heavy
def test_graphs_replay_and_streams_share_nothing(gpu):
    """With split-K, and a chain in which PDL starts each kernel before the last has ended."""
    w = twin8.quantize(gpu.randn(2048, 2048) / 45, scaling="row")

    def chain(x):
        for kernel in (None, "portable-split4", None):
            x = twin8.linear(x, w, act="gelu", kernel=kernel)
        return x

    xs = [gpu.randn(8, 2048, seed=seed) for seed in range(4)]
    expected = [chain(x) for x in xs]
    torch.cuda.synchronize()
    results = []
    for x in xs * 8:
        with torch.cuda.stream(torch.cuda.Stream()):
            results.append(chain(x))
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected * 8))

    graph, captured = torch.cuda.CUDAGraph(), xs[0].clone()
    with torch.cuda.graph(graph):
        result = chain(captured)
    for x, y in zip(xs, expected, strict=True):
        captured.copy_(x)
        graph.replay()
        assert torch.equal(result, y)


@pytest.mark.heavy
def test_first_use_in_a_new_thread_and_during_a_capture(gpu):
    script = """
import threading, torch, twin8
q = twin8.quantize(torch.ones(32, 64), scaling="row").to("cuda")
thread = threading.Thread(target=lambda: print(twin8.linear(q, q, act="relu")[3, 5].item()))
thread.start(), thread.join()
assert twin8.linear_kernel(q, q) == "vendor"
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = twin8.linear(q, q)
graph.replay()
print(y[3, 5].item(), twin8.linear(q, q)[3, 5].item())
"""
    assert python("-c", VENDOR_FIRST + script).stdout.split() == ["64.0"] * 3


@pytest.mark.heavy
@pytest.mark.parametrize("kernel", [None, "portable"])
def test_offsets_past_32_bits(gpu, kernel):
    if torch.cuda.get_device_properties(0).total_memory < 24 * 2**30:
        pytest.skip("needs 24 GiB of GPU memory")
    w = ones(gpu, 4096, 4096)
    codes = w.data[:1].view(torch.uint8).repeat(524289, 1)
    x = twin8.Fp8Tensor(codes.view(w.dtype), torch.ones(524289, 1, device="cuda"), "row")
    codes[-1, :64] = 0
    y = twin8.linear(x, w, act="relu", kernel=kernel)
    assert [bound.item() for bound in (*y[:-1].aminmax(), *y[-1].aminmax())] == [4096] * 2 + [
        4032
    ] * 2
    del x, y, codes
    torch.cuda.empty_cache()


def test_an_operand_in_the_other_encoding_makes_nothing_wait(gpu):
    values = gpu.tensor([-torch.inf if gpu.fnuz else 57344, 1])
    data = values[:, None].to(torch.float8_e5m2 if gpu.fnuz else torch.float8_e5m2fnuz)
    x, w = twin8.Fp8Tensor(data, gpu.tensor(1.0), "tensor"), ones(gpu, 1, 1)
    twin8.linear(x, w)
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = twin8.linear(x, w)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(y[:, 0].float(), values)


@pytest.mark.heavy
def test_captures_that_no_warm_up_has_prepared_and_without_pdl(gpu):
    """The vendor GEMM is warm only in another thread, and flash backward has not been probed."""
    script = """
import threading, torch, twin8
from tests.ops.attention.support import assert_within, both_passes, in_float64, operands
q, given = twin8.quantize(torch.ones(32, 64)).to("cuda"), operands("cuda", 150)
assert twin8.linear_kernel(q, q) == "vendor"
twin8.linear(q, q)
def capture():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, found = twin8.linear(q, q), both_passes(*given)
    graph.replay()
    assert_within(found, in_float64(*given))
    print(y[3, 5].item())
thread = threading.Thread(target=capture)
thread.start(), thread.join()
"""
    done = python("-c", VENDOR_FIRST + script, TWIN8_PDL=0)
    assert done.stdout == "64.0\n", done.stderr
