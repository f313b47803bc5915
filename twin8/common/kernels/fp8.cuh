// Scaling and rounding to FP8. Parameters: ENCODING, and NATIVE_FP8 if the target converts to
// that encoding in hardware.
#pragma once

#include "../platform/platform.cuh"

namespace twin8 {

template <int kMantissa, int kExponentBias, bool kIsFnuz>
struct Fp8Encoding {
  static constexpr int kMantissaBits = kMantissa;
  static constexpr int kBias = kExponentBias;
  static constexpr bool kFnuz = kIsFnuz;
  static constexpr u32 kNan = kIsFnuz ? 0x80 : 0x7F;
};

using E4M3 = Fp8Encoding<3, 7, false>;
using E5M2 = Fp8Encoding<2, 15, false>;
using E4M3Fnuz = Fp8Encoding<3, 8, true>;
using E5M2Fnuz = Fp8Encoding<2, 16, true>;

using Encoding = ENCODING;

constexpr u32 kSignBit = 0x80000000u;

TWIN8_DEVICE bool is_nan(float value) { return value != value; }

// Rounds a number within the encoding's range to its nearest code, ties to even.
TWIN8_DEVICE u32 software_fp8(float value) {
  constexpr int kDroppedBits = 23 - Encoding::kMantissaBits;
  constexpr u32 kRebias = u32(127 - Encoding::kBias) << 23;
  constexpr u32 kLeastNormal = kRebias + (1u << 23);
  // A float whose last place is worth one FP8 subnormal: adding it rounds to a count of those.
  constexpr u32 kSubnormalCounter = kLeastNormal + (u32(kDroppedBits) << 23);

  const u32 magnitude = to_bits(value) & ~kSignBit;
  const u32 half_or_just_under = (1u << (kDroppedBits - 1)) - 1 + (magnitude >> kDroppedBits & 1);
  const u32 normal = (magnitude - kRebias + half_or_just_under) >> kDroppedBits;
  const u32 subnormal =
      to_bits(from_bits(magnitude) + from_bits(kSubnormalCounter)) - kSubnormalCounter;
  const u32 code = magnitude < kLeastNormal ? subnormal : normal;
  // In FNUZ the place of -0 is taken by NaN.
  if (Encoding::kFnuz && code == 0) return 0;
  return code | (to_bits(value) & kSignBit) >> 24;
}

// Turns real values into the FP8 bytes that stand for them at one scale.
class Quantizer {
 public:
  TWIN8_DEVICE Quantizer(float scale, float max)
      : reciprocal_(1.0f / scale), zero_(from_bits(to_bits(scale) & kSignBit)), max_(max) {}

  // The first value lands in the low byte.
  TWIN8_DEVICE u32 pack(const float (&real)[4]) const {
    float scaled[4];
    TWIN8_UNROLL
    for (int i = 0; i < 4; ++i) scaled[i] = into_range(real[i]);
#if NATIVE_FP8
    const u32 codes = native_fp8x4<Encoding::kMantissaBits>(scaled);
    return kNativeFp8NanIsCanonical ? codes : mark_nans(codes, scaled);
#else
    u32 codes = 0;
    TWIN8_UNROLL
    for (int i = 0; i < 4; ++i) {
      codes |= (is_nan(scaled[i]) ? Encoding::kNan : software_fp8(scaled[i])) << 8 * i;
    }
    return codes;
#endif
  }

 private:
  TWIN8_DEVICE float into_range(float real) const {
    float scaled = real * reciprocal_;
    if constexpr (!(NATIVE_FP8 && kNativeFp8Saturates)) {
      scaled = is_nan(scaled) ? scaled : clamp_number(scaled, max_);
    }
    // Inf * 0 is NaN, so an infinite input becomes NaN while a product that overflowed saturates.
    // The zero has the scale's sign, which keeps the sign of a zero result.
    return multiply_add(real, zero_, scaled);
  }

  TWIN8_DEVICE static u32 mark_nans(u32 codes, const float (&scaled)[4]) {
    TWIN8_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (is_nan(scaled[i])) codes = (codes & ~(0xFFu << 8 * i)) | Encoding::kNan << 8 * i;
    }
    return codes;
  }

  float reciprocal_;
  float zero_;
  float max_;
};

}  // namespace twin8
