"""A fault in a user's kernel is an error that names its line, and the process goes on."""

import pytest
import torch

import twin8
from twin8.common.errors import KernelError

pytestmark = [
    pytest.mark.usefixtures("emulator"),
    pytest.mark.parametrize("target", ["gfx942", "sm_90"]),
]

TEMPLATE = """#include "twin8.cuh"
__device__ int deep(int n) { volatile int pad[64] = {n}; return n < 0 ? 0 : deep(n + 1) + pad[0]; }
__global__ void probe(float* x, float* null, int zero, int wrong) {
  __shared__ float a[128], b[128]; extern __shared__ float d[]; const int t = threadIdx.x;
  if (wrong) { BODY }
  else { a[t] = b[t] = d[t] = t; __syncthreads(); x[t] = a[127 - t] + b[t] + d[t]; }
}"""


def launch(body, wrong=1, block=128):
    memory = torch.zeros(256)
    probe = twin8.Kernel(TEMPLATE.replace("BODY", body), "probe")
    probe(memory[64:192], None, 0, wrong, grid=2, block=block, shared_bytes=512)
    assert not memory[:64].any()
    assert not memory[192:].any()
    return memory[64:192]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x[t + 1] = 1;", "block 0, thread 127: out-of-bounds 4-byte store at probe.cu:5"),
        ("x[t] = x[t - 1];", "thread 0: out-of-bounds 4-byte load at probe.cu:5"),
        ("x[(1ll << 40) + t] = 1;", "out-of-bounds 4-byte store"),
        ("null[t] = 1;", "out-of-bounds 4-byte store"),
        (
            "atomicAdd(x + 128 * blockIdx.x, 1.0f);",
            "block 1, thread 0: out-of-bounds 4-byte atomic",
        ),
        ("x[t] = ((twin8::bf16*)x)[256];", "out-of-bounds 2-byte load at probe.cu:5"),
        ("memset(x, 0, 513 + zero);", "out-of-bounds 513-byte store"),
        ("a[t + 1] = 1;", "thread 127: out-of-bounds"),
        ("float* p = zero ? x : a; p[t + 1] = 1;", "thread 127: out-of-bounds 4-byte store"),
        ("float* p = zero ? x : b; x[t] = p[t - 1];", "thread 0: out-of-bounds 4-byte load"),
        ("d[t + 1] = 1;", "thread 127: out-of-bounds 4-byte store"),
        ("float own[4] = {}; own[t] = 1; x[t] = own[zero];", "thread 4: out-of-bounds index"),
        ("*(float4*)(x + 1) = float4{};", "misaligned access at probe.cu:5"),
        ("x[t] = t / zero;", "integer division by zero"),
        ("x[t] = deep(zero);", "stack overflow"),
        ("while (*(volatile float*)x == 0);", "spins on one address"),
        ("a[t] = 1; x[t] = a[127 - t];", "in shared memory races with thread"),
        ("a[0] = t;", "thread 1: 4-byte store in shared memory races with thread 0 at probe.cu:5"),
        (
            "if (t) atomicAdd(a, 1.0f); else a[0] = 0;",
            "atomic in shared memory races with thread 0",
        ),
        ("if (t < 64) __syncthreads();", "divergent barrier: thread 0 waits at probe.cu:5, but"),
        ("if (t < 64) __syncthreads(); else __syncthreads();", "divergent barrier"),
        ("for (int i = 0; i < t; ++i) __syncthreads();", "divergent barrier"),
        ("if (t % 2) x[t] = twin8::wave_sum(1);", "divergent barrier: .* waits for its wave"),
    ],
)
def test_a_fault_is_an_error(target, body, message):
    with twin8.emulate(target):
        with pytest.raises(KernelError, match=f"probe on emulated {target}: .*{message}"):
            launch(body)
        assert launch(body, wrong=0).tolist() == [127 + t for t in range(128)]


def test_a_wave_operation_in_a_partial_wave(target):
    with twin8.emulate(target), pytest.raises(KernelError, match="leaves this wave 16"):
        launch("x[t] = twin8::wave_sum(1);", block=80)


def test_threads_may_store_the_same_value_to_one_place(target):
    with twin8.emulate(target):
        assert launch("a[0] = 7; __syncthreads(); x[t] = a[0];").tolist() == [7] * 128


def test_shared_memory_starts_each_block_as_nan(target):
    with twin8.emulate(target):
        assert launch("x[t] = a[t]; a[t] = 1;").isnan().all()


def test_more_shared_arrays_than_the_target_allows(target):
    body = "__shared__ float large[16 * 1024]; x[t] = large[t];"
    with twin8.emulate(target), pytest.raises(KernelError, match="66560 bytes of __shared__"):
        launch(body)
