// The platform on NVIDIA GPUs, sm_80 and later.
#pragma once

#if !defined(TWIN8_HOST)
#include "ptx.cuh"
#endif

// With BLOCKS_PER_SM, a kernel keeps to few enough registers for that many blocks to share an SM.
#if defined(BLOCKS_PER_SM)
#define TWIN8_KERNEL(threads) extern "C" __global__ __launch_bounds__(threads, BLOCKS_PER_SM) void
#else
#define TWIN8_KERNEL(threads) extern "C" __global__ __launch_bounds__(threads) void
#endif

namespace twin8 {

constexpr int kWave = 32;
constexpr u32 kAllLanes = 0xFFFFFFFFu;
constexpr bool kHasXcds = false;  // dies that take blocks in turn, each with its own L2
constexpr bool kNativeFp8Saturates = true;
constexpr bool kNativeFp8NanIsCanonical = true;

TWIN8_DEVICE u32 thread_index() { return threadIdx.x; }
TWIN8_DEVICE u32 block_index() { return blockIdx.x; }
TWIN8_DEVICE void block_barrier() { __syncthreads(); }

// Marks a value that all lanes of the wave share, which AMD then keeps in a scalar register.
TWIN8_DEVICE u32 uniform(u32 value) { return value; }

// Keeps AMD's compiler from moving instructions across this point. It would undo a prefetch to
// save registers.
TWIN8_DEVICE void keep_order() {}

// Hides from AMD's compiler where a value came from, so that it cannot take it apart or merge it into
// its use.
template <class T>
TWIN8_DEVICE T in_one_register(T value) {
  return value;
}

// Keeps either compiler from moving the loads above this point down to their use.
TWIN8_DEVICE void start_loads() { __syncwarp(); }

// With programmatic dependent launch (PDL), from sm_90, a kernel may start before the one ahead of
// it has ended, which hides its launch. It must wait before it writes, or reads what an earlier
// kernel may still write. No pointer is __restrict__, or loads could pass the wait.
//
// The short kernels of a decode step start the next one before they wait. A whole run of them is
// then resident, with the GEMM after it, by the time that the first can work.
#if __CUDA_ARCH__ >= 900
TWIN8_DEVICE void await_earlier_kernels() { ptx::griddepcontrol_wait(); }
TWIN8_DEVICE void start_next_kernel() { ptx::griddepcontrol_launch_dependents(); }
#else
TWIN8_DEVICE void await_earlier_kernels() {}
TWIN8_DEVICE void start_next_kernel() {}
#endif

TWIN8_DEVICE u32 to_bits(float value) { return __float_as_uint(value); }
TWIN8_DEVICE float from_bits(u32 bits) { return __uint_as_float(bits); }
TWIN8_DEVICE float half_to_float(u16 half) { return ptx::cvt_f32_f16(half); }
TWIN8_DEVICE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
TWIN8_DEVICE float magnitude(float value) { return fabsf(value); }
TWIN8_DEVICE float square_root(float value) { return __fsqrt_rn(value); }

// Two values as fp16 or bf16, rounded to nearest even.
TWIN8_DEVICE u32 floats_to_halves(float low, float high) { return ptx::cvt_f16x2(high, low); }
TWIN8_DEVICE u32 floats_to_bfloats(float low, float high) { return ptx::cvt_bf16x2(high, low); }

// Within two units of the last place. Subnormal results may become zero.
TWIN8_DEVICE float fast_exp2(float value) { return ptx::ex2_approx(value); }
TWIN8_DEVICE float fast_reciprocal(float value) { return ptx::rcp_approx(value); }

// max(peak, |value|), or NaN if either is.
TWIN8_DEVICE float raise_peak(float peak, float value) { return ptx::max_nan(peak, fabsf(value)); }

// Limits a number, never a NaN, to [-bound, bound].
TWIN8_DEVICE float clamp_number(float value, float bound) {
  return fminf(fmaxf(value, -bound), bound);
}

// The value of the lane whose number differs from this one's in the bits of `mask`.
TWIN8_DEVICE u32 from_lane_xor(u32 value, u32 mask) {
  return __shfl_xor_sync(kAllLanes, value, mask);
}

// The value of another lane, whose number counts modulo kWave. NVIDIA's compiler knows that one
// lane's value is uniform across the wave.
TWIN8_DEVICE u32 from_lane(u32 value, u32 lane) { return __shfl_sync(kAllLanes, value, lane); }

TWIN8_DEVICE u32 wave_max(u32 value) { return __reduce_max_sync(kAllLanes, value); }
TWIN8_DEVICE void atomic_max(int* address, int value) { atomicMax(address, value); }
TWIN8_DEVICE void atomic_add(float* address, float value) { atomicAdd(address, value); }

// Four of the eight bytes of high:low, counted from the least significant.
template <u32 kByte0, u32 kByte1, u32 kByte2, u32 kByte3>
TWIN8_DEVICE u32 pick_bytes(u32 low, u32 high) {
  return __byte_perm(low, high, kByte0 | kByte1 << 4 | kByte2 << 8 | kByte3 << 12);
}

// The four bytes of high:low that start at byte `first`, which is 0 to 3.
TWIN8_DEVICE u32 bytes_from(u32 low, u32 high, u32 first) {
  return __funnelshift_r(low, high, 8 * first);
}

// Loads in one instruction.
template <int N>
TWIN8_DEVICE Words<N> load_words(const void* address) {
  return load<Words<N>>(address);
}

// Loads what all lanes need, and this kernel never writes. AMD keeps it in a scalar register.
TWIN8_DEVICE u32 load_uniform(const void* address) { return load<u32>(address); }

// Loads 16 bytes that are not needed yet. With kOnce, no other wave will need them, and the caches
// need not keep them.
template <bool kOnce>
TWIN8_DEVICE Words<4> load_ahead(const void* address) {
  return ptx::ld_v4<kOnce>(address);
}

// Stores a result that this kernel will not read again.
template <int N>
TWIN8_DEVICE void store_result(void* address, const Words<N>& value) {
  store(address, value);
}

// Stores a word whose neighbours other blocks write much later. Were it to leave the cache before
// they come, memory would have to read and rewrite its whole sector.
TWIN8_DEVICE void store_and_keep(float* address, float value) { ptx::st_evict_last(address, value); }

// A hint to bring these bytes into the last cache. Address and count are multiples of 16.
TWIN8_DEVICE void prefetch_bytes([[maybe_unused]] const void* address, [[maybe_unused]] u32 count) {
#if __CUDA_ARCH__ >= 900
  ptx::cp_async_bulk_prefetch(address, count);
#endif
}

// Four values as FP8 bytes in the hardware's own encoding, the first in the low byte.
template <int kMantissaBits>
TWIN8_DEVICE u32 native_fp8x4(const float (&v)[4]) {
  if constexpr (kMantissaBits == 3) {
    return ptx::cvt_e4m3x2(v[1], v[0]) | u32(ptx::cvt_e4m3x2(v[3], v[2])) << 16;
  } else {
    return ptx::cvt_e5m2x2(v[1], v[0]) | u32(ptx::cvt_e5m2x2(v[3], v[2])) << 16;
  }
}

// The way back.
template <int kMantissaBits>
TWIN8_DEVICE void native_fp8_values(u32 codes, float (&v)[4]) {
  TWIN8_UNROLL
  for (int i = 0; i < 4; i += 2) {
    const u16 pair = codes >> 8 * i;
    const u32 halves = kMantissaBits == 3 ? ptx::cvt_f16x2_e4m3x2(pair) : ptx::cvt_f16x2_e5m2x2(pair);
    v[i] = half_to_float(halves);
    v[i + 1] = half_to_float(halves >> 16);
  }
}

}  // namespace twin8
