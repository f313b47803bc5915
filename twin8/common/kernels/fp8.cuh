// Scaling and rounding to FP8. Parameters: ENCODING, and NATIVE_FP8 if the target converts to
// that encoding in hardware.
#pragma once

#include "dtypes.cuh"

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

// Rounds a number within the encoding's range to its nearest code, ties to even.
template <class Encoding = ENCODING>
TWIN8_DEVICE u32 software_fp8(float value) {
  constexpr int kDroppedBits = 23 - Encoding::kMantissaBits;
  constexpr u32 kRebias = u32(127 - Encoding::kBias) << 23;
  constexpr u32 kLeastNormal = kRebias + (1u << 23);
  // A float whose last place is worth one FP8 subnormal: adding it rounds to a count of those.
  constexpr u32 kSubnormalCounter = kLeastNormal + (u32(kDroppedBits) << 23);

  const u32 size = to_bits(value) & ~kSignBit;
  const u32 half_or_just_under = (1u << (kDroppedBits - 1)) - 1 + (size >> kDroppedBits & 1);
  const u32 normal = (size - kRebias + half_or_just_under) >> kDroppedBits;
  const u32 subnormal = to_bits(from_bits(size) + from_bits(kSubnormalCounter)) - kSubnormalCounter;
  const u32 code = size < kLeastNormal ? subnormal : normal;
  // In FNUZ the place of -0 is taken by NaN.
  if (Encoding::kFnuz && code == 0) return 0;
  return code | (to_bits(value) & kSignBit) >> 24;
}

TWIN8_DEVICE u32 mark_nans(u32 codes, const float (&scaled)[4]) {
  TWIN8_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (is_nan(scaled[i])) codes = (codes & ~(0xFFu << 8 * i)) | Encoding::kNan << 8 * i;
  }
  return codes;
}

// Rounds what a Scaler gave. The first value lands in the low byte.
TWIN8_DEVICE u32 fp8x4(const float (&scaled)[4]) {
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

// The FP8 bytes of N values, which `scaled(i)` gives.
template <int N, class Scaled>
TWIN8_DEVICE Words<N / 4> encode(Scaled scaled) {
  Words<N / 4> codes;
  TWIN8_UNROLL
  for (int i = 0; i < N; i += 4) {
    codes.word[i / 4] = fp8x4({scaled(i), scaled(i + 1), scaled(i + 2), scaled(i + 3)});
  }
  return codes;
}

// The measured scale of values whose largest magnitude is `peak`. A NaN stays.
TWIN8_DEVICE float scale_of_peak(float peak, float max) {
  return from_bits(larger(to_bits(peak), to_bits(0x1p-100f))) / max;
}

// Brings real values into the encoding's range, at one scale.
class Scaler {
 public:
  Scaler() = default;
  TWIN8_DEVICE Scaler(float scale, float max)
      : reciprocal_(1.0f / scale), zero_(from_bits(to_bits(scale) & kSignBit)), max_(max) {}

  // For a measured scale whose division another thread has done.
  TWIN8_DEVICE static Scaler of_reciprocal(float reciprocal, float max) {
    Scaler scaler;
    scaler.reciprocal_ = reciprocal;
    scaler.zero_ = 0.0f;
    scaler.max_ = max;
    return scaler;
  }

  TWIN8_DEVICE float operator()(float real) const {
    float scaled = real * reciprocal_;
    if constexpr (!(NATIVE_FP8 && kNativeFp8Saturates)) {
      scaled = is_nan(scaled) ? scaled : clamp_number(scaled, max_);
    }
    // Inf * 0 is NaN, so an infinite input becomes NaN while a product that overflowed saturates.
    // The zero has the scale's sign, which keeps the sign of a zero result.
    return multiply_add(real, zero_, scaled);
  }

 private:
  float reciprocal_;
  float zero_;
  float max_;
};

// The real value of a code at scale 1.
template <class Encoding = ENCODING>
TWIN8_DEVICE float decode(u32 code) {
  constexpr bool kHasInf = !Encoding::kFnuz && Encoding::kMantissaBits == 2;
  constexpr u32 kFirstSpecial = kHasInf ? 0x7C : 0x7F;
  const u32 size = code & 0x7F, sign = (code & 0x80) << 24;
  if (kHasInf && size == kFirstSpecial) return from_bits(sign | kInfBits);
  if (Encoding::kFnuz ? code == 0x80 : size >= kFirstSpecial) return from_bits(kNanBits);
  // Shifted into a float's fields, the code has its value under fp32's exponent bias, even if it is
  // subnormal.
  const float rebias = from_bits(u32(127 + 127 - Encoding::kBias) << 23);
  return from_bits(sign | size << (23 - Encoding::kMantissaBits)) * rebias;
}

// The first value is that of the low byte.
TWIN8_DEVICE void decode_word(u32 codes, float (&values)[4]) {
#if NATIVE_FP8
  native_fp8_values<Encoding::kMantissaBits>(codes, values);
#else
  TWIN8_UNROLL
  for (int i = 0; i < 4; ++i) values[i] = decode(Byte::value(codes, i));
#endif
}

}  // namespace twin8
