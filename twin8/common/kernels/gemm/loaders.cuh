// How the shared GEMM kernels load a K step of a tile from global memory into registers.
//
// They walk K backwards. Only the last step can be ragged, and it is then loaded before the
// mainloop, which needs no masks. The steps that it prefetches past its end are empty windows.
#pragma once

#include "../../platform/window.cuh"
#include "../shared_tile.cuh"
#include "gemm.cuh"

namespace twin8 {

// Does the PDL wait, and calls `multiply(p, work)` for the block's tile. With groups, the grid is
// for the most tiles that there could be.
template <class Multiply>
TWIN8_DEVICE void with_own_tile(const Gemm& whole, Multiply multiply) {
  if constexpr (GROUPING != kDense) {
    await_earlier_kernels();
    if (block_index() >= whole.scheduler.count()) return;
  }
  const Work work = whole.scheduler.work(block_index(), TILE_ROWS, TILE_COLS);
  if constexpr (GROUPING == kDense) await_earlier_kernels();
  start_next_kernel();
  multiply(whole.of(work), work);
}

// Gives a window for each of a block's K steps, from its last to its first.
class StepWindows {
 public:
  TWIN8_DEVICE StepWindows(const void* origin, i64 step_bytes, Offset bytes, const Work& work)
      : next_(static_cast<const u8*>(origin) + (work.first_step + work.steps - 1) * step_bytes),
        step_bytes_(step_bytes), bytes_(bytes), left_(work.steps) {}

  TWIN8_DEVICE Window next() {
    const Window window(next_, left_ > 0 ? bytes_ : 0);
    if (--left_ > 0) next_ -= step_bytes_;
    return window;
  }

 private:
  const u8* next_;
  i64 step_bytes_;
  Offset bytes_;
  int left_;
};

// The elements along K in a block's last step.
TWIN8_DEVICE int k_of_last_step(const Gemm& p, const Work& work) {
  return smaller(p.k - (work.first_step + work.steps - 1) * kTileK, kTileK);
}

// Of kRows rows of a matrix. Those that it lacks lie outside the windows.
template <int kRows>
TWIN8_DEVICE StepWindows windows_of_rows(const u8* data, i64 pitch, int first_row, int rows,
                                         int step_bytes, const Work& work) {
  const u32 present = uniform(smaller(rows - first_row, kRows));
  return {data + first_row * pitch, step_bytes, Offset(present * pitch), work};
}

// Loads a thread's share of a SharedTile.
template <class Tile>
class TileLoader {
 public:
  TWIN8_DEVICE TileLoader(const u8* data, i64 pitch, int first_row, int rows, const Work& work)
      : windows_(windows_of_rows<Tile::kTileRows>(data, pitch, first_row, rows, Tile::kBytes, work)),
        pitch_(pitch) {}

  TWIN8_DEVICE Window next_window() { return windows_.next(); }

  // Elements from `k` on are zero.
  TWIN8_DEVICE matrix::Piece piece(const Window& window, int turn, int k = kTileK) const {
    const bool exists = Tile::own_byte() < k * (Tile::kBytes / kTileK);
    return window.piece_or_zero(exists, Tile::own_row(turn) * pitch_ + Tile::own_byte());
  }

  TWIN8_DEVICE typename Tile::Share next(int k = kTileK) {
    const Window window = next_window();
    typename Tile::Share share;
    TWIN8_UNROLL
    for (int turn = 0; turn < Tile::kTurns; ++turn) share.of_turn[turn] = piece(window, turn, k);
    return share;
  }

 private:
  StepWindows windows_;
  Offset pitch_;
};

// Loads the block scales of N of an operand's rows. Without kHasBlocks they are all 1.
template <int N, bool kHasBlocks>
class ScaleLoader {
 public:
  // `row_of(i)` counts from `first_row`. Rows that the operand lacks repeat its last.
  template <class RowOf>
  TWIN8_DEVICE ScaleLoader(const float* scales, const ScaleGrid& grid, int first_row, int rows,
                           const Work& work, RowOf row_of)
      : windows_(scales + grid.offset(first_row, 0), grid.step_stride * sizeof(float), kOutside - 1, work) {
    TWIN8_UNROLL
    for (int i = 0; i < N; ++i) {
      const int row = smaller<int>(first_row + row_of(i), rows - 1);
      offsets_[i] = (grid.offset(row, 0) - grid.offset(first_row, 0)) * sizeof(float);
    }
  }

  TWIN8_DEVICE void next(float (&scales)[N]) {
    const Window window = windows_.next();
    TWIN8_UNROLL
    for (int i = 0; i < N; ++i) scales[i] = kHasBlocks ? window.at<float>(offsets_[i]) : 1.0f;
  }

 private:
  StepWindows windows_;
  Offset offsets_[N];
};

}  // namespace twin8
