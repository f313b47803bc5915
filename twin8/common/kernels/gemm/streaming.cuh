// The mainloop of the GEMMs whose waves share no weights: those with few rows, and those with
// integer weights. Weights stream from global memory straight into a ring of registers, and only x
// goes through shared memory.
//
// Parameters: TILE_ROWS; RING, the K steps that registers hold, of which all but one are in flight.
#pragma once

#include "loaders.cuh"

namespace twin8 {

// A low tile is all the rows that there are, so each weight is read once.
constexpr Reuse kWeightReuse = TILE_ROWS <= 32 ? Reuse::kNone : Reuse::kLikely;

template <int kElementBytes>
using StreamedX = SharedTile<TILE_ROWS, kTileK * kElementBytes, struct OfX, 2>;

// `w_loader.next(k)` starts to load a step that has k elements, and `multiply(weights, copy)`
// multiplies what that gave by one copy of X.
template <class X, class WeightLoader, class Multiply>
TWIN8_DEVICE void stream(const Gemm& p, const Work& work, WeightLoader w_loader, Multiply multiply) {
  static_assert(RING % 2 == 0, "each turn of the ring starts with the first copy of x");
  TileLoader<X> x_loader(p.x, p.x_pitch, work.row, p.rows, work);
  // Loads end in order, so x is loaded as early as the weights, or waiting for it would drain them.
  typename X::Share x[RING];
  decltype(w_loader.next(0)) w[RING];
  const auto load_into = [&](int slot, int k) {
    x[slot] = x_loader.next(k);
    keep_order();
    w[slot] = w_loader.next(k);
    start_loads();
  };

  TWIN8_UNROLL
  for (int slot = 0; slot < RING - 1; ++slot) load_into(slot, slot == 0 ? k_of_last_step(p, work) : kTileK);
  TWIN8_ROLLED
  for (int left = work.steps; left > 0; left -= RING) {
    TWIN8_UNROLL
    for (int slot = 0; slot < RING; ++slot) {
      X::write(x[slot], slot % 2);
      // An NVIDIA wave has so few scoreboards that a wait may also be for the newest loads. Those
      // therefore start right after the wait for x.
      block_barrier();
      load_into((slot + RING - 1) % RING, kTileK);
      if (slot < left) multiply(w[slot], slot % 2);
    }
  }
}

}  // namespace twin8
