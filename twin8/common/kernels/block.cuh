// A block's size, and maxima and sums across its threads. Parameter: WAVES.
#pragma once

#include "../platform/platform.cuh"

namespace twin8 {

constexpr int kThreads = WAVES * kWave;

// The maximum of magnitudes. They compare as integers, where NaN is the largest and is never lost.
struct Maximum {
  TWIN8_DEVICE static float of(float a, float b) {
    return from_bits(larger(to_bits(a), to_bits(b)));
  }
};

struct Sum {
  TWIN8_DEVICE static float of(float a, float b) { return a + b; }
};

// Reduces over every `kStep`th lane of each aligned group of kLanes. Every lane gets its result.
template <class Total, int kLanes, int kStep = 1>
TWIN8_DEVICE float across_lanes(float value) {
  TWIN8_UNROLL
  for (int distance = kStep; distance < kLanes; distance *= 2) {
    value = Total::of(value, from_bits(from_lane_xor(to_bits(value), distance)));
  }
  return value;
}

template <>
TWIN8_DEVICE float across_lanes<Maximum, kWave, 1>(float value) {
  return from_bits(wave_max(to_bits(value)));
}

// An inclusive scan: each lane gets the total of its own value and those of the lanes before it.
template <class Combine>
TWIN8_DEVICE int scan_lanes(int value, Combine combine) {
  const int lane = thread_index() % kWave;
  TWIN8_UNROLL
  for (int distance = 1; distance < kWave; distance *= 2) {
    const int earlier = from_lane(value, lane - distance);
    value = lane >= distance ? combine(earlier, value) : value;
  }
  return value;
}

TWIN8_DEVICE int sum_of_lanes_so_far(int value) {
  return scan_lanes(value, [](int a, int b) { return a + b; });
}

// Lives in shared memory, one for each Use. Every thread contributes; after a barrier any may take
// the result.
template <class Total, class Use = void>
class BlockTotal {
 public:
  TWIN8_DEVICE void contribute(float value) {
    const float of_wave = across_lanes<Total, kWave>(value);
    if (thread_index() % kWave == 0) store(&of_wave_[thread_index() / kWave], of_wave);
  }

  TWIN8_DEVICE float result() const {
    float total = 0.0f;
    TWIN8_UNROLL
    for (int wave = 0; wave < WAVES; ++wave) total = Total::of(total, load<float>(&of_wave_[wave]));
    return total;
  }

  // The same in fewer instructions, but a whole wave must call it.
  TWIN8_DEVICE float result_for_wave() const {
    if constexpr (WAVES <= 8) return result();
    const int lane = thread_index() % kWave;
    return across_lanes<Total, kWave>(lane < WAVES ? load<float>(&of_wave_[lane]) : 0.0f);
  }

 private:
  float of_wave_[WAVES];
};

using BlockPeak = BlockTotal<Maximum>;

// Every thread gets the result. It contains a block barrier.
template <class Total, class Use>
TWIN8_DEVICE float across_block(float value) {
  auto& total = shared<BlockTotal<Total, Use>>();
  total.contribute(value);
  block_barrier();
  return total.result_for_wave();
}

}  // namespace twin8
