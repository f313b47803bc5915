// A block's size, and its largest magnitude. Parameter: WAVES.
#pragma once

#include "../platform/platform.cuh"

namespace twin8 {

constexpr int kThreads = WAVES * kWave;

// Lives in shared memory. Every thread contributes; after a barrier any may take the result.
// Magnitudes compare as integers, where NaN is the largest and so is never lost.
class BlockPeak {
 public:
  TWIN8_DEVICE void contribute(float peak) {
    const u32 of_wave = wave_max(to_bits(peak));
    if (thread_index() % kWave == 0) store(&of_wave_[thread_index() / kWave], of_wave);
  }

  TWIN8_DEVICE float result() const {
    u32 peak = 0;
    TWIN8_UNROLL
    for (int wave = 0; wave < WAVES; ++wave) peak = larger(peak, load<u32>(&of_wave_[wave]));
    return from_bits(peak);
  }

 private:
  u32 of_wave_[WAVES];
};

}  // namespace twin8
