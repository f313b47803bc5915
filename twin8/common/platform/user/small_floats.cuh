// 16-bit and 8-bit floats as element types, which convert with the routines of twin8's own casts.
// Parameters: TWIN8_FNUZ, and TWIN8_NATIVE_FP8 if the target converts its own FP8 in hardware.
#pragma once

// These two only set the defaults of fp8.cuh. Each type below makes its own choice.
#define ENCODING E4M3
#define NATIVE_FP8 0
#include "../../kernels/fp8.cuh"
#undef ENCODING
#undef NATIVE_FP8

#include "../signature.cuh"

namespace twin8 {

// C++ chains no two conversions of its own accord, so each type also has a constructor from the
// others. `IsSmall` marks them.
template <class Dtype>
class Float16 {
 public:
  using IsSmall = void;

  Float16() = default;
  template <class Other, class = typename Other::IsSmall>
  TWIN8_DEVICE Float16(Other other) : Float16(float(other)) {}
  TWIN8_DEVICE Float16(float value) : bits_(Dtype::rounded(value)) {}
  TWIN8_DEVICE operator float() const { return Dtype::value(bits_, 0); }

 private:
  u16 bits_;
};

// A value is its code's times kScale, which is 2 for a portable format that is stored as FNUZ.
template <class Stored, int kLargest, int kScale = 1>
class Float8 {
 public:
  using IsSmall = void;

  Float8() = default;
  template <class Other, class = typename Other::IsSmall>
  TWIN8_DEVICE Float8(Other other) : Float8(float(other)) {}
  TWIN8_DEVICE Float8(float value) {
    const float scaled = Scaler::of_reciprocal(1.0f / kScale, float(kLargest) / kScale)(value);
    code_ = is_nan(scaled) ? Stored::kNan : code_of(scaled);
  }
  TWIN8_DEVICE operator float() const { return value_of(code_) * kScale; }

 private:
  TWIN8_DEVICE static u32 code_of(float scaled) {
#if TWIN8_NATIVE_FP8
    if constexpr (Stored::kFnuz == TWIN8_FNUZ) {
      return native_fp8x4<Stored::kMantissaBits>({scaled, 0.0f, 0.0f, 0.0f});
    }
#endif
    return software_fp8<Stored>(scaled);
  }

  TWIN8_DEVICE static float value_of(u32 code) {
#if TWIN8_NATIVE_FP8
    if constexpr (Stored::kFnuz == TWIN8_FNUZ) {
      float values[4];
      native_fp8_values<Stored::kMantissaBits>(code, values);
      return values[0];
    }
#endif
    return decode<Stored>(code);
  }

  u8 code_;
};

using ExactE4M3 = Float8<E4M3, 448>;
using ExactE5M2 = Float8<E5M2, 57344>;
using ExactE4M3Fnuz = Float8<E4M3Fnuz, 240>;
using ExactE5M2Fnuz = Float8<E5M2Fnuz, 57344>;
#if TWIN8_FNUZ
using PortableE4M3 = Float8<E4M3Fnuz, 448, 2>;
using PortableE5M2 = Float8<E5M2Fnuz, 57344, 2>;
#else
using PortableE4M3 = ExactE4M3;
using PortableE5M2 = ExactE5M2;
#endif

namespace signature {

TWIN8_NUMBER(Float16<F16>, kFloat)
TWIN8_NUMBER(Float16<BF16>, kBfloat)
TWIN8_NUMBER(ExactE4M3, kE4M3)
TWIN8_NUMBER(ExactE5M2, kE5M2)
TWIN8_NUMBER(ExactE4M3Fnuz, kE4M3Fnuz)
TWIN8_NUMBER(ExactE5M2Fnuz, kE5M2Fnuz)
#if TWIN8_FNUZ
TWIN8_NUMBER(PortableE4M3, kE4M3Fnuz)
TWIN8_NUMBER(PortableE5M2, kE5M2Fnuz)
#endif

}  // namespace signature
}  // namespace twin8
