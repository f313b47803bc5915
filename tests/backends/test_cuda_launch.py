import ctypes
from pathlib import Path

import pytest
import torch

from twin8.backends.arguments import Param
from twin8.backends.devices import device_for
from twin8.backends.interface import KernelSpec
from twin8.backends.launcher import Launch, Launcher
from twin8.common.errors import KernelError

pytestmark = pytest.mark.gpu

TMA_TILE = KernelSpec(
    "tma_tile",
    str(Path(__file__).with_name("tma_tile.cu")),
    defines=(),
    pointers=2,
    params=(Param("128s", 64), Param("q", 8)),
    threads=128,
    dynamic_shared_bytes=256 * 128 * 4,
    cluster=2,
    starts_early=False,
)


@pytest.fixture
def hopper():
    device = device_for(torch.device("cuda"))
    if device.target.arch != "sm_90":
        pytest.skip("needs an H100 or H200")
    return device


def tensor_map(x):
    from cuda.bindings import driver

    u32, u64 = driver.cuuint32_t, driver.cuuint64_t
    error, descriptor = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
        2,
        x.data_ptr(),
        [u64(x.shape[1]), u64(x.shape[0])],
        [u64(x.stride(0) * 4)],
        [u32(128), u32(256)],
        [u32(1), u32(1)],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    assert not error
    return ctypes.string_at(descriptor.getPtr(), 128)


def test_tma_descriptor_cluster_and_large_shared_memory(hopper):
    x = torch.randn(1024, 128, device="cuda")
    out, tags = torch.zeros_like(x), torch.zeros(4, dtype=torch.int64, device="cuda")
    Launcher(hopper, Launch(TMA_TILE, 4, (tensor_map(x), 2**40)))(out, tags)
    assert torch.equal(out, x)
    assert tags.tolist() == [2**40, 2**40 + 1] * 2


@pytest.mark.heavy  # compute-sanitizer counts the refusal as an error
def test_a_refused_launch_says_why(hopper):
    launch = Launch(TMA_TILE._replace(threads=2048), 4, (bytes(128), 0))
    with pytest.raises(KernelError, match=r"launch tma_tile on cuda:0: CUDA_ERROR_\w+, \w+"):
        Launcher(hopper, launch)(None, None)
