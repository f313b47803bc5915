// The shared FP8 GEMM for many rows: one tile per block, with both operands in shared memory.
//
// Three K steps are under way at once. One is multiplied from registers, the next moves from
// registers through shared memory into fragments, and the third is in flight from global memory.
// One buffer of shared memory is enough for that, so two blocks fit on a gfx942 CU.
#include "accumulator.cuh"

namespace twin8 {

using X = SharedTile<TILE_ROWS, kTileK, struct OfX>;
using W = SharedTile<TILE_COLS, kTileK, struct OfW>;

class Mainloop {
 public:
  // Brings the last step into fragments, and starts to load the one before it.
  TWIN8_DEVICE Mainloop(const Gemm& p, const Work& work)
      : x_loader_(p.x, p.x_pitch, work.row, p.rows, work),
        w_loader_(p.w, p.w_pitch, work.col, p.cols, work), scales_loader_(p, work) {
    x_share_ = x_loader_.next(k_of_last_step(p, work));
    w_share_ = w_loader_.next(k_of_last_step(p, work));
    next_scales_ = scales_loader_.next();
    const Windows windows = next_windows();
    TWIN8_UNROLL
    for (int part = 0; part < kAcross; ++part) {
      keep_order();  // as in the loop, whose waits must suit both
      pass_on(part, windows);
    }
    block_barrier();
    x_[0].read<X>(wave_top(), 0);
    TWIN8_UNROLL
    for (int across = 0; across < kAcross; ++across) w_[across].read<W>(wave_left(), across);
  }

  // Goes through the wave's fragments row by row, and moves some data beside each one's MMAs.
  TWIN8_DEVICE void add_step(Accumulator& acc) {
    const StepScales scales = next_scales_.arrived();
    keep_order();
    next_scales_ = scales_loader_.next();
    const Windows windows = next_windows();
    matrix::Accumulator unfinished;
    TWIN8_UNROLL
    for (int i = 0; i < kDown * kAcross; ++i) {
      const int down = i / kAcross, across = i % kAcross;
      move_before(down, across, windows);
      keep_order();
      const matrix::Accumulator sums = acc.start(down, across, x_[down], w_[across]);
      keep_order();
      if (i > 0) acc.finish((i - 1) / kAcross, (i - 1) % kAcross, unfinished, scales);
      unfinished = sums;
      keep_order();
      if (down == kDown - 1) w_[across].read<W>(wave_left(), across);
    }
    acc.finish(kDown - 1, kAcross - 1, unfinished, scales);
  }

 private:
  static_assert(kDown >= 2);

  struct Windows {
    Window x, w;
  };

  TWIN8_DEVICE Windows next_windows() { return {x_loader_.next_window(), w_loader_.next_window()}; }

  // The first rows of fragments read the rest of this step's x. The last but one fills shared
  // memory with the next step, and the last reads that into the registers that fall free.
  TWIN8_DEVICE void move_before(int down, int across, const Windows& windows) {
    if (across == 0 && down < larger(kDown - 2, 1)) {
      x_[down + 1].read<X>(wave_top(), down + 1);
    }
    if (across == kAcross / 2 && down == kDown - 3) x_[kDown - 1].read<X>(wave_top(), kDown - 1);
    if (across == 0 && down >= kDown - 2) block_barrier();
    if (down == kDown - 2) pass_on(across, windows);
    if (down == kDown - 1 && across == 0) x_[0].read<X>(wave_top(), 0);
  }

  // Writes one of kAcross parts of what has been loaded to shared memory, and loads it anew.
  TWIN8_DEVICE void pass_on(int part, const Windows& windows) {
    pass_on<X>(x_share_, x_loader_, windows.x, part);
    pass_on<W>(w_share_, w_loader_, windows.w, part);
  }

  template <class Tile>
  TWIN8_DEVICE static void pass_on(typename Tile::Share& share, const TileLoader<Tile>& loader,
                                   const Window& window, int part) {
    TWIN8_UNROLL
    for (int turn = part; turn < Tile::kTurns; turn += kAcross) {
      Tile::write_turn(share, turn);
      share.of_turn[turn] = loader.piece(window, turn);
    }
  }

  TileLoader<X> x_loader_;
  TileLoader<W> w_loader_;
  StepScalesLoader scales_loader_;
  X::Share x_share_;
  W::Share w_share_;
  LoadedScales next_scales_;
  StepOperand x_[kDown], w_[kAcross];
};

TWIN8_DEVICE void multiply_tile(const Gemm& p, const Work& work) {
  Mainloop mainloop(p, work);
  Accumulator acc;
  TWIN8_ROLLED
  for (int step = 0; step < work.steps; ++step) mainloop.add_step(acc);
  acc.write(p, work);
}

TWIN8_KERNEL(kThreads) gemm(Gemm p) {
  with_own_tile(p, [](const Gemm& own, const Work& work) { multiply_tile(own, work); });
}

}  // namespace twin8
