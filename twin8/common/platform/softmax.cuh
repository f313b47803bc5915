// What a softmax over the rows of an MMA's accumulator needs beyond the rest of the platform.
#pragma once

#include "matrix.cuh"

namespace twin8 {

#if defined(TWIN8_AMD)
constexpr int kLanesBetweenPieces = matrix::kSide;
TWIN8_DEVICE float larger_number(float a, float b) { return __builtin_fmaxf(a, b); }
TWIN8_DEVICE float fast_log2(float value) { return __builtin_amdgcn_logf(value); }
#else
constexpr int kLanesBetweenPieces = 1;
TWIN8_DEVICE float larger_number(float a, float b) { return fmaxf(a, b); }
TWIN8_DEVICE float fast_log2(float value) { return __log2f(value); }
#endif

// Over the four lanes that share a line. Like larger_number, it drops NaN.
TWIN8_DEVICE float largest_in_line(float value) {
  TWIN8_UNROLL
  for (u32 distance = kLanesBetweenPieces; distance < 4 * kLanesBetweenPieces; distance *= 2) {
    value = larger_number(value, from_bits(from_lane_xor(to_bits(value), distance)));
  }
  return value;
}

}  // namespace twin8
