// Adds up the column sums that each row of tiles wrote, in a fixed order. Parameter: OUTPUT.
#include "../block.cuh"
#include "../dtypes.cuh"

namespace twin8 {

constexpr int kColumns = 16;  // per block: few, so that even a narrow matrix fills the GPU
constexpr int kLayers = kThreads / kColumns;

struct Layers {
  double sums[kLayers][kColumns];
};

TWIN8_KERNEL(kThreads) sum_columns(const float* partials, OUTPUT::Bits* out, i64 rows, i64 cols) {
  const int layer = thread_index() / kColumns, in_block = thread_index() % kColumns;
  const i64 col = smaller(i64(block_index()) * kColumns + in_block, cols - 1);
  await_earlier_kernels();
  start_next_kernel();

  // In double precision, which costs nothing here and leaves only the tiles' own rounding.
  double sum = 0.0;
  for (i64 row = layer; row < rows; row += kLayers) sum += load<float>(partials + row * cols + col);
  Layers& layers = shared<Layers>();
  store(&layers.sums[layer][in_block], sum);
  block_barrier();

  if (layer != 0) return;
  sum = 0.0;
  TWIN8_UNROLL
  for (const auto& sums : layers.sums) sum += load<double>(&sums[in_block]);
  store(out + col, OUTPUT::rounded(float(sum)));
}

}  // namespace twin8
