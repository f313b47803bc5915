// What the GEMMs with integer weights share. In their `Gemm`, x has 16-bit elements and no scale, w
// is an array of `Block`s, and w's scale is null if it has groups.
//
// The weights are the MMA's first operand, so that a small M wastes little of the instruction.
#pragma once

#include "int_weights.cuh"
#include "../gemm/gemm.cuh"

namespace twin8::ints {

static_assert(kBlockK == kTileK && X_BLOCKS && W_BLOCKS == (GROUP != 0));

// The blocks that hold a column, one per K step. A column past N gets those of the last column.
TWIN8_DEVICE const Block* blocks_of(const Gemm& p, int col) {
  return reinterpret_cast<const Block*>(p.w + smaller(col, p.cols - 1) / kChannels * p.w_pitch);
}

// A lane's neighbouring columns of the result.
class Columns {
 public:
  TWIN8_DEVICE Columns(const Gemm& p, int first) : p_(p), first_(first) {
    TWIN8_UNROLL
    for (int line = 0; line < kLines && !PARTIAL; ++line) terms_[line] = column_terms(p, first + line);
  }

  template <class SumOfLine>
  TWIN8_DEVICE void write(int split, int row, SumOfLine sum_of) const {
    float acc[kLines];
    TWIN8_UNROLL
    for (int line = 0; line < kLines; ++line) acc[line] = sum_of(line);
    write_outputs<kLines>(p_, split, row, first_, acc, 1.0f, terms_);
  }

 private:
  const Gemm& p_;
  int first_;
  ColumnTerms terms_[kLines];
};

}  // namespace twin8::ints
