// Quantizes a tensor that can be seen as one row, with one scale.
// Parameter: CHUNKS, the loads that a thread keeps in flight.
#include "scale.cuh"

namespace twin8 {

TWIN8_KERNEL(kThreads)
cast(const Element* x, u8* q, const float* scale_source, float* scale_out, float* amax, View view,
     ScaleRule rule) {
  const i64 row[CHUNKS] = {};
  i64 col[CHUNKS];
  TWIN8_UNROLL
  for (int i = 0; i < CHUNKS; ++i) {
    col[i] = ((i64(block_index()) * CHUNKS + i) * kThreads + thread_index()) * kChunkElements;
  }
  Chunk chunks[CHUNKS];
  await_input(rule);
  view.load_chunks(chunks, x, row, col, col[CHUNKS - 1] + kChunkElements <= view.cols());

  await_scale(rule);
  const RunningAmax running_amax(amax);
  const float scale = tensor_scale(scale_source, rule);
  if (block_index() == 0 && thread_index() == 0) store(scale_out, scale);

  const Scaler scaler(scale, rule.max);
  float peak = 0.0f;
  TWIN8_UNROLL
  for (int i = 0; i < CHUNKS; ++i) {
    const Values values = values_of(chunks[i]);
    peak = raise_peak(peak, values);
    store_first(q + col[i], encode(values, scaler), view.cols() - col[i]);
  }

  if (!amax) return;
  BlockPeak& block_peak = shared<BlockPeak>();
  block_peak.contribute(peak);
  block_barrier();
  running_amax.raise_to(block_peak);
}

}  // namespace twin8
