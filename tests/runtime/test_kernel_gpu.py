"""What only a GPU shows of twin8.Kernel: streams, graphs, devices and large shared memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import twin8
from tests.runtime.test_kernel import kernel

pytestmark = pytest.mark.gpu


def test_it_runs_on_the_current_stream():
    axpy, x, y = kernel("axpy"), torch.zeros(64, device="cuda"), torch.zeros(64, device="cuda")
    axpy(x, y, 1.0, 64, grid=1, block=64)
    x.fill_(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # on any other stream, the kernel would overtake the fill
        x.fill_(3)
        axpy(x, y, 2.0, 64, grid=1, block=64)
    torch.cuda.synchronize()
    assert y.tolist() == [6] * 64


@pytest.mark.heavy
def test_its_first_launch_can_be_captured():
    scale = twin8.Kernel("__global__ void k(float* x, float a) { x[threadIdx.x] *= a; }", "k")
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scale(x, 2.0, grid=1, block=4)
        scale(x, 5.0, grid=1, block=2)
    assert x.tolist() == [1] * 4
    x.fill_(3)
    graph.replay()
    assert x.tolist() == [30, 30, 6, 6]


def test_it_waits_for_a_twin8_kernel_that_lets_the_next_one_start():
    source = "__global__ void last(const unsigned char* q, int* out, int n) { *out = q[n - 1]; }"
    last, out = twin8.Kernel(source, "last"), torch.zeros((), dtype=torch.int32, device="cuda")
    for value in (1.0, 2.0, 4.0, 8.0):
        x = torch.full((8192, 8192), value, device="cuda")
        codes = twin8.quantize(x, scale=1.0).data.view(torch.uint8)
        last(codes, out, codes.numel(), grid=1, block=1)
        assert out.item() == codes[-1, -1].item()


def test_a_new_threads_first_gpu_work():
    x, y = torch.ones(1, device="cuda"), torch.ones(1, device="cuda")
    ThreadPoolExecutor(1).submit(kernel("axpy"), x, y, 2.0, 1, grid=1, block=1).result()
    assert y.item() == 3


@pytest.mark.skipif(torch.version.hip is not None, reason="AMD's limit is 64 KiB")
def test_nearly_all_of_the_cards_shared_memory():
    n = (torch.cuda.get_device_properties(0).shared_memory_per_block_optin - 16) // 4
    x = torch.randn(n, device="cuda")
    expected = x.flip(0) - x[0]
    kernel("reverse")(x, n, grid=1, block=1024, shared_bytes=4 * n)
    assert torch.equal(x, expected)


def test_a_cpu_tensor_among_gpu_tensors():
    with pytest.raises(ValueError, match="y is on cpu, but the first tensor is on cuda:0"):
        kernel("axpy")(torch.ones(1, device="cuda"), torch.ones(1), 1.0, 1, grid=1, block=1)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_it_runs_on_the_tensors_device():
    x, y = torch.ones(1, device="cuda:1"), torch.ones(1, device="cuda:1")
    kernel("axpy")(x, y, 2.0, 1, grid=1, block=1)
    assert (y.item(), torch.cuda.current_device()) == (3, 0)
