// Adds up a product's partial sums in a fixed order, and runs the epilogue on them.
#include "block.cuh"
#include "product.cuh"

namespace twin8 {

constexpr int kRun = 4;  // columns a thread

TWIN8_KERNEL(kThreads) gemm_finish(Product p) {
  const u64 index = u64(block_index()) * kThreads + thread_index(), runs = ceil_div(p.cols, kRun);
  const int row = index / runs, col = index % runs * kRun;
  await_earlier_kernels();
  start_next_kernel();
  if (row >= p.rows) return;

  ColumnTerms columns[kRun];
  TWIN8_UNROLL
  for (int c = 0; c < kRun; ++c) columns[c] = column_terms(p, col + c);
  const float of_row = row_scale(p, row);
  float sums[kRun] = {};
  for (i64 split = 0; split < p.splits; ++split) {
    const float* partials = p.partials + (split * p.rows + row) * p.cols;
    TWIN8_UNROLL
    for (int c = 0; c < kRun; ++c) sums[c] += load<float>(partials + smaller(col + c, p.cols - 1));
  }
  write_sums<kRun>(p, 0, row, col, sums, of_row, columns);
}

}  // namespace twin8
