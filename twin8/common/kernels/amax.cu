// The first pass of a measured scale: each block leaves the largest magnitude that it saw.
// Parameter: CHUNKS, the loads that a thread keeps in flight.
#include "block.cuh"
#include "input.cuh"

namespace twin8 {

TWIN8_KERNEL(kThreads) amax(const Element* x, float* partials, View view, u32 blocks) {
  constexpr int kSpan = kThreads * CHUNKS;
  const u64 row_chunks = (view.cols() + kChunkElements - 1) / kChunkElements;
  const i64 count = view.rows * row_chunks;

  await_earlier_kernels();
  start_next_kernel();

  // Backwards: the producer left the end of x in L2, and the cast will start at its beginning.
  float peak = 0.0f;
  for (i64 span = (count + kSpan - 1) / kSpan - 1 - block_index(); span >= 0; span -= blocks) {
    i64 row[CHUNKS], col[CHUNKS];
    bool whole = true;
    TWIN8_UNROLL
    for (int i = 0; i < CHUNKS; ++i) {
      const u64 index = smaller(span * kSpan + i * kThreads + thread_index(), count - 1);
      row[i] = ROW_DIMS == 0 ? 0 : index / row_chunks;
      col[i] = (index - row[i] * row_chunks) * kChunkElements;
      whole &= col[i] + kChunkElements <= view.cols();
    }
    Chunk chunks[CHUNKS];
    view.load_chunks(chunks, x, row, col, whole);
    TWIN8_UNROLL
    for (int i = 0; i < CHUNKS; ++i) peak = raise_peak(peak, chunks[i]);
  }

  BlockPeak& block_peak = shared<BlockPeak>();
  block_peak.contribute(peak);
  block_barrier();
  if (thread_index() == 0) store(partials + block_index(), block_peak.result());
}

}  // namespace twin8
