// FP8 codes times their scales, as dense real values.
// Parameters: OUTPUT; CHUNKS, the loads that a thread keeps in flight; ONE_SCALE_A_CHUNK.
#include "block.cuh"
#include "fp8.cuh"
#include "input.cuh"

namespace twin8 {

using Real = OUTPUT::Bits;
using Reals = Words<kChunkElements * sizeof(Real) / 4>;

// Every scaling is a grid of blocks.
struct ScaleGrid {
  u64 block_rows, block_cols;
  i64 row_stride, col_stride;

  TWIN8_DEVICE i64 offset(u64 row, u64 col) const {
    return row / block_rows * row_stride + col / block_cols * col_stride;
  }
};

TWIN8_DEVICE void store_reals(Real* out, const Real (&reals)[kChunkElements], i64 count) {
  if (count >= kChunkElements && u64(out) % sizeof(Reals) == 0) {
    constexpr int kEachWord = 4 / sizeof(Real);
    Reals packed = {};
    TWIN8_UNROLL
    for (int c = 0; c < kChunkElements; ++c) {
      packed.word[c / kEachWord] |= u32(reals[c]) << 16 * (c % kEachWord);
    }
    return store_result(out, packed);
  }
  TWIN8_UNROLL
  for (int c = 0; c < kChunkElements; ++c) {
    if (c < count) store(out + c, reals[c]);
  }
}

TWIN8_KERNEL(kThreads)
dequantize(const u8* q, const float* scales, Real* out, View view, ScaleGrid grid) {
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
    Real reals[kChunkElements];
    TWIN8_UNROLL
    for (int c = 0; c < kChunkElements; ++c) {
      const i64 own = grid.offset(row[n], smaller(col[n] + c, view.cols() - 1));
      const float scale = ONE_SCALE_A_CHUNK ? first_scale[n] : load<float>(scales + own);
      reals[c] = OUTPUT::rounded(decode(Byte::value(chunks[n].word[c / 4], c % 4)) * scale);
    }
    store_reals(out + row[n] * view.cols() + col[n], reals, view.cols() - col[n]);
  }
}

}  // namespace twin8
