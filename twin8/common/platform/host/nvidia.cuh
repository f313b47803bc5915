// The CUDA intrinsics that cuda.cuh uses and the instructions of ptx.cuh, as the PTX ISA
// describes them.
#pragma once

#define __global__
#define __launch_bounds__(...)
#define threadIdx (::twin8::Index{::twin8::host::machine->thread})
#define blockIdx (::twin8::Index{::twin8::host::machine->block_index.x})

namespace twin8 {

struct Index {
  u32 x;
};

inline void __syncthreads() { host::machine->barrier(); }
inline void __syncwarp() {}  // twin8's kernels pass no data through it
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline float __fmaf_rn(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float __fsqrt_rn(float value) { return __builtin_sqrtf(value); }
inline float log2_approx(float value) { return __builtin_log2f(value); }
#define __log2f log2_approx  // the C library has one by that name
inline float fabsf(float value) { return __builtin_fabsf(value); }
inline float fminf(float a, float b) { return __builtin_fminf(a, b); }
inline float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
inline void atomicMax(int* address, int value) { host::raise_integer(address, value); }
inline void atomicAdd(float* address, float value) { host::add_float(address, value); }

inline u32 __reduce_max_sync(u32 lanes, u32 value) {
  const u32* of_lane = host::from_every_lane(value);
  for (int lane = 0; lane < 32; ++lane) {
    if (lanes >> lane & 1) value = larger(value, of_lane[lane]);
  }
  return value;
}

inline bool __any_sync(u32 lanes, bool holds) { return __reduce_max_sync(lanes, holds); }

inline u32 __shfl_xor_sync(u32, u32 value, u32 mask) {
  return host::from_every_lane(value)[(threadIdx.x ^ mask) % 32];
}

inline u32 __shfl_sync(u32, u32 value, u32 lane) { return host::from_every_lane(value)[lane % 32]; }

inline u32 __byte_perm(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= host::byte_of_pair(low, high, selectors >> 4 * i & 7) << 8 * i;
  return result;
}

inline u32 __funnelshift_r(u32 low, u32 high, u32 bits) {
  return (u64(high) << 32 | low) >> (bits & 31);
}

namespace ptx {

inline u32 saturated_code(float value, int mantissa_bits, int bias, u32 largest) {
  if (value != value) return 0x7F;
  const u32 code =
      __builtin_isinf(value) ? largest : host::nearest_code(fabsf(value), mantissa_bits, bias);
  return smaller(code, largest) | (__builtin_signbit(value) ? 0x80 : 0);
}

inline u16 cvt_e4m3x2(float high, float low) {
  return saturated_code(high, 3, 7, 0x7E) << 8 | saturated_code(low, 3, 7, 0x7E);
}

inline u16 cvt_e5m2x2(float high, float low) {
  return saturated_code(high, 2, 15, 0x7B) << 8 | saturated_code(low, 2, 15, 0x7B);
}

inline u32 e4m3_as_half(u32 code) {
  return code % 128 == 0x7F ? 0x7FFF : host::Half(host::value_of_code(code, 7, 3, 7)).bits;
}

inline u32 bfloat(float value) {
  if (value != value) return 0x7FFF;
  const u32 size = __builtin_isinf(value) ? 0x7F80 : host::nearest_code(fabsf(value), 7, 127);
  return size | (__builtin_signbit(value) ? 0x8000 : 0);
}

inline u32 cvt_f16x2_e4m3x2(u16 pair) { return e4m3_as_half(pair >> 8) << 16 | e4m3_as_half(pair); }
inline u32 cvt_f16x2_e5m2x2(u16 pair) { return u32(pair >> 8) << 24 | (pair & 0xFF) << 8; }
inline u32 cvt_bf16x2(float high, float low) { return bfloat(high) << 16 | bfloat(low); }
inline u32 cvt_f16x2(float high, float low) {
  return u32(host::Half(high).bits) << 16 | host::Half(low).bits;
}
inline u32 cvt_relu_f16x2(float high, float low) {
  const auto half = [](float value) -> u32 {
    return value != value ? 0x7FFF : value > 0 ? host::Half(value).bits : 0;
  };
  return half(high) << 16 | half(low);
}
inline float cvt_f32_f16(u16 half) { return __builtin_bit_cast(host::Half, half); }
inline void st_evict_last(float* address, float value) { store(address, value); }
inline float ex2_approx(float exponent) { return host::flushed(__builtin_exp2f(exponent)); }
inline float tanh_approx(float value) { return __builtin_tanhf(value); }
inline float rcp_approx(float divisor) { return host::flushed(1.0f / divisor); }

template <int kMantissaBits>
float ocp_value(u8 code) {
  return cvt_f32_f16(kMantissaBits == 3 ? cvt_f16x2_e4m3x2(code) : cvt_f16x2_e5m2x2(code));
}

// Lane 4g + t has rows g and g + 8 of A and column g of B, at N places along K from N t on and at those 4 N
// further. Of the accumulator it has those rows, in columns 2t and 2t + 1.
template <int N, class ValueOfA, class ValueOfB>
void mma(float (&upper)[2], float (&lower)[2], ValueOfA value_of_a, ValueOfB value_of_b) {
  struct Held {
    float a[4][N], b[2][N];  // by register and element
  } own;
  for (int i = 0; i < 4 * N; ++i) {
    own.a[i / N][i % N] = value_of_a(i / N, i % N);
    if (i < 2 * N) own.b[i / N][i % N] = value_of_b(i / N, i % N);
  }
  const Held* of_lane = host::from_every_lane(own);
  for (int i = 0; i < 4; ++i) {
    const int g = threadIdx.x % 32 / 4, is_lower = i / 2, col = threadIdx.x % 4 * 2 + i % 2;
    float& sum = (is_lower ? lower : upper)[i % 2];
    for (int k = 0; k < 8 * N; ++k) {
      const int t = k / N % 4, half = k / N / 4;
      sum += of_lane[4 * g + t].a[2 * half + is_lower][k % N] * of_lane[4 * col + t].b[half][k % N];
    }
  }
}

template <int kMantissaOfA, int kMantissaOfB>
void mma_m16n8k32(float (&upper)[2], float (&lower)[2], const u32 (&a)[4], const u32 (&b)[2]) {
  mma<4>(upper, lower,
         [&](int reg, int i) { return host::looked_up<ocp_value<kMantissaOfA>>(a[reg] >> 8 * i); },
         [&](int reg, int i) { return host::looked_up<ocp_value<kMantissaOfB>>(b[reg] >> 8 * i); });
}

template <bool kIsBfloat>
void mma_m16n8k16(float (&upper)[2], float (&lower)[2], const u32 (&a)[4], const u32 (&b)[2]) {
  mma<2>(upper, lower, [&](int reg, int i) { return host::value_in_pair<kIsBfloat>(a[reg], i); },
         [&](int reg, int i) { return host::value_in_pair<kIsBfloat>(b[reg], i); });
}

inline u32 sub_f16x2(u32 a, u32 b) {
  constexpr auto value = host::value_in_pair<false>;
  return cvt_f16x2(value(a, 1) - value(b, 1), value(a, 0) - value(b, 0));
}

inline u32 mul_f16x2(u32 a, u32 b) {
  constexpr auto value = host::value_in_pair<false>;
  return cvt_f16x2(value(a, 1) * value(b, 1), value(a, 0) * value(b, 0));
}

inline u32 fma_bf16x2(u32 a, u32 b, u32 c) {
  constexpr auto value = host::value_in_pair<true>;
  const auto half = [&](int i) { return __builtin_fmaf(value(a, i), value(b, i), value(c, i)); };
  return cvt_bf16x2(half(1), half(0));
}

template <bool>
Words<4> ld_v4(const void* address) {
  return load<Words<4>>(address);
}

inline Words<4> ldmatrix_x4(const void* address) {
  const Words<4>* rows = host::from_every_lane(load<Words<4>>(address));
  Words<4> got;
  for (int i = 0; i < 4; ++i) got.word[i] = rows[8 * i + threadIdx.x % 32 / 4].word[threadIdx.x % 4];
  return got;
}

inline u32 lop3_and_xor(u32 a, u32 b, u32 c) { return (a & b) ^ c; }
inline u16 half_of(u32 word, int half) { return word >> 16 * half; }
inline u32 twice(u16 half) { return half * 0x10001u; }

inline float max_nan(float a, float b) {
  return a != a || b != b ? __uint_as_float(0x7FFFFFFF) : larger(a, b);
}

}  // namespace ptx
}  // namespace twin8
