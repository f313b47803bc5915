// Where a scale comes from, and the caller's running amax.
#pragma once

#include "../block.cuh"
#include "../fp8.cuh"
#include "input.cuh"

namespace twin8 {

struct ScaleRule {
  float max;           // of the format
  float given_factor;  // from the units of a given scale to the encoding's
  u32 partial_count;   // of a tensor's measured maxima: a multiple of 4, or 0 if its scale is given
  u32 follows;         // the previous kernel is part of the same call
  u32 delayed;         // after the maxima comes a scale that replaces them, unless it is zero
};

// The PDL wait. If the previous kernel is part of the same call, it has already waited for the
// input, so this kernel may load the input at once and wait only before it reads the scale.
TWIN8_DEVICE void await_input(const ScaleRule& rule) {
  if (!rule.follows) await_earlier_kernels();
}

TWIN8_DEVICE void await_scale(const ScaleRule& rule) {
  if (rule.follows) await_earlier_kernels();
  start_next_kernel();
}

TWIN8_DEVICE float measured_scale(float peak, const ScaleRule& rule) {
  return scale_of_peak(peak, rule.max);
}

TWIN8_DEVICE float delayed_scale(const float* partials, const ScaleRule& rule) {
  return rule.delayed ? load<float>(partials + rule.partial_count) : 0.0f;
}

// `source` is the given scale, or the partial maxima of a first pass. Each wave reduces those for
// itself, which is cheaper than a barrier or a launch.
TWIN8_DEVICE float tensor_scale(const float* source, const ScaleRule& rule) {
  if (rule.partial_count == 0) return load<float>(source) * rule.given_factor;
  if (const float scale = delayed_scale(source, rule)) return scale * rule.given_factor;
  u32 peak = 0;
  for (u32 first = thread_index() % kWave * 4; first < rule.partial_count; first += kWave * 4) {
    const Words<4> partials = load<Words<4>>(source + first);
    TWIN8_UNROLL
    for (int i = 0; i < 4; ++i) peak = larger(peak, partials.word[i]);
  }
  return measured_scale(from_bits(wave_max(peak)), rule);
}

// A maximum has no rounding, so the order in which blocks arrive changes nothing.
TWIN8_DEVICE void raise_in_memory(float* address, float peak) {
  atomic_max(reinterpret_cast<int*>(address), to_bits(peak));
}

// Updates one of a tensor's partial maxima, which start at zero. It contains a block barrier.
TWIN8_DEVICE void raise_partial(float* partials, float peak, const ScaleRule& rule) {
  peak = across_block<Maximum, void>(peak);
  if (thread_index() == 0) raise_in_memory(partials + block_index() % rule.partial_count, peak);
}

// The optional fp32 scalar that a cast raises to max|x|. One thread of each block does it.
class RunningAmax {
 public:
  // A NaN that is already there must stay. With its sign set it would lose the integer maximum.
  TWIN8_DEVICE explicit RunningAmax(float* amax)
      : amax_(thread_index() == 0 ? amax : nullptr), before_(amax_ ? load<float>(amax_) : 0.0f) {}

  TWIN8_DEVICE void raise_to(const BlockPeak& peak) const {
    if (amax_ && !is_nan(before_)) raise_in_memory(amax_, peak.result());
  }

 private:
  float* amax_;
  float before_;
};

using Codes = Words<kChunkElements / 4>;

TWIN8_DEVICE Codes encode(const Values& values, const Scaler& scaler) {
  return encode<kChunkElements>([&](int i) { return scaler(values.at[i]); });
}

}  // namespace twin8
