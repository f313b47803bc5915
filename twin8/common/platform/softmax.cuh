// What a softmax over the rows of an MMA's accumulator needs beyond the rest of the platform.
#pragma once

#include "matrix.cuh"

namespace twin8 {

// `whole_bytes` rounds four numbers to counts of this step, which must be below 256. A negative
// number gives 0. NaN gives 0xFF on NVIDIA, and 0 on AMD.
constexpr float kByteStep = 0x1p-24f;

#if defined(TWIN8_AMD)
constexpr int kLanesBetweenPieces = matrix::kSide;
TWIN8_DEVICE float larger_number(float a, float b) { return __builtin_fmaxf(a, b); }
TWIN8_DEVICE float fast_log2(float value) { return __builtin_amdgcn_logf(value); }
TWIN8_DEVICE bool any_lane(bool holds) { return __builtin_amdgcn_ballot_w64(holds); }

// Near zero, the difference from 1 would have few correct bits.
TWIN8_DEVICE float fast_tanh(float value) {
  const float far = multiply_add(-2.0f, fast_reciprocal(fast_exp2(value * 2.88539008f) + 1.0f), 1.0f);
  return magnitude(value) < 0x1p-7f ? value : far;
}

// The step is the last place of one half. The clamp costs no instruction of its own.
TWIN8_DEVICE u32 whole_bytes(const float (&values)[4]) {
  const auto count = [&](int i) {
    return to_bits(matrix::unpaired(__builtin_amdgcn_fmed3f(values[i], 0.0f, 1.0f) + 0.5f));
  };
  return pick_bytes<0, 1, 4, 5>(pick_bytes<0, 4, 0, 4>(count(0), count(1)),
                                pick_bytes<0, 4, 0, 4>(count(2), count(3)));
}
#else
constexpr int kLanesBetweenPieces = 1;
TWIN8_DEVICE float larger_number(float a, float b) { return fmaxf(a, b); }
TWIN8_DEVICE float fast_log2(float value) { return __log2f(value); }
TWIN8_DEVICE float fast_tanh(float value) { return ptx::tanh_approx(value); }
TWIN8_DEVICE bool any_lane(bool holds) { return __any_sync(kAllLanes, holds); }

// The step is fp16's least subnormal.
TWIN8_DEVICE u32 whole_bytes(const float (&values)[4]) {
  return pick_bytes<0, 2, 4, 6>(ptx::cvt_relu_f16x2(values[1], values[0]),
                                ptx::cvt_relu_f16x2(values[3], values[2]));
}
#endif

// Over the four lanes that share a line. Like larger_number, it drops NaN.
TWIN8_DEVICE float largest_in_line(float value) {
  // Beside MMAs that read shared memory a shuffle is slow, so none waits for another.
  const auto other = [&](int piece) {
    return from_bits(from_lane_xor(to_bits(value), piece * kLanesBetweenPieces));
  };
  return larger_number(larger_number(value, other(1)), larger_number(other(2), other(3)));
}

}  // namespace twin8
