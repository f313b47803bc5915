// Runs ahead of a grouped GEMM. It writes the table of row_tiles.cuh, and zeros the rows of the
// result that are in no group.
//
// Only this kernel reads the user's offsets. A group ends at the largest offset so far, within the
// rows that exist, so no value can take the GEMM out of bounds. Parameter: STORE_BYTES, 2 or 16.
#include "../block.cuh"
#include "row_tiles.cuh"

namespace twin8 {

// By one wave, with a group for each lane at a time. It gives the end of the last group.
TWIN8_DEVICE int list_tiles(const int* offsets, int groups, int rows, int tile_rows, int* table) {
  const int lane = thread_index() % kWave;
  int rows_so_far = 0, tiles_so_far = 0;
  for (int first = 0; first < groups; first += kWave) {
    const int group = first + lane, given = group < groups ? load<int>(offsets + group) : 0;
    const int end = scan_lanes(larger(smaller(given, rows), rows_so_far), [](int a, int b) { return larger(a, b); });
    const int end_before = from_lane(end, lane - 1), start = lane ? end_before : rows_so_far;
    const int tiles = ceil_div(end - start, tile_rows);
    const int end_tile = tiles_so_far + sum_of_lanes_so_far(tiles);
    for (int tile = end_tile - tiles; table && tile < end_tile; ++tile) {
      store(table + 4 * (1 + tile), RowGroup{group, start, end, end_tile - tiles});
    }
    rows_so_far = from_lane(end, kWave - 1);
    tiles_so_far = from_lane(end_tile, kWave - 1);
  }
  if (table && lane == 0) store(table, tiles_so_far);
  return rows_so_far;
}

TWIN8_KERNEL(kThreads)
list_row_tiles(const int* offsets, int* table, u8* out, i64 out_pitch, int groups, int rows, int tile_rows,
               int blocks) {
  const i64 thread = i64(block_index()) * kThreads + thread_index();
  await_earlier_kernels();
  start_next_kernel();
  const int end = list_tiles(offsets, groups, rows, tile_rows, thread < kWave ? table : nullptr);

  const i64 step = i64(blocks) * kThreads * STORE_BYTES;
  for (i64 at = end * out_pitch + thread * STORE_BYTES; at < rows * out_pitch; at += step) {
    STORE_BYTES == 2 ? store<u16>(out + at, 0) : store(out + at, Words<4>{});
  }
}

}  // namespace twin8
