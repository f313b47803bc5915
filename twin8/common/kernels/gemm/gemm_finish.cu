// Adds up the partial sums of a split-K GEMM in a fixed order, and runs the epilogue on them.
#include "../block.cuh"
#include "gemm.cuh"

namespace twin8 {

constexpr int kRun = 4;     // columns per thread
constexpr int kAtOnce = 8;  // splits whose loads are in flight together

// `at` points to this thread's columns in the first split, and splits are `stride` apart.
TWIN8_DEVICE void add_aligned(float (&acc)[kRun], const float* at, i64 stride, int splits) {
  for (; splits > 0; splits -= kAtOnce) {
    Words<kRun> terms[kAtOnce] = {};
    TWIN8_UNROLL
    for (int i = 0; i < kAtOnce; ++i, at += stride) {
      if (i < splits) terms[i] = load_words<kRun>(at);
    }
    TWIN8_UNROLL
    for (int i = 0; i < kAtOnce * kRun; ++i) acc[i % kRun] += from_bits(terms[i / kRun].word[i % kRun]);
  }
}

TWIN8_DEVICE void add_ragged(float (&acc)[kRun], const float* at, i64 stride, int splits, int cols) {
  for (; splits > 0; --splits, at += stride) {
    TWIN8_UNROLL
    for (int c = 0; c < kRun; ++c) acc[c] += load<float>(at + smaller(c, cols - 1));
  }
}

TWIN8_KERNEL(kThreads) gemm_finish(Gemm p) {
  const u64 index = u64(block_index()) * kThreads + thread_index(), runs = ceil_div(p.cols, kRun);
  const int row = index / runs, col = index % runs * kRun;
  await_earlier_kernels();
  start_next_kernel();
  if (row >= p.rows) return;

  ColumnTerms columns[kRun];
  TWIN8_UNROLL
  for (int c = 0; c < kRun; ++c) columns[c] = column_terms(p, col + c);
  const float of_row = row_scale(p, row);
  const float* partials = p.partials + i64(row) * p.cols + col;
  const i64 stride = i64(p.rows) * p.cols;
  float acc[kRun] = {};
  if (p.cols % kRun == 0) {
    add_aligned(acc, partials, stride, p.scheduler.splits);
  } else {
    add_ragged(acc, partials, stride, p.scheduler.splits, p.cols - col);
  }
  write_outputs<kRun>(p, 0, row, col, acc, of_row, columns);
}

}  // namespace twin8
