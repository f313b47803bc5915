// The forward pass of one head: the QK-norm and RoPE for q and k, and nothing for v.
#pragma once

#include "head.cuh"

namespace twin8 {

// Calls `use(real)`, where `real(half, i)` gives the results. The whole wave must call it.
template <class Use>
TWIN8_DEVICE void rotate(const INPUT::Bits* joined, const Rope& p, const Place& place, Use use) {
  const Head<INPUT> x(joined + place.index * HEAD_DIM);
  const Head<ANGLE> cos(p.cos + p.angles(place)), sin(p.sin + p.angles(place));
#if NORM
  const Head<WEIGHT> weight(p.weight(place));
  const float inverse = inverse_rms(x, p.eps);
  const auto normed = [&](int half, int i) { return x(half, i) * inverse * gain_of(weight(half, i)); };
#else
  const auto& normed = x;
#endif
  use([&](int half, int i) {
    const float turned = half == 0 ? -normed(1, i) : normed(0, i);
    const float rotated = multiply_add(normed(half, i), cos(half, i), turned * sin(half, i));
    return place.is_value() ? x(half, i) : rotated;
  });
}

}  // namespace twin8
