// Transposes FP8 codes that are already there.
#include "tile.cuh"

namespace twin8 {

TWIN8_KERNEL(kThreads) transpose(const u8* q, u8* qt, View view, i64 qt_pitch, TileOrder order) {
  // Backwards, since the kernel that wrote q left its end in L2.
  const Tile tile = tile_at(order.count() - 1 - block_index(), view, qt_pitch, order);
  await_earlier_kernels();
  start_next_kernel();
  Chunk patch[kPatchRows];
  load_patch(patch, q, view, tile);

  const ColumnWriter columns(qt, tile);
  columns.begin(patch);
  block_barrier();
  columns.finish();
}

}  // namespace twin8
