// How a block divides a tile among its threads to convert it. Parameters: INPUT and WAVES.
#pragma once

#include "attention_tiles.cuh"
#include "../block.cuh"

namespace twin8::tiles {

using Element = INPUT::Bits;

// Four tokens by eight channels. That is four loads of 16-bit values, and gives whole words of
// codes both by token and by channel.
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

// A tile of v is transposed through shared memory, swizzled to avoid bank conflicts.
TWIN8_DEVICE u8* staged(int place) { return shared<Tile>().codes + (place ^ (place >> 10 & 7) << 4); }

template <class Use>
TWIN8_DEVICE void for_own_pieces(Use use) {
  TWIN8_UNROLL
  for (int turn = 0; turn < kPieces / kThreads; ++turn) use((turn * kThreads + thread_index()) * kPieceBytes);
}

}  // namespace twin8::tiles
