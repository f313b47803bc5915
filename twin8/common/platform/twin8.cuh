// What twin8 adds to CUDA and HIP for a twin8.Kernel. These names are public and permanent, and
// docs/kernels.md describes them. Nothing in twin8_internal is either.
#pragma once

#include "user/prelude.cuh"

#if defined(__HIPCC_RTC__)
// hipRTC has a global type of this name, which `using namespace twin8` would make ambiguous.
#define half twin8_half
#endif

namespace twin8 {

constexpr int kWave = twin8_internal::kWave;

// Each converts to and from float. The FP8 types are the portable formats, at a scale of 1.
using bf16 = twin8_internal::Float16<twin8_internal::BF16>;
using half = twin8_internal::Float16<twin8_internal::F16>;
using e4m3 = twin8_internal::PortableE4M3;
using e5m2 = twin8_internal::PortableE5M2;

// The value of the lane whose number is this one's XOR `mask`. The whole wave must call these three.
template <class T>
TWIN8_DEVICE T shuffle_xor(T value, int mask) {
  unsigned words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
  TWIN8_UNROLL
  for (unsigned& word : words) word = twin8_internal::shuffle_word(word, mask & (kWave - 1));
  memcpy(&value, words, sizeof(T));
  return value;
}

// Every lane gets the result. Small floats are added as float, and small integers as int.
template <class T>
TWIN8_DEVICE auto wave_sum(T value) {
  auto total = +value;
  TWIN8_UNROLL
  for (int mask = kWave / 2; mask > 0; mask /= 2) total += shuffle_xor(total, mask);
  return total;
}

// NaN if any lane's value is.
template <class T>
TWIN8_DEVICE auto wave_max(T value) {
  auto most = +value;
  TWIN8_UNROLL
  for (int mask = kWave / 2; mask > 0; mask /= 2) {
    const auto other = shuffle_xor(most, mask);
    if (other > most || other != other) most = other;
  }
  return most;
}

}  // namespace twin8
