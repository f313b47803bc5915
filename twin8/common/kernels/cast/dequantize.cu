// FP8 codes times their scales, as dense real values.
// Parameters: OUTPUT; CHUNKS, the loads that a thread keeps in flight; ONE_SCALE_PER_CHUNK.
#include "../block.cuh"
#include "../fp8.cuh"
#include "input.cuh"

namespace twin8 {

// Every scaling is a grid of blocks.
struct ScaleGrid {
  u64 block_rows, block_cols;
  i64 row_stride, col_stride;

  TWIN8_DEVICE i64 offset(u64 row, u64 col) const {
    return row / block_rows * row_stride + col / block_cols * col_stride;
  }
};

TWIN8_KERNEL(kThreads)
dequantize(const u8* q, const float* scales, OUTPUT::Bits* out, View view, ScaleGrid grid) {
  i64 row[CHUNKS], col[CHUNKS];
  const bool whole = view.place_chunks<kThreads>(block_index(), row, col);
  await_earlier_kernels();
  start_next_kernel();
  Chunk chunks[CHUNKS];
  view.load_chunks(chunks, q, row, col, whole);
  float first_scale[CHUNKS];
  TWIN8_UNROLL
  for (int n = 0; n < CHUNKS; ++n) first_scale[n] = load<float>(scales + grid.offset(row[n], col[n]));

  TWIN8_UNROLL
  for (int n = 0; n < CHUNKS; ++n) {
    float values[kChunkWords][4];
    TWIN8_UNROLL
    for (int w = 0; w < kChunkWords; ++w) decode_word(chunks[n].word[w], values[w]);
    const auto reals = packed<OUTPUT, kChunkElements>([&](int c) {
      const i64 own = grid.offset(row[n], smaller(col[n] + c, view.cols() - 1));
      return values[c / 4][c % 4] * (ONE_SCALE_PER_CHUNK ? first_scale[n] : load<float>(scales + own));
    });
    store_first(out + row[n] * view.cols() + col[n], reals, view.cols() - col[n]);
  }
}

}  // namespace twin8
