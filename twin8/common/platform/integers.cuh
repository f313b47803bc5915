// Turns packed integer codes into the 16-bit floats of an MMA operand, with no rounding.
//
// A code placed in the low mantissa bits of a float gives that code plus a constant. The constant
// is then subtracted together with the zero point.
#pragma once

#include "platform.cuh"

namespace twin8 {

constexpr u32 kBothHalves = 0x00010001u;

#if defined(TWIN8_AMD)

#if !defined(TWIN8_HOST)
TWIN8_DEVICE u32 subtract_halves(u32 a, u32 b) {
  typedef _Float16 Pair __attribute__((vector_size(4)));
  return __builtin_bit_cast(u32, __builtin_bit_cast(Pair, a) - __builtin_bit_cast(Pair, b));
}
#endif

// code - zero, for the code at `place` in each half of a word. An instruction takes only one scalar
// constant, so the other must be in a register for the mask to be one v_and_or_b32.
template <bool kIsBfloat, int kBits, bool kHasZero>
TWIN8_DEVICE u32 centred_pair(u32 word, int place, u32 zero) {
  constexpr u32 kMask = ((1 << kBits) - 1) * kBothHalves, kUnitSteps = 0x6400 * kBothHalves;  // 1024
  if constexpr (!kIsBfloat) {
    const u32 codes = (word >> place * kBits & kMask) | in_one_register(kUnitSteps);
    return subtract_halves(codes, zero * kBothHalves | kUnitSteps);
  }
  // CDNA has no bf16 arithmetic, but v_fma_mix_f32 reads either fp16 of a word, and the upper half
  // of a small whole fp32 is its bf16. A byte's upper code stays in place, which saves its shift.
  constexpr u32 kOnes = 0x3C00 * kBothHalves;
  const int in_byte = place * kBits % 8;
  const u32 codes = (word >> (place * kBits - in_byte) & kMask << in_byte) | in_one_register(kOnes);
  const u32 both_excesses = 0x54006400 + zero * 0x00100001;  // 64 + zero and 1024 + zero, in fp16
  const float steps = 1024 >> in_byte, excess = -half_to_float(both_excesses >> (in_byte ? 16 : 0));
  const float low = multiply_add(half_to_float(codes), steps, excess);
  const float high = multiply_add(half_to_float(codes >> 16), steps, excess);
  return pick_bytes<2, 3, 6, 7>(to_bits(low), to_bits(high));
}

#else

template <bool kIsBfloat>
TWIN8_DEVICE u32 subtract_pairs(u32 a, u32 b) {
  return kIsBfloat ? ptx::fma_bf16x2(b, 0xBF80 * kBothHalves, a) : ptx::sub_f16x2(a, b);
}

// The codes in the low bits of both halves of a word, plus a constant. bf16 has too few mantissa
// bits for an 8-bit code, so there the top bit is converted apart, and the constant is -128.
template <bool kIsBfloat, int kBits>
TWIN8_DEVICE u32 offset_pair(u32 codes) {
  constexpr u32 kUnitSteps = (kIsBfloat ? 0x4300 : 0x6400) * kBothHalves;  // 128 or 1024
  constexpr u32 kTopBit = 0x80 * kBothHalves;
  if constexpr (kBits < 8 || !kIsBfloat) {
    return ptx::lop3_and_xor(codes, ((1 << kBits) - 1) * kBothHalves, kUnitSteps);
  }
  return subtract_pairs<true>(ptx::lop3_and_xor(codes, kTopBit - kBothHalves, kUnitSteps),
                              ptx::lop3_and_xor(codes, kTopBit, kUnitSteps | kTopBit));
}

template <bool kIsBfloat, int kBits, bool kHasZero>
TWIN8_DEVICE u32 centred_pair(u32 word, int place, u32 zero) {
  const u32 codes = offset_pair<kIsBfloat, kBits>(word >> place * kBits);
  if constexpr (kIsBfloat && kBits == 8 && !kHasZero) return codes;
  return subtract_pairs<kIsBfloat>(codes, offset_pair<kIsBfloat, kBits>(zero * kBothHalves));
}

#endif

}  // namespace twin8
