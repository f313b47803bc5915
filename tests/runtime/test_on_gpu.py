"""Streams, graphs, threads, processes and sizes on a real GPU."""

import os

import pytest
import torch

import twin8
from tests.support import E5M2, codes, hex_of, python
from twin8.cli.timing import time_in_turns

pytestmark = pytest.mark.gpu


def test_a_graph_replays_on_new_input():
    x, amax = torch.tensor([2.0, 4.0], device="cuda"), torch.zeros((), device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q, qt = twin8.cast_transpose(x, amax=amax)
        fixed = twin8.quantize(x, scale=4 / 448)
    graph.replay()
    x.copy_(torch.tensor([1.0, 2.0]))
    graph.replay()
    assert (hex_of(q), hex_of(qt), hex_of(fixed)) == ("76 7E", "76 7E", "6E 76")
    assert q.scale.cpu() == torch.tensor(2.0) / twin8.get_format("e4m3", "cuda").max
    assert amax == 4


@pytest.mark.heavy
def test_streams_are_followed_and_share_nothing():
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    inputs = [torch.zeros(512, 512, device="cuda") for _ in streams]
    twin8.cast_transpose(inputs[0])
    torch.cuda.synchronize()
    scales = []
    for turn in range(40):
        with torch.cuda.stream(streams[turn % 2]):
            torch.cuda._sleep(200_000)  # a launch on another stream would overtake the fill
            scales.append(twin8.cast_transpose(inputs[turn % 2].fill_(448 * (turn + 1)))[0].scale)
    torch.cuda.synchronize()
    unit = 448 / twin8.get_format("e4m3", "cuda").max
    assert torch.stack(scales).tolist() == [unit * (turn + 1) for turn in range(40)]


@pytest.mark.heavy
@pytest.mark.parametrize("scale", [None, 0.25])
def test_with_pdl_a_kernel_sees_its_predecessors_results(scale):
    """Each cast reads the bytes that the one before it wrote, with nothing else between them."""

    def chain(x, scale):
        for _ in range(3):
            x = twin8.cast_transpose(x, E5M2, scale=scale)[1].data.view(torch.float16)
            x = twin8.quantize(x, E5M2, scale=scale).data.view(torch.float16)
        return x.view(torch.uint8)

    x, given = torch.zeros(4096, 4096).half(), scale and torch.tensor(scale)
    on_gpu = x.cuda(), scale and given.cuda()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(*on_gpu)
    for seed in range(3):
        on_gpu[0].copy_(x.normal_(generator=torch.Generator().manual_seed(seed)))
        graph.replay()
        assert torch.equal(result.cpu(), chain(x, given))


def test_nothing_waits_for_the_gpu():
    x, amax = torch.randn(128, 128, device="cuda"), torch.zeros((), device="cuda")
    twin8.cast_transpose(x), twin8.quantize(x, scale=0.1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        q, _ = twin8.cast_transpose(x, amax=amax)
        twin8.quantize(x, scale=0.1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert q.dequantize().abs().max().item() == pytest.approx(amax.item())


@pytest.mark.heavy
def test_timing_gives_back_the_memory_of_earlier_graphs():
    x, reserved = torch.ones(2**26, device="cuda"), []
    for _ in range(4):
        time_in_turns({"copy": (torch.clone, [x])}, rounds=1)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] < reserved[0] + x.nbytes


@pytest.mark.parametrize("name", ["scale", "amax"])
def test_operands_on_two_devices_raise(name):
    with pytest.raises(ValueError, match=f"{name} is on cpu, but the input is on cuda:0"):
        twin8.quantize(torch.ones(4, device="cuda:0"), **{name: torch.ones(())})


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_device_is_used():
    with torch.cuda.device(0):
        assert hex_of(twin8.quantize(torch.tensor([1.0, 2.0], device="cuda:1"))) == "76 7E"
        assert torch.cuda.current_device() == 0


@pytest.mark.heavy
@pytest.mark.skipif(torch.version.hip is not None, reason="HIP has no contexts of this kind")
def test_the_tensors_context_is_used_whichever_is_current():
    from cuda.bindings import driver

    x = torch.tensor([1.0, 2.0], device="cuda:0")
    twin8.quantize(x)  # so that the allocator has its blocks
    _, device = driver.cuDeviceGet(0)
    options = (0, device) if torch.version.cuda.startswith("12") else (None, 0, device)
    error, other = driver.cuCtxCreate(*options)
    assert not error
    try:
        q = twin8.quantize(x)
        assert int(driver.cuCtxGetCurrent()[1]) == int(other)
    finally:
        driver.cuCtxDestroy(other)
    assert hex_of(q) == "76 7E"


FIRST_USES = {
    "graph capture": """
x = torch.tensor([2.0, 4.0], device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    q = twin8.cast_transpose(x)[1]
graph.replay()
show(q)
""",
    "new threads": """
x = torch.tensor([2.0, 4.0], device="cuda")
from concurrent.futures import ThreadPoolExecutor
factors = [1] * 8 + list(range(9, 400))
results = list(ThreadPoolExecutor(8).map(lambda n: twin8.quantize(x * n if n > 1 else x), factors))
assert all(abs(q.dequantize()[1] / (4 * n) - 1) < 1e-6 for n, q in zip(factors, results))
show(results[0])
""",
    "autograd's thread": """
class Spy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: show(twin8.cast_transpose(grad)[1]))
x = torch.tensor([2.0, 4.0], device="cuda", requires_grad=True)
Spy.apply(x).backward(x.detach())
""",
    "forked child": """
import multiprocessing
twin8.quantize(torch.ones(2)), twin8.get_format("e4m3", "cpu")
work = lambda: show(twin8.quantize(torch.tensor([2.0, 4.0], device="cuda")))
child = multiprocessing.get_context("fork").Process(target=work)
child.start(), child.join()
""",
}
PREAMBLE = """
import torch, twin8
show = lambda q: print(q.data.view(torch.uint8).flatten().tolist(), flush=True)
"""


@pytest.mark.heavy
@pytest.mark.parametrize("where", FIRST_USES)
def test_first_use_with_a_cold_and_a_warm_cache(where, tmp_path):
    for _ in ("cold", "warm"):
        done = python("-c", PREAMBLE + FIRST_USES[where], TWIN8_CACHE_DIR=tmp_path)
        assert done.stdout.strip() == "[118, 126]", done.stderr
        assert os.listdir(tmp_path)


@pytest.mark.heavy
def test_a_missing_binding_is_an_error_unless_the_reference_was_asked_for():
    script = "import sys; sys.modules['cuda.bindings'] = sys.modules['hip'] = None\n"
    script = PREAMBLE + script + FIRST_USES["graph capture"]
    assert "Run: pip install" in python("-c", script, check=False).stderr
    assert python("-c", script, TWIN8_KERNELS=0).stdout.strip() == "[118, 126]"


@pytest.mark.heavy
@pytest.mark.parametrize(
    "shape", [(524289, 4096), (524288 + 256, 4096), (2**26 + 1, 2), (2, 2**26 + 1)], ids=str
)
def test_sizes_past_32_bit_offsets_and_16_bit_grids(shape):
    if torch.cuda.get_device_properties(0).total_memory < 24 * 2**30:
        pytest.skip("needs 24 GiB of GPU memory")
    x, amax = torch.ones(shape, dtype=torch.bfloat16, device="cuda"), torch.zeros((), device="cuda")
    x[-1, -1] = 2
    for q in (*twin8.cast_transpose(x, amax=amax), twin8.quantize(x)):
        flat = q.data.view(torch.uint8).flatten()
        assert codes(flat[-1]) == 0x7E
        assert [bound.item() for bound in flat[:-1].aminmax()] == [0x76, 0x76]
    assert amax == 2
    del x, q, flat
    torch.cuda.empty_cache()
