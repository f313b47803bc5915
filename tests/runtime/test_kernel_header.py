"""The public twin8.cuh."""

import pytest
import torch

import twin8
from tests.runtime.test_kernel import both_targets, with_kernels
from tests.support import FP8_DTYPES, NAN, assert_same, codes, every_value, require_toolchain
from twin8.common.errors import KernelError
from twin8.ops.cast import reference

SOURCE = """
#include "twin8.cuh"
using namespace twin8;

template <class Small>
__device__ void round_trip(const float* x, Small* small, float* back) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  back[i] = small[i];
  small[i] = x[i];
}
__global__ void to_e4m3(const float* x, e4m3* q, float* back) { round_trip(x, q, back); }
__global__ void to_e5m2(const float* x, e5m2* q, float* back) { round_trip(x, q, back); }
__global__ void to_bf16(const float* x, bf16* q, float* back) { round_trip(x, q, back); }
__global__ void to_half(const float* x, half* q, float* back) { round_trip(x, q, back); }
__global__ void to_dtype(const float* x, T* q, float* back) { round_trip(x, q, back); }

__global__ void narrowed(const bf16* x, e4m3* q, half* back) {
  q[threadIdx.x] = x[threadIdx.x];
  back[threadIdx.x] = q[threadIdx.x];
}

__global__ void waves(const float* x, float* out, long long* wide) {
  const int i = threadIdx.y * blockDim.x + threadIdx.x, n = blockDim.x * blockDim.y;
  out[i] = wave_sum(x[i]);
  out[n + i] = wave_max(x[i]);
  out[2 * n + i] = shuffle_xor(bf16(x[i]), kWave / 2 + 1);
  wide[i] = wave_max(-i * (1ll << 33)) + wave_sum(1);
}
"""


def round_trip(name, x, dtype):
    """What `x` becomes as `dtype`, then every code of `dtype` and the float that it becomes."""
    every = every_value(dtype) if dtype.itemsize == 2 else torch.arange(2**16).byte().view(dtype)
    every = every.view(torch.uint8).repeat(len(x) // 2**16).view(dtype).to(x.device)
    q, back = every.clone(), torch.empty_like(x)
    constant = dtype if name == "dtype" else torch.float32
    twin8.Kernel(SOURCE, f"to_{name}", T=constant)(x, q, back, grid=len(x) // 64, block=64)
    return q, every, back


def hard_floats(device):
    """Every 16-bit float, and so each tie of FP8; then values on and beside the 16-bit ties."""
    halves, bfloats = (every_value(dtype).float() for dtype in (torch.float16, torch.bfloat16))
    near = [(halves, 1), (halves, 0x1000), (bfloats, 0x8000), (bfloats, 0x7FFF)]
    nudged = [(x.view(torch.int32) + bits).view(torch.float32) for x, bits in near]
    return torch.cat([halves, bfloats, *nudged]).to(device)


@with_kernels
@pytest.mark.parametrize("fmt", ["e4m3", "e5m2", *FP8_DTYPES], ids=str)
def test_fp8_conversions_equal_the_casts(backend, fmt):
    x, stored = hard_floats(backend.device), twin8.get_format(fmt, backend.device)
    q, every, back = round_trip(fmt if isinstance(fmt, str) else "dtype", x, stored.dtype)
    expected, scale = reference.quantize(x.cpu(), stored, torch.tensor(1.0))
    assert torch.equal(codes(q), codes(expected))
    assert_same(back, every.cpu().float() * scale)
    if isinstance(fmt, str):
        assert torch.equal(codes(q), codes(twin8.quantize(x, fmt, scale=1.0)))


@with_kernels
def test_the_small_types_convert_to_one_another(backend):
    x = backend.randn(64)
    expected = twin8.quantize(x, scale=1.0)
    q, back = torch.empty_like(expected.data), torch.empty_like(x, dtype=torch.float16)
    twin8.Kernel(SOURCE, "narrowed", T=torch.float32)(x, q, back, grid=1, block=64)
    assert torch.equal(codes(q), codes(expected))
    assert_same(back, expected.dequantize(torch.float16))


@with_kernels
@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("half", torch.float16)])
def test_16_bit_conversions_equal_pytorchs(backend, name, dtype):
    x = hard_floats(backend.device)
    q, every, back = round_trip(name, x, dtype)
    assert_same(q, x.to(dtype))
    assert torch.equal(q.signbit()[~x.isnan()], x.signbit()[~x.isnan()])
    assert_same(back, every.float())


@with_kernels
def test_wave_operations_in_a_two_dimensional_block(backend):
    is_amd = backend.name == "gfx942" or (backend.name == "gpu" and torch.version.hip)
    wave = 64 if is_amd else 32
    x = -torch.randperm(192).float().to(backend.device) - 1
    x[150] = NAN
    out, wide = x.new_zeros(3, 192), x.new_zeros(192, dtype=torch.int64)
    twin8.Kernel(SOURCE, "waves", T=torch.float32)(x, out, wide, grid=1, block=(8, 24))
    lanes, by_wave = torch.arange(192), x.view(-1, wave)
    assert_same(out[0], by_wave.sum(1).repeat_interleave(wave))
    assert_same(out[1], by_wave.amax(1).repeat_interleave(wave))
    assert_same(out[2], x[lanes ^ (wave // 2 + 1)])
    assert_same(wide, -(lanes - lanes % wave) * 2**33 + wave)


@pytest.mark.parametrize("target", ["gfx942", "gfx90a", "sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2fnuz], ids=str)
def test_it_compiles_without_scratch_memory(target, dtype):
    require_toolchain(target)
    for name in ("to_dtype", "waves"):
        assert twin8.Kernel(SOURCE, name, T=dtype).compile(target).scratch_bytes == 0


@both_targets
def test_it_keeps_twin8s_other_names_to_itself(target):
    require_toolchain(target)
    source = '#include "twin8.cuh"\n__global__ void k(int* x) { *x = twin8::thread_index(); }'
    with pytest.raises(KernelError, match="thread_index"):
        twin8.Kernel(source, "k").compile(target)


@with_kernels
def test_a_users_names_do_not_reach_twin8s_own_code(backend):
    source = """
    #define Entry 1
    #define row 2
    #include "twin8.cuh"
    using namespace twin8;
    struct F32 { float load; };
    __global__ void k(bf16* x) { *x = F32{Entry + row + N + ENCODING + value}.load; }
    """
    x = backend.tensor(0, torch.bfloat16)
    twin8.Kernel(source, "k", N=4, ENCODING=8, value=16)(x, grid=1, block=1)
    assert x.item() == 31
