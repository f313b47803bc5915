// PTX instructions that have no CUDA intrinsic outside the toolkit's headers.
#pragma once

namespace twin8::ptx {

TWIN8_DEVICE float cvt_f32_f16(u16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

TWIN8_DEVICE u32 cvt_f16x2(float high, float low) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

TWIN8_DEVICE u32 cvt_relu_f16x2(float high, float low) {
  u32 pair;
  asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

TWIN8_DEVICE u32 cvt_bf16x2(float high, float low) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

TWIN8_DEVICE u32 sub_f16x2(u32 a, u32 b) {
  u32 pair;
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

TWIN8_DEVICE u32 mul_f16x2(u32 a, u32 b) {
  u32 pair;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

// Before sm_90, this is all the arithmetic that bf16 has.
TWIN8_DEVICE u32 fma_bf16x2(u32 a, u32 b, u32 c) {
  u32 pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

TWIN8_DEVICE u32 lop3_and_xor(u32 a, u32 b, u32 c) {
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, (0xF0 & 0xCC) ^ 0xAA;" : "=r"(bits) : "r"(a), "r"(b), "r"(c));
  return bits;
}

TWIN8_DEVICE float ex2_approx(float exponent) {
  float value;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(exponent));
  return value;
}

TWIN8_DEVICE float rcp_approx(float divisor) {
  float value;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(divisor));
  return value;
}

TWIN8_DEVICE float tanh_approx(float argument) {
  float value;
  asm("tanh.approx.f32 %0, %1;" : "=f"(value) : "f"(argument));
  return value;
}

TWIN8_DEVICE float max_nan(float a, float b) {
  float value;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(value) : "f"(a), "f"(b));
  return value;
}

// The FP8 conversions need sm_89. These two saturate, even Inf, and turn NaN into 0x7F.
TWIN8_DEVICE u16 cvt_e4m3x2(float high, float low) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

TWIN8_DEVICE u16 cvt_e5m2x2(float high, float low) {
  u16 pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// Split like this, and not by a shift, a word's upper half costs a conversion no instruction.
TWIN8_DEVICE u16 half_of(u32 word, int half) {
  u16 low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
  return half ? high : low;
}

TWIN8_DEVICE u32 twice(u16 half) {
  u32 pair;
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half));
  return pair;
}

TWIN8_DEVICE u32 cvt_f16x2_e4m3x2(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

TWIN8_DEVICE u32 cvt_f16x2_e5m2x2(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

// Adds a @ b to the accumulator in a lane's upper and lower row.
#define TWIN8_MMA(shape, types)                                              \
  asm("mma.sync.aligned." shape ".row.col.f32." types                        \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

template <bool kIsBfloat>
TWIN8_DEVICE void mma_m16n8k16(float (&upper)[2], float (&lower)[2], const u32 (&a)[4],
                               const u32 (&b)[2]) {
  if constexpr (kIsBfloat) TWIN8_MMA("m16n8k16", "bf16.bf16");
  if constexpr (!kIsBfloat) TWIN8_MMA("m16n8k16", "f16.f16");
}

// It needs sm_89 too.
template <int kMantissaOfA, int kMantissaOfB>
TWIN8_DEVICE void mma_m16n8k32(float (&upper)[2], float (&lower)[2], const u32 (&a)[4],
                               const u32 (&b)[2]) {
  if constexpr (kMantissaOfA == 3 && kMantissaOfB == 3) TWIN8_MMA("m16n8k32", "e4m3.e4m3");
  if constexpr (kMantissaOfA == 3 && kMantissaOfB == 2) TWIN8_MMA("m16n8k32", "e4m3.e5m2");
  if constexpr (kMantissaOfA == 2 && kMantissaOfB == 3) TWIN8_MMA("m16n8k32", "e5m2.e4m3");
  if constexpr (kMantissaOfA == 2 && kMantissaOfB == 2) TWIN8_MMA("m16n8k32", "e5m2.e5m2");
}
#undef TWIN8_MMA

// Each lane gives the address of 16 bytes in shared memory. Of those of lanes 8 i to 8 i + 7, lane
// 4 r + t gets word t of the r-th as its word i.
TWIN8_DEVICE Words<4> ldmatrix_x4(const void* address) {
  Words<4> got;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(got.word[0]), "=r"(got.word[1]), "=r"(got.word[2]), "=r"(got.word[3])
               : "r"(u32(__cvta_generic_to_shared(address)))
               : "memory");
  return got;
}

// A streaming load is the first to leave the caches. Were it not volatile, the compiler would move
// the load down to its use, which undoes a prefetch.
template <bool kIsStreaming>
TWIN8_DEVICE Words<4> ld_v4(const void* address) {
  Words<4> got;
#define TWIN8_LOAD(cache)                                                                   \
  asm volatile("ld.global" cache ".v4.u32 {%0, %1, %2, %3}, [%4];"                          \
               : "=r"(got.word[0]), "=r"(got.word[1]), "=r"(got.word[2]), "=r"(got.word[3]) \
               : "l"(address))
  if constexpr (kIsStreaming) TWIN8_LOAD(".cs.L2::128B");  // a wave may read half a line now
  if constexpr (!kIsStreaming) TWIN8_LOAD("");
#undef TWIN8_LOAD
  return got;
}

TWIN8_DEVICE void st_evict_last(float* address, float value) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("st.global.L2::cache_hint.f32 [%0], %1, %2;" ::"l"(address), "f"(value), "l"(policy));
}

// The rest need sm_90.
TWIN8_DEVICE void cp_async_bulk_prefetch(const void* address, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

TWIN8_DEVICE void griddepcontrol_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
TWIN8_DEVICE void griddepcontrol_launch_dependents() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

}  // namespace twin8::ptx
