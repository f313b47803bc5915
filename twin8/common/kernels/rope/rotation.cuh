// The forward pass of one head: the QK-norm and RoPE for q and k, and nothing for v.
#pragma once

#include "head.cuh"

namespace twin8 {

// The whole wave must make one.
class Rotated {
 public:
  TWIN8_DEVICE Rotated(const INPUT::Bits* joined, const Rope& p, const Place& place)
      : x_(joined + place.index * HEAD_DIM),
        cos_(p.cos + p.angles(place)),
        sin_(p.sin + p.angles(place)),
#if NORM
        weight_(p.weight(place)),
        inverse_(inverse_rms(x_, p.eps)),
#endif
        is_value_(place.is_value()) {}

  TWIN8_DEVICE float operator()(int half, int i) const {
    const float turned = half == 0 ? -normed(1, i) : normed(0, i);
    const float rotated = multiply_add(normed(half, i), cos_(half, i), turned * sin_(half, i));
    return is_value_ ? x_(half, i) : rotated;
  }

 private:
  Head<INPUT> x_;
  Head<ANGLE> cos_, sin_;
#if NORM
  Head<WEIGHT> weight_;
  float inverse_;

  TWIN8_DEVICE float normed(int half, int i) const { return x_(half, i) * inverse_ * gain_of(weight_(half, i)); }
#else
  TWIN8_DEVICE float normed(int half, int i) const { return x_(half, i); }
#endif
  bool is_value_;
};

}  // namespace twin8
