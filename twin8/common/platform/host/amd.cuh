// The gfx942 builtins that hip.cuh uses, as the MI300 ISA guide describes their instructions.
#pragma once

#define __gfx942__ 1
#define amdgpu_flat_work_group_size(...) used
#define amdgpu_waves_per_eu(...) used
#define address_space(...)
#define _Float16 ::twin8::host::Half

namespace twin8::host::amd {

constexpr u32 kLanes = 64;

// In the default mode nothing saturates: overflow, Inf and NaN all give 0x80.
inline u32 fnuz_code(float value, int mantissa_bits, int bias) {
  if (!__builtin_isfinite(value)) return 0x80;
  const u32 code = nearest_code(__builtin_fabsf(value), mantissa_bits, bias);
  if (code > 0x7F) return 0x80;
  return code != 0 && value < 0 ? code | 0x80 : code;
}

template <int kMantissaBits, int kBias>
int cvt_pk(float low, float high, u32 old, bool upper_half) {
  const u32 pair = fnuz_code(low, kMantissaBits, kBias) | fnuz_code(high, kMantissaBits, kBias) << 8;
  return upper_half ? (old & 0xFFFF) | pair << 16 : (old & 0xFFFF0000u) | pair;
}

template <int kMantissaBits, int kBias>
float fnuz_value(u8 code) {
  return code == 0x80 ? __builtin_nanf("") : value_of_code(code, 7, kMantissaBits, kBias);
}

constexpr auto fp8 = fnuz_value<3, 8>, bf8 = fnuz_value<2, 16>;

typedef float FloatPair __attribute__((vector_size(8)));
typedef float FloatQuad __attribute__((vector_size(16)));

template <float (*kValueOf)(u8)>
FloatPair cvt_pk_f32(u32 codes, bool upper_half) {
  const u32 pair = upper_half ? codes >> 16 : codes;
  return FloatPair{kValueOf(pair), kValueOf(pair >> 8)};
}

// A[i, k] is element k % N of lane i + 16 (k / N), and B[k, j] likewise.
// D[i, j] is register i % 4 of lane j + 16 (i / 4).
template <int N>
struct MatrixOperands {
  float a[N], b[N];

  FloatQuad added_to(FloatQuad accumulator) const {
    const MatrixOperands* of_lane = from_every_lane(*this);
    for (int reg = 0; reg < 4; ++reg) {
      const int i = machine->thread % kLanes / 16 * 4 + reg, j = machine->thread % 16;
      float sum = accumulator[reg];
      for (int k = 0; k < 4 * N; ++k) {
        sum += of_lane[i + 16 * (k / N)].a[k % N] * of_lane[j + 16 * (k / N)].b[k % N];
      }
      accumulator[reg] = sum;
    }
    return accumulator;
  }
};

template <float (*kValueOfA)(u8), float (*kValueOfB)(u8)>
FloatQuad mfma_16x16x32(u64 a, u64 b, FloatQuad accumulator, int, int, int) {
  MatrixOperands<8> own;
  for (int byte = 0; byte < 8; ++byte) {
    own.a[byte] = looked_up<kValueOfA>(a >> 8 * byte);
    own.b[byte] = looked_up<kValueOfB>(b >> 8 * byte);
  }
  return own.added_to(accumulator);
}

template <bool kIsBfloat, class Four>
FloatQuad mfma_16x16x16(Four a, Four b, FloatQuad accumulator, int, int, int) {
  MatrixOperands<4> own;
  for (int i = 0; i < 4; ++i) {
    own.a[i] = value_in_pair<kIsBfloat>(__builtin_bit_cast(u64, a) >> 16 * i, 0);
    own.b[i] = value_in_pair<kIsBfloat>(__builtin_bit_cast(u64, b) >> 16 * i, 0);
  }
  return own.added_to(accumulator);
}

// Given a NaN it returns the least of the numbers, and so loses the NaN.
inline float med3(float a, float b, float c) {
  if (a != a || b != b || c != c) return __builtin_fminf(__builtin_fminf(a, b), c);
  return larger(smaller(a, b), smaller(larger(a, b), c));
}

inline u32 perm(u32 high, u32 low, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) {
    const u32 selector = selectors >> 8 * i & 0xFF;
    u32 byte = selector == 12 ? 0 : 0xFF;
    if (selector < 8) byte = byte_of_pair(low, high, selector);
    else if (selector < 12) byte = byte_of_pair(low, high, 2 * (selector - 8) + 1) >> 7 ? 0xFF : 0;
    result |= byte << 8 * i;
  }
  return result;
}

inline u32 alignbyte(u32 high, u32 low, u32 first) {
  return (u64(high) << 32 | low) >> 8 * (first & 3);
}

inline int ds_bpermute(u32 byte_address, int value) {
  return from_every_lane(value)[byte_address / 4 % kLanes];
}

inline u64 ballot(bool holds) {
  const bool* of_lane = from_every_lane(holds);
  u64 lanes = 0;
  for (u32 lane = 0; lane < kLanes; ++lane) lanes |= u64(of_lane[lane]) << lane;
  return lanes;
}

inline u32 pk_sub_f16(u32 a, u32 b) {
  constexpr auto value = value_in_pair<false>;
  return Half(value(a, 0) - value(b, 0)).bits | u32(Half(value(a, 1) - value(b, 1)).bits) << 16;
}

inline u32 pk_mul_f16(u32 a, u32 b) {
  constexpr auto value = value_in_pair<false>;
  return Half(value(a, 0) * value(b, 0)).bits | u32(Half(value(a, 1) * value(b, 1)).bits) << 16;
}

typedef int IntQuad __attribute__((vector_size(16)));

// Of a raw buffer, whose descriptor holds a 48-bit address and a count of bytes.
template <class T>
T buffer_load(IntQuad descriptor, u32 offset, int, int) {
  if (offset >= u32(descriptor[2])) return T{};
  const u64 first = u64(descriptor[1] & 0xFFFF) << 32 | u32(descriptor[0]);
  return load<T>(reinterpret_cast<const u8*>(first) + offset);
}

}  // namespace twin8::host::amd

#define subtract_halves ::twin8::host::amd::pk_sub_f16
#define multiply_halves ::twin8::host::amd::pk_mul_f16
#define buffer_load_ubyte ::twin8::host::amd::buffer_load<u8>
#define buffer_load_dword ::twin8::host::amd::buffer_load<u32>
#define buffer_load_dwordx2 ::twin8::host::amd::buffer_load<u64>
#define buffer_load_dwordx4 ::twin8::host::amd::buffer_load<BufferWords>
#define __builtin_amdgcn_workitem_id_x() ::twin8::host::machine->thread
#define __builtin_amdgcn_workgroup_id_x() ::twin8::host::machine->block_index.x
#define __builtin_amdgcn_readfirstlane(value) (value)
#define __builtin_amdgcn_sched_barrier(mask)
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_s_barrier() ::twin8::host::machine->barrier()
#define __builtin_amdgcn_cvt_pk_fp8_f32 ::twin8::host::amd::cvt_pk<3, 8>
#define __builtin_amdgcn_cvt_pk_bf8_f32 ::twin8::host::amd::cvt_pk<2, 16>
#define __builtin_amdgcn_cvt_pk_f32_fp8 ::twin8::host::amd::cvt_pk_f32<::twin8::host::amd::fp8>
#define __builtin_amdgcn_cvt_pk_f32_bf8 ::twin8::host::amd::cvt_pk_f32<::twin8::host::amd::bf8>
#define TWIN8_MFMA(a, b) ::twin8::host::amd::mfma_16x16x32<::twin8::host::amd::a, ::twin8::host::amd::b>
#define __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8 TWIN8_MFMA(fp8, fp8)
#define __builtin_amdgcn_mfma_f32_16x16x32_fp8_bf8 TWIN8_MFMA(fp8, bf8)
#define __builtin_amdgcn_mfma_f32_16x16x32_bf8_fp8 TWIN8_MFMA(bf8, fp8)
#define __builtin_amdgcn_mfma_f32_16x16x32_bf8_bf8 TWIN8_MFMA(bf8, bf8)
#define __builtin_amdgcn_mfma_f32_16x16x16f16 ::twin8::host::amd::mfma_16x16x16<false>
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k ::twin8::host::amd::mfma_16x16x16<true>
#define __builtin_amdgcn_fmed3f ::twin8::host::amd::med3
#define __builtin_amdgcn_exp2f(x) ::twin8::host::flushed(__builtin_exp2f(x))
#define __builtin_amdgcn_logf __builtin_log2f
#define __builtin_amdgcn_rcpf(x) ::twin8::host::flushed(1.0f / (x))
#define __builtin_amdgcn_ballot_w64 ::twin8::host::amd::ballot
#define __builtin_amdgcn_perm ::twin8::host::amd::perm
#define __builtin_amdgcn_alignbyte ::twin8::host::amd::alignbyte
#define __builtin_amdgcn_ds_bpermute ::twin8::host::amd::ds_bpermute
#define __builtin_amdgcn_global_atomic_fadd_f32 ::twin8::host::add_float
#define __builtin_nontemporal_load(address) ::twin8::load<::twin8::Words<4>>(address)
#define __builtin_nontemporal_store(value, address) \
  ::twin8::store(address, __builtin_bit_cast(::twin8::Words<sizeof(value) / 4>, value))
#if !defined(__MEMORY_SCOPE_DEVICE)
#define __MEMORY_SCOPE_DEVICE 1
#endif
#define __scoped_atomic_fetch_max(address, value, order, scope) \
  ::twin8::host::raise_integer(address, value)
