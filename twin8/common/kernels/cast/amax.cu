// The first pass of a measured scale: each block writes the largest magnitude that it has read.
// Parameter: CHUNKS, the loads that a thread keeps in flight.
#include "../block.cuh"
#include "input.cuh"

namespace twin8 {

TWIN8_KERNEL(kThreads)
amax(const Element* x, float* partials, View view, u32 blocks, u32 delayed) {
  const i64 spans = ceil_div(view.chunk_count(), kThreads * CHUNKS);
  await_earlier_kernels();
  start_next_kernel();
  if (delayed && load<float>(partials + blocks) != 0.0f) return;  // see ScaleRule

  // Reads backwards: the previous kernel left the end of x in L2, and the cast will start at the
  // beginning.
  float peak = 0.0f;
  for (i64 span = spans - 1 - block_index(); span >= 0; span -= blocks) {
    i64 row[CHUNKS], col[CHUNKS];
    const bool whole = view.place_chunks<kThreads>(span, row, col);
    Chunk chunks[CHUNKS];
    view.load_chunks(chunks, x, row, col, whole);
    TWIN8_UNROLL
    for (int i = 0; i < CHUNKS; ++i) peak = raise_peak(peak, values_of(chunks[i]));
  }

  peak = across_block<Maximum, void>(peak);
  if (thread_index() == 0) store(partials + block_index(), peak);
}

}  // namespace twin8
