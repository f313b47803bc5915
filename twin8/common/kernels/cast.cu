// Quantizes a tensor that can be seen as one row.
// Parameter: CHUNKS, the loads that a thread keeps in flight.
#include "tensor_scale.cuh"

namespace twin8 {

TWIN8_DEVICE void store_within(u8* q, i64 col, i64 cols, const Codes& codes) {
  if (col + kChunkElements <= cols) return store_result(q + col, codes);
  TWIN8_UNROLL
  for (int i = 0; i < kChunkElements; ++i) {
    if (col + i < cols) store<u8>(q + col + i, codes.word[i / 4] >> 8 * (i % 4));
  }
}

TWIN8_KERNEL(kThreads)
cast(const Element* x, u8* q, const float* scale_source, float* scale_out, float* amax, View view,
     ScaleRule rule) {
  const i64 row[CHUNKS] = {};
  i64 col[CHUNKS];
  TWIN8_UNROLL
  for (int i = 0; i < CHUNKS; ++i) {
    col[i] = ((i64(block_index()) * CHUNKS + i) * kThreads + thread_index()) * kChunkElements;
  }
  // An empty tensor still gets its scale from here.
  const bool empty = view.cols() == 0;
  const bool whole = col[CHUNKS - 1] + kChunkElements <= view.cols();
  Chunk chunks[CHUNKS];
  await_input(rule);
  if (!empty) view.load_chunks(chunks, x, row, col, whole);

  await_scale(rule);
  const RunningAmax running_amax(amax);
  const float scale = tensor_scale(scale_source, rule);
  publish_scale(scale_out, scale);
  if (empty) return;

  const Quantizer quantizer(scale, rule.max);
  float peak = 0.0f;
  TWIN8_UNROLL
  for (int i = 0; i < CHUNKS; ++i) {
    peak = raise_peak(peak, chunks[i]);
    store_within(q, col[i], view.cols(), quantize(quantizer, chunks[i]));
  }

  if (!amax) return;
  BlockPeak& block_peak = shared<BlockPeak>();
  block_peak.contribute(peak);
  block_barrier();
  running_amax.raise_to(block_peak);
}

}  // namespace twin8
