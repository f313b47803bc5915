// How a block of threads shares a tile while it converts one. Parameters: INPUT and WAVES.
#pragma once

#include "attention_tiles.cuh"
#include "../block.cuh"

namespace twin8::tiles {

using Element = INPUT::Bits;

// Four slots of eight channels: four loads of 16-bit values, and whole words of codes either way.
struct Patch {
  static constexpr int kSlots = 4, kChannels = 8, kAcross = HEAD / kChannels;
  static constexpr int kOfThread = kTokens / kSlots * kAcross / kThreads;

  int slot, channel;

  TWIN8_DEVICE static Patch own(int turn) {
    const int index = turn * kThreads + thread_index();
    return {index / kAcross * kSlots, index % kAcross * kChannels};
  }

  TWIN8_DEVICE int token(int i) const { return token_in(slot + i); }
};

// A tile of v passes through shared memory, where neighbouring patches must not meet in a bank.
TWIN8_DEVICE u8* staged(int place) { return shared<Tile>().codes + (place ^ (place >> 10 & 7) << 4); }

template <class Use>
TWIN8_DEVICE void for_own_pieces(Use use) {
  TWIN8_UNROLL
  for (int turn = 0; turn < kPieces / kThreads; ++turn) use((turn * kThreads + thread_index()) * kPieceBytes);
}

}  // namespace twin8::tiles
