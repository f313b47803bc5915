// What all GEMM kernels share: the problem, its scales and its epilogue.
//
// The result is act(x @ w.T + bias). Its rows (M) are the rows of x, and its columns (N) are the
// rows of w. The mainloop walks K in steps of kTileK.
//
// Parameters: X_BLOCKS and W_BLOCKS, if that operand's scale changes with each K step; ACTIVATION;
// OUTPUT; PARTIAL, for split-K, where the kernel writes fp32 partial sums for gemm_finish.cu;
// RESIDUAL, if the bias is a dense matrix like the result, and there is no activation.
#pragma once

#include "../activation.cuh"
#include "scheduler.cuh"

namespace twin8 {

// Strides count elements, and are 0 where a scale is shared.
struct ScaleGrid {
  i64 row_stride, step_stride;
  i64 row_shift;  // 2^row_shift rows share a scale

  TWIN8_DEVICE i64 offset(int row, int step) const {
    return (row >> row_shift) * row_stride + step * step_stride;
  }
};

enum BiasDtype : int { kNoBias, kBiasF32, kBiasF16, kBiasBF16 };

// From one group's operands to the next's.
struct GroupStrides {
  i64 w, bias;      // in bytes
  i64 w_scale;      // in elements
  int w_rows, w_k;  // that of w again, for TMA, which sees all the groups as one matrix
};

struct Gemm {
  const u8 *x, *w;  // every row starts at a multiple of 16 bytes, and K is such a multiple too
  const float *x_scale, *w_scale;
  const void* bias;
  void* out;        // dense
  float* partials;  // [splits, rows, cols]
  i64 x_pitch, w_pitch, bias_stride;
  ScaleGrid x_grid, w_grid;
  int rows, cols, k;  // M, N and K
  BiasDtype bias_dtype;
  Scheduler scheduler;
  GroupStrides of_group;

  // The dense GEMM that a tile is part of. Its rows still count from the first group's.
  TWIN8_DEVICE decltype(auto) of(const Work& work) const {
    if constexpr (GROUPING == kByRows) {
      Gemm own = *this;
      own.w += work.group * of_group.w;
      own.w_scale += work.group * of_group.w_scale;
      own.bias = static_cast<const u8*>(bias) + work.group * of_group.bias;
      own.rows = work.end_row;
      return own;
    } else {
      return (*this);
    }
  }

  // Past the edges of the result, these two repeat the last row and column.
  TWIN8_DEVICE const float* scale_of_row(int row, int step = 0) const {
    return x_scale + x_grid.offset(smaller(row, rows - 1), step);
  }
  TWIN8_DEVICE const float* scale_of_col(int col, int step = 0) const {
    return w_scale + w_grid.offset(smaller(col, cols - 1), step);
  }
};

// Adds one K step's result to an accumulator. Steps are summed apart and added in fp32, since FP8
// tensor cores drop the low bits of a long sum. The scales are 1 unless they are of blocks.
TWIN8_DEVICE void add_step(float& sum, float of_step, float x_scale, float w_scale) {
  sum = X_BLOCKS || W_BLOCKS ? multiply_add(of_step, x_scale * w_scale, sum) : sum + of_step;
}

// The epilogue's inputs for one column. The one for a row comes from row_scale().
struct ColumnTerms {
  float scale, bias;
};

TWIN8_DEVICE ColumnTerms column_terms(const Gemm& p, int col) {
  const i64 at = smaller(col, p.cols - 1) * p.bias_stride;
  ColumnTerms terms = {W_BLOCKS ? 1.0f : load<float>(p.scale_of_col(col)), 0.0f};
  if (p.bias_dtype == kBiasF32) {
    terms.bias = load<float>(static_cast<const float*>(p.bias) + at);
  } else if (p.bias_dtype != kNoBias) {
    const u16 bits = load<u16>(static_cast<const u16*>(p.bias) + at);
    terms.bias = p.bias_dtype == kBiasF16 ? F16::value(bits, 0) : BF16::value(bits, 0);
  }
  return terms;
}

TWIN8_DEVICE float row_scale(const Gemm& p, int row) {
  return X_BLOCKS ? 1.0f : load<float>(p.scale_of_row(row));
}

// The two scales are multiplied first: the accumulator times one of them may overflow even though
// the result does not.
TWIN8_DEVICE float finished(float sum, float row_scale, const ColumnTerms& column) {
  const float scale = X_BLOCKS ? column.scale : row_scale * column.scale;
  return ACTIVATION::value(multiply_add(sum, scale, column.bias));
}

TWIN8_DEVICE float with_residual(const Gemm& p, float result, int row, int col) {
  if constexpr (!RESIDUAL) return result;
  const i64 at = i64(row) * p.cols + smaller(col, p.cols - 1);
  return result + OUTPUT::value(load<OUTPUT::Bits>(static_cast<const OUTPUT::Bits*>(p.bias) + at), 0);
}

// Runs the epilogue on N neighbouring accumulators of one row, and writes those that are in bounds.
template <int N>
TWIN8_DEVICE void write_outputs(const Gemm& p, int split, int row, int col, const float* acc,
                                float row_scale, const ColumnTerms* columns) {
  if (row >= p.rows) return;
  const i64 at = (i64(split) * p.rows + row) * p.cols + col;
  const auto result = [&](int i) {
    return PARTIAL ? acc[i] : with_residual(p, finished(acc[i], row_scale, columns[i]), row, col + i);
  };
  if constexpr (N == 1) {
    const auto out = static_cast<OUTPUT::Bits*>(PARTIAL ? p.partials : p.out) + at;
    if (col < p.cols) store(out, OUTPUT::rounded(result(0)));
  } else if constexpr (PARTIAL) {
    store_first(reinterpret_cast<u32*>(p.partials) + at, packed<F32, N>(result), p.cols - col);
  } else {
    store_first(static_cast<OUTPUT::Bits*>(p.out) + at, packed<OUTPUT, N>(result), p.cols - col);
  }
}

}  // namespace twin8
