// The element types that kernels read and write. `value` takes one from a 32-bit word.
#pragma once

#include "../platform/platform.cuh"

namespace twin8 {

constexpr u32 kSignBit = 0x80000000u, kInfBits = 0x7F800000u, kNanBits = 0x7FC00000u;
constexpr float kLog2E = 1.44269504f;

TWIN8_DEVICE bool is_nan(float value) { return value != value; }
TWIN8_DEVICE float minus_infinity() { return from_bits(kSignBit | kInfBits); }

struct F32 {
  using Bits = u32;
  TWIN8_DEVICE static float value(u32 word, int) { return from_bits(word); }
  TWIN8_DEVICE static Bits rounded(float value) { return to_bits(value); }
};

struct F16 {
  using Bits = u16;
  static constexpr bool kIsBfloat = false;
  TWIN8_DEVICE static float value(u32 word, int half) { return half_to_float(word >> 16 * half); }
  TWIN8_DEVICE static Bits rounded(float value) { return pair(value, 0.0f); }
  TWIN8_DEVICE static u32 pair(float low, float high) { return floats_to_halves(low, high); }
};

struct BF16 {
  using Bits = u16;
  static constexpr bool kIsBfloat = true;
  TWIN8_DEVICE static float value(u32 word, int half) {
    return from_bits(half ? word & 0xFFFF0000u : word << 16);
  }
  TWIN8_DEVICE static Bits rounded(float value) { return pair(value, 0.0f); }
  TWIN8_DEVICE static u32 pair(float low, float high) { return floats_to_bfloats(low, high); }
};

// N values, which `real(i)` gives, rounded and packed as they lie in memory.
template <class Dtype, int N, class Real>
TWIN8_DEVICE auto packed(Real real) {
  Words<N * sizeof(typename Dtype::Bits) / 4> words;
  TWIN8_UNROLL
  for (int i = 0; i < N; i += 2) {
    if constexpr (sizeof(typename Dtype::Bits) == 2) {
      words.word[i / 2] = Dtype::pair(real(i), real(i + 1));
    } else {
      words.word[i] = to_bits(real(i));
      words.word[i + 1] = to_bits(real(i + 1));
    }
  }
  return words;
}

// FP8 codes, as whole numbers.
struct Byte {
  using Bits = u8;
  TWIN8_DEVICE static u32 value(u32 word, int byte) { return word >> 8 * byte & 0xFF; }
};

// Writes the first `count` of the packed elements, or all if there are no more, to any address.
template <class Bits, int N>
TWIN8_DEVICE void store_first(Bits* out, const Words<N>& elements, i64 count) {
  constexpr int kEachWord = 4 / sizeof(Bits);
  if (count >= N * kEachWord && u64(out) % sizeof(elements) == 0) return store_result(out, elements);
  TWIN8_UNROLL
  for (int i = 0; i < N * kEachWord; ++i) {
    const u32 word = elements.word[i / kEachWord];
    if (i < count) store<Bits>(out + i, word >> 32 / kEachWord * (i % kEachWord));
  }
}

}  // namespace twin8
