// Turns e2m1 codes and their block scales into the 16-bit floats of an MMA operand.
//
// A code's bits, placed at the bottom of a float's exponent and the top of its mantissa, give its
// value times a tiny power of two. One multiplication undoes that and applies the scale, and the
// product has so few bits that it is exact. A scale is an unsigned byte with kMantissa bits of
// mantissa: e5m3 for NVFP4, and e8m0 for MXFP4. The largest exponent, 30 or 254, stands for 2.
//
// `scaled_pair` takes the codes at one of four places in both halves of a word, and multiplies them
// by one of another word's four scales.
#pragma once

#include "integers.cuh"

namespace twin8::fp4 {

constexpr float kHalfShortfall = 0x1p14f;  // of a code that is placed in an fp16
constexpr u32 kHalfBits = 0x8E00 * kBothHalves, kBfloatBits = 0x81C0 * kBothHalves;  // of a placed code

// What multiplies a code that is placed in an fp16.
template <int kMantissa>
TWIN8_DEVICE float wide_scale(u32 scales, int index) {
  constexpr u32 kRebias = 127 - 15;
  const u32 byte = scales >> 8 * index & 0xFF;
  if constexpr (!kMantissa) return from_bits((larger(byte, kRebias) - kRebias) << 23);
  return from_bits((byte + (kRebias << kMantissa)) << (23 - kMantissa));
}

// The same as a pair of fp16s, which have only the top 30 of e8m0's exponents.
template <int kMantissa>
TWIN8_DEVICE u32 half_scales(u32 scales, int index) {
  const u32 byte = scales >> 8 * index & 0xFF;
  return (kMantissa ? byte : larger(byte, 224u) - 224) * (kBothHalves << (10 - kMantissa));
}

#if defined(TWIN8_AMD)

#if !defined(TWIN8_HOST)
TWIN8_DEVICE u32 multiply_halves(u32 a, u32 b) {
  typedef _Float16 Pair __attribute__((vector_size(4)));
  return __builtin_bit_cast(u32, __builtin_bit_cast(Pair, a) * __builtin_bit_cast(Pair, b));
}
#endif

// The codes are nibbles. One v_lshl_add_u32 places two, and carries each sign up to its own bit.
TWIN8_DEVICE u32 placed_in_halves(u32 word, int place) {
  const int in_byte = place % 2 * 4;
  const u32 codes = in_one_register(word >> place / 2 * 8 & (0xF << in_byte) * kBothHalves);
  return ((codes << (9 - in_byte)) + 0x7000 * kBothHalves) & kHalfBits;
}

// CDNA has no bf16 arithmetic, so that product is the upper half of an fp32.
template <bool kIsBfloat, int kMantissa>
TWIN8_DEVICE u32 scaled_pair(u32 word, int place, u32 scales, int index) {
  const u32 codes = placed_in_halves(word, place);
  if constexpr (!kIsBfloat) return multiply_halves(codes, half_scales<kMantissa>(scales, index));
  const float scale = wide_scale<kMantissa>(scales, index);
  const auto product = [&](u32 code) { return to_bits(multiply_add(half_to_float(code), scale, 0.0f)); };
  return pick_bytes<2, 3, 6, 7>(product(codes), product(codes >> 16));
}

#else

// The codes' bits are interleaved (see packing.py), so that a shift and a mask place each of the first
// three. The last has the bits that remain, and a multiplication copies them to where they belong.
TWIN8_DEVICE u32 placed_in_bfloats(u32 word, int place) {
  if (place < 3) return word << 3 * place & kBfloatBits;
  return (word >> 7 & 0xD8 * kBothHalves) * (1 | 1 << 5 | 1 << 11) & kBfloatBits;
}

// A copy that is three bits higher has the magnitude where fp16 needs it.
TWIN8_DEVICE u32 placed_in_halves(u32 word, int place) {
  if (place < 3) return (word & kBfloatBits >> 3 * place) * (9 << 3 * place) & kHalfBits;
  return placed_in_bfloats(word, place) * 9 & kHalfBits;
}

// It converts two of the scales at once. The multiplication can read either half for both.
template <bool kIsBfloat, int kMantissa>
TWIN8_DEVICE u32 scaled_pair(u32 word, int place, u32 scales, int index) {
  const u32 codes = kIsBfloat ? placed_in_bfloats(word, place) : placed_in_halves(word, place);
  if constexpr (!kIsBfloat && !kMantissa) {
    return ptx::mul_f16x2(codes, half_scales<kMantissa>(scales, index));
  } else {
    constexpr int kAt = (kIsBfloat ? 7 : 10) - kMantissa;
    constexpr u32 kRebias = kIsBfloat && kMantissa ? (224 << 7) * kBothHalves : 0;
    const u32 shifted = index % 2 ? scales >> (8 - kAt) : scales << kAt;
    const u32 two = ptx::lop3_and_xor(shifted, (0xFF << kAt) * kBothHalves, kRebias);
    const u32 scale = ptx::twice(ptx::half_of(two, index / 2));
    return kIsBfloat ? ptx::fma_bf16x2(codes, scale, 0x8000 * kBothHalves) : ptx::mul_f16x2(codes, scale);
  }
}

#endif

}  // namespace twin8::fp4
