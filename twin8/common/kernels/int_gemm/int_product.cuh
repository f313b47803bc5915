// What the products with integer weights share. In their `Product`, x has 16-bit elements and no
// scale, w is an array of blocks, and w's scale is null if it has groups.
//
// The weights are the matrix unit's first operand, so that a few rows of x waste little of it.
#pragma once

#include "int_weights.cuh"
#include "../gemm/product.cuh"

namespace twin8::ints {

static_assert(kDepth == kStepDepth && X_BLOCKS && W_BLOCKS == (GROUP != 0));

// The first of the blocks that hold a column, one for each step. Past the edge it repeats the last.
TWIN8_DEVICE const Block* blocks_of(const Product& p, int col) {
  return reinterpret_cast<const Block*>(p.w + smaller(col, p.cols - 1) / kChannels * p.w_pitch);
}

// A lane's neighbouring columns of the result.
class Columns {
 public:
  TWIN8_DEVICE Columns(const Product& p, int first) : p_(p), first_(first) {
    TWIN8_UNROLL
    for (int line = 0; line < kLines && !PARTIAL; ++line) terms_[line] = column_terms(p, first + line);
  }

  template <class SumOfLine>
  TWIN8_DEVICE void write(int split, int row, SumOfLine sum_of) const {
    float sums[kLines];
    TWIN8_UNROLL
    for (int line = 0; line < kLines; ++line) sums[line] = sum_of(line);
    write_sums<kLines>(p_, split, row, first_, sums, 1.0f, terms_);
  }

 private:
  const Product& p_;
  int first_;
  ColumnTerms terms_[kLines];
};

}  // namespace twin8::ints
