// Activations and their derivatives, in forms that neither cancel nor overflow in their tails.
#pragma once

#include "dtypes.cuh"

namespace twin8 {

struct Sigmoid {
  float value, slope;

  TWIN8_DEVICE explicit Sigmoid(float z) {
    const float odds = fast_exp2(-kLog2E * magnitude(z));
    const float high = fast_reciprocal(1.0f + odds), low = odds * high;
    value = z >= 0.0f ? high : low;
    slope = low * high;
  }

  // The derivative of x * sigmoid(z), from x * dz/dx. That may overflow where the slope is zero.
  TWIN8_DEVICE float gated_slope(float x_dz) const {
    return slope == 0.0f ? value : multiply_add(slope, x_dz, value);
  }
};

struct Identity {
  TWIN8_DEVICE static float value(float x) { return x; }
  TWIN8_DEVICE static float slope(float) { return 1.0f; }
};

struct Relu {
  TWIN8_DEVICE static float value(float x) { return x <= 0.0f ? 0.0f : x; }
  TWIN8_DEVICE static float slope(float x) { return x > 0.0f ? 1.0f : value(x); }
};

struct Silu {
  TWIN8_DEVICE static float value(float x) { return x * Sigmoid(x).value; }
  TWIN8_DEVICE static float slope(float x) { return Sigmoid(x).gated_slope(x); }
};

// The tanh form: (1 + tanh(u)) / 2 is sigmoid(2u).
struct Gelu {
  static constexpr float kLinear = 1.5957691216057308f;  // 2 * sqrt(2 / pi)
  static constexpr float kCubic = 1.5957691216057308 * 0.044715;

  TWIN8_DEVICE static Sigmoid gate(float x) {
    return Sigmoid(x * multiply_add(x * x, kCubic, kLinear));
  }
  TWIN8_DEVICE static float value(float x) { return x * gate(x).value; }
  TWIN8_DEVICE static float slope(float x) {
    return gate(x).gated_slope(x * multiply_add(x * x, 3 * kCubic, kLinear));
  }
};

}  // namespace twin8
