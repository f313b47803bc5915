// One scale for a whole tensor, and the caller's running amax.
#pragma once

#include "block.cuh"
#include "fp8.cuh"
#include "input.cuh"

namespace twin8 {

struct ScaleRule {
  float max;           // of the format
  float given_factor;  // from the units of a given scale to the encoding's
  u32 partial_count;   // a multiple of 4, or 0 if the scale is given
};

// The amax kernel has waited for x already, so a cast that follows it may load while it finishes.
TWIN8_DEVICE void await_input(const ScaleRule& rule) {
  if (rule.partial_count == 0) await_earlier_kernels();
}

TWIN8_DEVICE void await_scale(const ScaleRule& rule) {
  if (rule.partial_count != 0) await_earlier_kernels();
  start_next_kernel();
}

constexpr u32 kLeastAmaxBits = (127u - 100) << 23;  // 2^-100

// `source` is the given scale, or the partial maxima that the amax kernel left. Each wave reduces
// those for itself, which is cheaper than a barrier or a launch to clear an accumulator.
TWIN8_DEVICE float tensor_scale(const float* source, const ScaleRule& rule) {
  if (rule.partial_count == 0) return load<float>(source) * rule.given_factor;
  u32 amax = kLeastAmaxBits;
  for (u32 first = thread_index() % kWave * 4; first < rule.partial_count; first += kWave * 4) {
    const Words<4> partials = load<Words<4>>(source + first);
    TWIN8_UNROLL
    for (int i = 0; i < 4; ++i) amax = larger(amax, partials.word[i]);
  }
  return from_bits(wave_max(amax)) / rule.max;
}

// The optional fp32 scalar that a cast raises to max|x|. One thread of each block does it.
class RunningAmax {
 public:
  // A NaN that is already there must stay. With its sign set it would lose the integer maximum.
  TWIN8_DEVICE explicit RunningAmax(float* amax)
      : amax_(thread_index() == 0 ? amax : nullptr), before_(amax_ ? load<float>(amax_) : 0.0f) {}

  TWIN8_DEVICE void raise_to(const BlockPeak& peak) const {
    if (amax_ && !is_nan(before_)) atomic_max(reinterpret_cast<int*>(amax_), to_bits(peak.result()));
  }

 private:
  float* amax_;
  float before_;
};

TWIN8_DEVICE void publish_scale(float* scale_out, float scale) {
  if (block_index() == 0 && thread_index() == 0) store(scale_out, scale);
}

using Codes = Words<kChunkElements / 4>;

TWIN8_DEVICE Codes quantize(const Quantizer& quantizer, const Chunk& chunk) {
  Codes codes;
  TWIN8_UNROLL
  for (int i = 0; i < kChunkElements; i += 4) {
    codes.word[i / 4] = quantizer.pack({value_at(chunk, i), value_at(chunk, i + 1),
                                        value_at(chunk, i + 2), value_at(chunk, i + 3)});
  }
  return codes;
}

}  // namespace twin8
