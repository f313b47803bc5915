// Softmax-weighted sums over a part of the keys, and how such parts are merged. Parameter: HEAD.
#pragma once

#include "../../platform/softmax.cuh"
#include "../block.cuh"
#include "../dtypes.cuh"

namespace twin8 {

constexpr float kLowest = -3e38f;  // the peak of no keys: finite, so that differences are too
constexpr int kQuads = HEAD / 4;

// Each key's weight is 2^(score - peak), and `total` is their sum.
struct alignas(8) Weighting {
  float peak, total;
};

// Four channels of one query.
struct Partial {
  Weighting weighting = {kLowest, 0.0f};
  float sums[4] = {};

  TWIN8_DEVICE void merge(const Partial& other) {
    const float peak = larger_number(weighting.peak, other.weighting.peak);
    const float own = fast_exp2(weighting.peak - peak), its = fast_exp2(other.weighting.peak - peak);
    weighting = {peak, multiply_add(weighting.total, own, other.weighting.total * its)};
    TWIN8_UNROLL
    for (int c = 0; c < 4; ++c) sums[c] = multiply_add(sums[c], own, other.sums[c] * its);
  }
};

// One query's result for a part of the keys, in shared or global memory.
struct alignas(16) StoredPartial {
  float sums[HEAD];
  Weighting weighting;

  TWIN8_DEVICE Partial read(int quad) const {
    const Words<4> words = load_words<4>(sums + 4 * quad);
    Partial partial = {load<Weighting>(&weighting)};
    TWIN8_UNROLL
    for (int c = 0; c < 4; ++c) partial.sums[c] = from_bits(words.word[c]);
    return partial;
  }

  TWIN8_DEVICE void write(const Partial& partial, int quad) {
    store(sums + 4 * quad, packed<F32, 4>([&](int c) { return partial.sums[c]; }));
    if (quad == 0) store(&weighting, partial.weighting);
  }
};

}  // namespace twin8
