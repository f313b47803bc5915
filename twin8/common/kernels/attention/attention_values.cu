// Dequantizes an operand's tiles to 16 bits, for the backward pass. One tile per block.
#include "attention_patches.cuh"

namespace twin8 {
namespace tiles {

using Values = float[Patch::kSlots][Patch::kChannels];

TWIN8_DEVICE void read_by_token(Values& values, const Tile& tile, const Patch& patch) {
  TWIN8_UNROLL
  for (int slot = 0; slot < Patch::kSlots; ++slot) {
    const Words<2> codes = load_words<2>(tile.codes + place_by_token(patch.token(slot), patch.channel));
    float halves[2][4];
    decode_word(codes.word[0], halves[0]);
    decode_word(codes.word[1], halves[1]);
    TWIN8_UNROLL
    for (int c = 0; c < Patch::kChannels; ++c) values[slot][c] = halves[c / 4][c % 4];
  }
}

TWIN8_DEVICE void read_staged(Values& values, const Patch& patch) {
  TWIN8_UNROLL
  for (int c = 0; c < Patch::kChannels; ++c) {
    float column[Patch::kSlots];
    decode_word(load<u32>(staged(place_by_channel(patch.channel + c, patch.slot))), column);
    TWIN8_UNROLL
    for (int slot = 0; slot < Patch::kSlots; ++slot) values[slot][c] = column[slot];
  }
}

}  // namespace tiles

TWIN8_KERNEL(kThreads)
attention_values(const tiles::Tile* all_tiles, const tiles::Terms* terms, tiles::Element* out,
                 tiles::Tensor shape, u32 by_channel) {
  using namespace tiles;
  const u32 count = count_for(shape.tokens);
  const int first = block_index() % count * kTokens;
  const Tile& tile = all_tiles[block_index()];
  await_earlier_kernels();
  start_next_kernel();

  const float scale = load<float>(&terms[block_index()].scale);
  if (by_channel) {
    for_own_pieces([&](int place) { store(staged(place), load_words<4>(tile.codes + place)); });
    block_barrier();
  }
  TWIN8_UNROLL
  for (int turn = 0; turn < Patch::kOfThread; ++turn) {
    const Patch patch = Patch::own(turn);
    Values values;
    by_channel ? read_staged(values, patch) : read_by_token(values, tile, patch);
    TWIN8_UNROLL
    for (int slot = 0; slot < Patch::kSlots; ++slot) {
      const int token = first + patch.token(slot);
      if (token >= shape.tokens) continue;
      store(out + shape.offset(block_index() / count, token) + patch.channel,
            packed<INPUT, Patch::kChannels>([&](int c) { return within_range<INPUT>(values[slot][c] * scale); }));
    }
  }
}

}  // namespace twin8
