"""All that a launch must carry for Hopper."""

from pathlib import Path

import pytest
import torch

from tests.support import unlisted_op
from twin8.backends.devices import device_for
from twin8.common.errors import KernelError
from twin8.runtime.plan import TensorMap, launch

pytestmark = pytest.mark.gpu


def plan(target, results, x, threads):
    arguments = {"out": results[0], "tags": results[1], "tag": 2**40}
    arguments["map"] = TensorMap(x, *x.shape, x.stride(0), 256)
    options = {"dynamic_shared_bytes": 128 * 1024, "cluster": 2, "uses_pdl": False}
    path = str(Path(__file__).with_name("tma_tile.cu"))
    yield launch(target, path, 4, threads, {}, arguments, **options)


tma_tile = unlisted_op(
    "tma_tile(Tensor x, int threads) -> (Tensor, Tensor)",
    results=lambda x, _: (x.new_empty(x.shape), x.new_empty((4,), dtype=torch.int64)),
    plan=plan,
)


@pytest.fixture
def hopper():
    device = device_for(torch.device("cuda"))
    if device.target.arch != "sm_90":
        pytest.skip("needs an H100 or H200")
    return device


def test_tma_descriptor_cluster_and_large_shared_memory(hopper):
    for _ in range(2):  # the second has another address
        x = torch.randint(256, (1024, 256), dtype=torch.uint8, device="cuda")[:, :128]
        out, tags = tma_tile(x, 128)
        assert torch.equal(out, x)
        assert tags.tolist() == [2**40, 2**40 + 1] * 2


@pytest.mark.heavy  # compute-sanitizer counts the refusal as an error
def test_a_refused_launch_says_why(hopper):
    with pytest.raises(KernelError, match=r"launch tma_tile on cuda:0: CUDA_ERROR_\w+, \w+"):
        tma_tile(torch.zeros(1024, 128, dtype=torch.uint8, device="cuda"), 2048)
