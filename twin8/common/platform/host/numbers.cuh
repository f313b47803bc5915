// Small floats by plain arithmetic. This shares nothing with the kernels' own software routine.
#pragma once

namespace twin8::host {

// The code of the small float nearest to a finite `magnitude`, ties to even, as if the exponent
// had no upper limit: the caller decides what an overflow becomes.
inline u32 nearest_code(float magnitude, int mantissa_bits, int bias) {
  const int exponent = magnitude == 0 ? 1 - bias : larger(__builtin_ilogbf(magnitude), 1 - bias);
  const u32 steps = __builtin_nearbyint(__builtin_ldexp(magnitude, mantissa_bits - exponent));
  return (u32(exponent + bias - 1) << mantissa_bits) + steps;
}

// The way back, as if no code were special. Its sign lies above `size_bits` bits.
inline float value_of_code(u32 code, int size_bits, int mantissa_bits, int bias) {
  const int size = code % (1u << size_bits), exponent = size >> mantissa_bits;
  const int steps = size % (1 << mantissa_bits) + (exponent ? 1 << mantissa_bits : 0);
  const float value = __builtin_ldexpf(steps, larger(exponent, 1) - bias - mantissa_bits);
  return code >> size_bits & 1 ? -value : value;
}

inline float flushed(float value) { return __builtin_fabsf(value) < 0x1p-126f ? 0 * value : value; }

struct Half {
  u16 bits;

  Half() = default;
  explicit Half(float value) {
    const float size = __builtin_fabsf(value);
    const u32 code = size != size ? 0x7E00 : size >= 65536 ? 0x7C00 : nearest_code(size, 10, 15);
    bits = code | (__builtin_signbit(value) ? 0x8000 : 0);
  }

  operator float() const {
    if ((bits & 0x7C00) != 0x7C00) return value_of_code(bits, 15, 10, 15);
    return bits & 1023 ? __builtin_nanf("") : bits >> 15 ? -__builtin_inff() : __builtin_inff();
  }
};

// One of the two 16-bit floats in a word.
template <bool kIsBfloat>
float value_in_pair(u32 pair, int half) {
  const u16 bits = pair >> 16 * half;
  if (kIsBfloat) return __builtin_bit_cast(float, u32(bits) << 16);
  return __builtin_bit_cast(Half, bits);
}

// The value of each FP8 code, looked up: an MMA needs hundreds.
template <float (*kValueOf)(u8)>
float looked_up(u8 code) {
  static const struct Table {
    float at[256];
    Table() {
      for (int each = 0; each < 256; ++each) at[each] = kValueOf(each);
    }
  } table;
  return table.at[code];
}

inline u32 byte_of_pair(u32 low, u32 high, u32 index) {
  return (u64(high) << 32 | low) >> 8 * index & 0xFF;
}

// Blocks run one after another, so these need no atomic instruction.
inline void raise_integer(int* address, int value) {
  store(address, larger(load<int>(address), value));
}

inline void add_float(float* address, float value) { store(address, load<float>(address) + value); }

}  // namespace twin8::host
