// The platform on AMD's CDNA GPUs. It uses clang's builtins alone, so that hipRTC and a bare
// clang compile the same code. cuda.cuh says what each name means.
#pragma once

// With WAVES_PER_SIMD, a kernel keeps to few enough registers for that many waves.
#if defined(WAVES_PER_SIMD)
#define TWIN8_OCCUPANCY __attribute__((amdgpu_waves_per_eu(WAVES_PER_SIMD)))
#else
#define TWIN8_OCCUPANCY
#endif

#define TWIN8_KERNEL(threads) \
  extern "C" TWIN8_OCCUPANCY __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void

namespace twin8 {

constexpr int kWave = 64;
constexpr bool kHasXcds = true;
constexpr bool kNativeFp8Saturates = false;
// FNUZ has a single NaN. OCP has several, and which of them gfx950 writes is not ours to choose.
#if defined(__gfx942__)
constexpr bool kNativeFp8NanIsCanonical = true;
#else
constexpr bool kNativeFp8NanIsCanonical = false;
#endif

TWIN8_DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
TWIN8_DEVICE u32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }

TWIN8_DEVICE void block_barrier() {
  // s_barrier alone does not order memory.
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

TWIN8_DEVICE u32 uniform(u32 value) { return __builtin_amdgcn_readfirstlane(value); }
TWIN8_DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }
TWIN8_DEVICE void start_loads() { keep_order(); }

template <class T>
TWIN8_DEVICE T in_one_register(T value) {
#if !defined(TWIN8_HOST)
  asm("" : "+v"(value));
#endif
  return value;
}

TWIN8_DEVICE void await_earlier_kernels() {}
TWIN8_DEVICE void start_next_kernel() {}

TWIN8_DEVICE u32 to_bits(float value) { return __builtin_bit_cast(u32, value); }
TWIN8_DEVICE float from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
TWIN8_DEVICE float half_to_float(u16 half) { return __builtin_bit_cast(_Float16, half); }
TWIN8_DEVICE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
TWIN8_DEVICE float magnitude(float value) { return __builtin_fabsf(value); }
TWIN8_DEVICE float square_root(float value) { return __builtin_sqrtf(value); }
TWIN8_DEVICE float fast_exp2(float value) { return __builtin_amdgcn_exp2f(value); }
TWIN8_DEVICE float fast_reciprocal(float value) { return __builtin_amdgcn_rcpf(value); }

TWIN8_DEVICE u32 half_bits(float value) { return __builtin_bit_cast(u16, _Float16(value)); }
TWIN8_DEVICE u32 floats_to_halves(float low, float high) {
  // Or the compiler folds a multiply and the conversion into v_fma_mixlo_f16, whose addend of 0
  // turns -0 into 0.
  return half_bits(in_one_register(low)) | half_bits(in_one_register(high)) << 16;
}

// gfx942 has no instruction for this.
TWIN8_DEVICE u32 bfloat_bits(float value) {
  const u32 bits = to_bits(value), half_or_just_under = 0x7FFF + (bits >> 16 & 1);
  return value != value ? 0x7FFF : (bits + half_or_just_under) >> 16;
}
TWIN8_DEVICE u32 floats_to_bfloats(float low, float high) {
  return bfloat_bits(low) | bfloat_bits(high) << 16;
}

TWIN8_DEVICE float raise_peak(float peak, float value) {
  // v_max_f32 drops NaN. As integers, magnitudes keep their order and NaN is the largest.
  return from_bits(larger(to_bits(peak), to_bits(value) & 0x7FFFFFFFu));
}

TWIN8_DEVICE float clamp_number(float value, float bound) {
  return __builtin_amdgcn_fmed3f(value, bound, -bound);
}

TWIN8_DEVICE u32 from_lane_xor(u32 value, u32 mask) {
  return __builtin_amdgcn_ds_bpermute(4 * (thread_index() % kWave ^ mask), value);
}

TWIN8_DEVICE u32 from_lane(u32 value, u32 lane) { return __builtin_amdgcn_ds_bpermute(4 * lane, value); }

TWIN8_DEVICE u32 wave_max(u32 value) {
  TWIN8_UNROLL
  for (u32 distance = kWave / 2; distance > 0; distance /= 2) {
    value = larger(value, from_lane_xor(value, distance));
  }
  return value;
}

TWIN8_DEVICE void atomic_max(int* address, int value) {
#if defined(__MEMORY_SCOPE_DEVICE)
  __scoped_atomic_fetch_max(address, value, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
#else  // before clang 18; newer ones deprecate this form
  __hip_atomic_fetch_max(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
#endif
}

// A generic atomic would become a loop of compare-and-swap.
TWIN8_DEVICE void atomic_add(float* address, float value) {
  __builtin_amdgcn_global_atomic_fadd_f32((__attribute__((address_space(1))) float*)address, value);
}

template <u32 kByte0, u32 kByte1, u32 kByte2, u32 kByte3>
TWIN8_DEVICE u32 pick_bytes(u32 low, u32 high) {
  return __builtin_amdgcn_perm(high, low, kByte0 | kByte1 << 8 | kByte2 << 16 | kByte3 << 24);
}

TWIN8_DEVICE u32 bytes_from(u32 low, u32 high, u32 first) {
  return __builtin_amdgcn_alignbyte(high, low, first);
}

template <int N>
struct Native {
  typedef u32 Vector __attribute__((vector_size(4 * N)));
};

// As a struct, the load would be split and merged with the narrow loads of another branch.
template <int N>
TWIN8_DEVICE Words<N> load_words(const void* address) {
  return __builtin_bit_cast(Words<N>, load<typename Native<N>::Vector>(address));
}

TWIN8_DEVICE u32 load_uniform(const void* address) {
#if defined(TWIN8_HOST)
  return load<u32>(address);
#else
  return *(const __attribute__((address_space(4))) u32*)address;  // constant memory
#endif
}

template <bool kOnce>
TWIN8_DEVICE Words<4> load_ahead(const void* address) {
  if (!kOnce) return load_words<4>(address);
  const auto vector = static_cast<const Native<4>::Vector*>(address);
  return __builtin_bit_cast(Words<4>, __builtin_nontemporal_load(vector));
}

template <int N>
TWIN8_DEVICE void store_result(void* address, const Words<N>& value) {
  using Vector = typename Native<N>::Vector;
  __builtin_nontemporal_store(__builtin_bit_cast(Vector, value), static_cast<Vector*>(address));
}

TWIN8_DEVICE void store_and_keep(float* address, float value) { store(address, value); }
TWIN8_DEVICE void prefetch_bytes(const void*, u32) {}

#if defined(__gfx942__) || defined(__gfx950__)
template <int kMantissaBits>
TWIN8_DEVICE u32 native_fp8x4(const float (&v)[4]) {
  if constexpr (kMantissaBits == 3) {
    const int low = __builtin_amdgcn_cvt_pk_fp8_f32(v[0], v[1], 0, false);
    return __builtin_amdgcn_cvt_pk_fp8_f32(v[2], v[3], low, true);
  } else {
    const int low = __builtin_amdgcn_cvt_pk_bf8_f32(v[0], v[1], 0, false);
    return __builtin_amdgcn_cvt_pk_bf8_f32(v[2], v[3], low, true);
  }
}

template <int kMantissaBits>
TWIN8_DEVICE void native_fp8_values(u32 codes, float (&v)[4]) {
  constexpr bool kIsE4M3 = kMantissaBits == 3;
  const auto low = kIsE4M3 ? __builtin_amdgcn_cvt_pk_f32_fp8(codes, false)
                           : __builtin_amdgcn_cvt_pk_f32_bf8(codes, false);
  const auto high = kIsE4M3 ? __builtin_amdgcn_cvt_pk_f32_fp8(codes, true)
                            : __builtin_amdgcn_cvt_pk_f32_bf8(codes, true);
  v[0] = low[0], v[1] = low[1], v[2] = high[0], v[3] = high[1];
}
#endif

}  // namespace twin8
