// The tile scheduler of every GEMM kernel: which output tile, and which of its K steps, each piece
// of work covers. ops/gemm/scheduler.py fills it in.
//
// Parameter: PARTIAL, for split-K.
#pragma once

#include "../order.cuh"

namespace twin8 {

// An output tile, and the K steps of it that one block accumulates.
struct Work {
  int row, col;
  int split;
  int first_step, steps;
};

struct Scheduler {
  TileOrder order;
  int splits, steps_per_split, steps;
  u32 xcds;

  TWIN8_DEVICE u32 count() const { return order.count() * splits; }

  // A persistent block takes several indices, and any other takes its own.
  TWIN8_DEVICE Work work(u32 index, int tile_rows, int tile_cols) const {
    if constexpr (kHasXcds) index = by_xcd(index);
    const int split = PARTIAL ? index / order.count() : 0;
    const TileOrder::Place place = order.place(index - split * order.count());
    return work_at(uniform(place.down * tile_rows), uniform(place.across * tile_cols), uniform(split));
  }

  TWIN8_DEVICE Work work_at(int row, int col, int split) const {
    const int first_step = split * steps_per_split;
    return {row, col, split, first_step, PARTIAL ? smaller(steps_per_split, steps - first_step) : steps};
  }

  // The hardware deals blocks to the XCDs in turn. This gives each XCD one unbroken run of the
  // order instead, so that the tiles which share operands also share an L2.
  TWIN8_DEVICE u32 by_xcd(u32 index) const {
    const u32 xcd = index % xcds;
    return xcd * (count() / xcds) + smaller(xcd, count() % xcds) + index / xcds;
  }
};

}  // namespace twin8
