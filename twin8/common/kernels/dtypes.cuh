// The element types that kernels read and write. `value` takes one from a 32-bit word.
#pragma once

#include "../platform/platform.cuh"

namespace twin8 {

constexpr u32 kSignBit = 0x80000000u, kInfBits = 0x7F800000u, kNanBits = 0x7FC00000u;

TWIN8_DEVICE bool is_nan(float value) { return value != value; }

struct F32 {
  using Bits = u32;
  TWIN8_DEVICE static float value(u32 word, int) { return from_bits(word); }
  TWIN8_DEVICE static Bits rounded(float value) { return to_bits(value); }
};

struct F16 {
  using Bits = u16;
  TWIN8_DEVICE static float value(u32 word, int half) { return half_to_float(word >> 16 * half); }
  TWIN8_DEVICE static Bits rounded(float value) { return float_to_half(value); }
};

struct BF16 {
  using Bits = u16;
  TWIN8_DEVICE static float value(u32 word, int half) {
    return from_bits(half ? word & 0xFFFF0000u : word << 16);
  }
  TWIN8_DEVICE static Bits rounded(float value) {
    const u32 bits = to_bits(value), half_or_just_under = 0x7FFF + (bits >> 16 & 1);
    return (is_nan(value) ? kNanBits : bits + half_or_just_under) >> 16;
  }
};

// FP8 codes, as whole numbers.
struct Byte {
  using Bits = u8;
  TWIN8_DEVICE static u32 value(u32 word, int byte) { return word >> 8 * byte & 0xFF; }
};

}  // namespace twin8
