// The tile scheduler of every GEMM kernel: which output tile, and which of its K steps, each piece
// of work covers. ops/gemm/scheduler.py fills it in.
//
// Parameter: PARTIAL, for split-K.
#pragma once

#include "../order.cuh"
#include "row_tiles.cuh"

namespace twin8 {

constexpr int kTileK = 128;  // the K of a scale block, and the most that tensor cores sum accurately

// Parameter: GROUPING. By rows, each run of x's rows has its own w. By K, each run along K has its
// own result, as in the wgrad of such a GEMM. The runs are known only on the device.
enum Grouping { kDense, kByRows, kByK };

constexpr bool kHasSplits = PARTIAL || GROUPING == kByK;

// An output tile, and the K steps of it that one block accumulates.
struct Work {
  int row, col;
  int split;
  int first_step, steps;
  int group, end_row;  // if rows are grouped
};

struct Scheduler {
  TileOrder order;  // of one group, if K is grouped
  int splits, steps_per_split, steps;
  u32 xcds;
  const int* groups;  // a RowTiles, or where each group ends along K

  // With groups, this and work() read memory, and must follow the PDL wait.
  TWIN8_DEVICE u32 count() const {
    if constexpr (GROUPING == kByRows) return row_tiles().count() * order.across;
    return order.count() * splits;
  }

  // A persistent block takes several indices, and any other takes its own.
  TWIN8_DEVICE Work work(u32 index, int tile_rows, int tile_cols) const {
    if constexpr (kHasXcds) index = by_xcd(index);
    if constexpr (GROUPING == kByRows) return work_in_rows(index, tile_rows, tile_cols);
    const int split = kHasSplits ? index / order.count() : 0;
    const TileOrder::Place place = order.place(index - split * order.count());
    return work_at(uniform(place.down * tile_rows), uniform(place.across * tile_cols), uniform(split));
  }

  TWIN8_DEVICE Work work_at(int row, int col, int split) const {
    if constexpr (GROUPING == kByK) return work_in_k(row, col, split);
    const int first_step = split * steps_per_split;
    return {row, col, split, first_step, PARTIAL ? smaller(steps_per_split, steps - first_step) : steps};
  }

  // A group's tiles have neighbouring indices, so they share its weights in L2.
  TWIN8_DEVICE Work work_in_rows(u32 index, int tile_rows, int tile_cols) const {
    const RowGroup group = row_tiles().group_of(index / order.across);
    const TileOrder own = {u32(ceil_div(group.end_row - group.first_row, tile_rows)), order.across, order.panel};
    const TileOrder::Place place = own.place(index - group.first_tile * order.across);
    Work work = work_at(uniform(group.first_row + place.down * tile_rows), uniform(place.across * tile_cols), 0);
    work.group = uniform(group.number);
    work.end_row = uniform(group.end_row);
    return work;
  }

  // A group is like a split that has its own result. It has whole steps, and at least one.
  TWIN8_DEVICE Work work_in_k(int row, int col, int group) const {
    const int start = group ? load<int>(groups + group - 1) : 0;
    const int first_step = uniform(larger(smaller(start / kTileK, steps - 1), 0));
    const int end_step = uniform(smaller(load<int>(groups + group) / kTileK, steps));
    return {row, col, group, first_step, larger(end_step - first_step, 1)};
  }

  TWIN8_DEVICE RowTiles row_tiles() const { return {groups}; }

  // The hardware deals blocks to the XCDs in turn. This gives each XCD one unbroken run of the
  // order instead, so that the tiles which share operands also share an L2.
  TWIN8_DEVICE u32 by_xcd(u32 index) const {
    const u32 xcd = index % xcds;
    return xcd * (count() / xcds) + smaller(xcd, count() % xcds) + index / xcds;
  }
};

}  // namespace twin8
