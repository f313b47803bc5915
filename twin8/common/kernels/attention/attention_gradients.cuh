// What the backward pass's kernels hand to one another, for each tile of 64 queries of a head.
//
// The first kernel rounds the output's gradient to FP8 and finds each row's terms. The mainloop has a
// block for each tile of keys, which adds its share of q's gradient to sums in fp32. The last kernel
// narrows those.
#pragma once

#include "attention_problem.cuh"

namespace twin8 {

constexpr int kQueries = 64;

using GradientCodes = tiles::Chunks<kQueries, VALUE_SIZE>;

// Each lies in its row's slot.
struct RowTerms {
  float bias[kQueries];  // which turns a score's exponent into its probability's
  // The mean of the probabilities' gradients, weighted by the probabilities. To save registers, its
  // last byte is the exponent of the codes' scale.
  float mean[kQueries];

  TWIN8_DEVICE static float with_scale(float mean, float scale) {
    return from_bits((to_bits(mean) & ~0xFFu) | to_bits(scale) >> 23);
  }

  TWIN8_DEVICE static float scale_in(float mean) { return magnitude(from_bits(to_bits(mean) << 23)); }
};

// For each 16 rows, a chunk of channels lies together, since one of Hopper's waves adds it at once.
struct QuerySums {
  static constexpr int kRows = 16, kGroup = 16;  // a group of channels lies in slots
  static constexpr int kGroups = tiles::kChunk / kGroup;

  struct Patch {
    float of_q[kGroups][kRows][kGroup];
  };

  Patch patches[kQueries / kRows][tiles::kKeyChunks];
  float of_scores[kQueries];  // the sum of a row's score gradients, its sink's included

  TWIN8_DEVICE float* group(int row, int index) {
    return patches[row / kRows][index / kGroups].of_q[index % kGroups][row % kRows];
  }
};

struct Backward {
  Problem problem;
  InputRows of_out;
  GradientCodes* codes;
  RowTerms* terms;
  QuerySums* sums;
};

}  // namespace twin8
