// Reads a matrix once and writes it in FP8 as q and, transposed, as qt. Either may be null.
#include "tensor_scale.cuh"
#include "tile.cuh"

namespace twin8 {

TWIN8_KERNEL(kThreads)
cast_transpose(const Element* x, u8* q, u8* qt, const float* scale_source, float* scale_out,
               float* amax, View view, ScaleRule rule, TileOrder order) {
  const Tile tile = this_tile(view, order);
  Chunk patch[kPatchRows];
  await_input(rule);
  load_patch(patch, x, view, tile);

  await_scale(rule);
  const RunningAmax running_amax(amax);
  const float scale = tensor_scale(scale_source, rule);
  const Quantizer quantizer(scale, rule.max);
  float peak = 0.0f;
  PatchRow codes[kPatchRows];
  TWIN8_UNROLL
  for (int r = 0; r < kPatchRows; ++r) {
    peak = raise_peak(peak, patch[r]);
    codes[r] = quantize(quantizer, patch[r]);
  }

  const RowWriter rows(q, view, tile);
  const ColumnWriter columns(qt, view, tile);
  BlockPeak& block_peak = shared<BlockPeak>();
  if (q) rows.begin(codes);
  if (qt) columns.begin(codes);
  block_peak.contribute(peak);
  block_barrier();
  if (q) rows.finish();
  if (qt) columns.finish();
  running_amax.raise_to(block_peak);
  publish_scale(scale_out, scale);
}

}  // namespace twin8
