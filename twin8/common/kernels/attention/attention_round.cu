// Rounds q, k and v to tiles of FP8, in one pass. A block of threads makes one tile.
#include "attention_patches.cuh"

namespace twin8 {
namespace tiles {

// Once `history` holds a maximum, the delayed `scale` replaces the measured ones.
struct Operand {
  const Element* real;
  Tile* tiles;
  Terms* terms;
  const float *scale, *history;
};

constexpr float kLargest = Encoding::kFnuz ? 224.0f : 448.0f;

// The smallest power of two that fits the tile. A larger one would round all but tiny values the
// same way, so a token's codes hardly depend on its neighbours. The dequantized values are also
// exact in 16 bits.
TWIN8_DEVICE float measured_scale(float amax) {
  constexpr u32 kPastSevenQuarters = 0x1FFFFF, kLargestExponent = (Encoding::kFnuz ? 7 : 8) << 23;
  const u32 bits = to_bits(Maximum::of(amax, 0x1p-100f));
  return from_bits(bits >= kInfBits ? kNanBits : ((bits + kPastSevenQuarters) & kInfBits) - kLargestExponent);
}

TWIN8_DEVICE float scale_for(const Operand& x, float amax) {
  if (!x.history || !(load<float>(x.history) > 0.0f)) return measured_scale(amax);
  return load<float>(x.scale) * (448.0f / kLargest);
}

using Rows = Words<4>[Patch::kOfThread][Patch::kSlots];

// Compares magnitudes as integers. As floats, the compiler would keep them all in registers.
TWIN8_DEVICE float amax_of(const Rows& rows) {
  u32 high = 0, low = 0;
  TWIN8_UNROLL
  for (int i = 0; i < Patch::kOfThread * Patch::kSlots; ++i) {
    TWIN8_UNROLL
    for (const u32 pair : rows[i / Patch::kSlots][i % Patch::kSlots].word) {
      high = larger(high, pair & 0x7FFF0000u);
      low = larger(low, pair & 0x7FFFu);
    }
  }
  return INPUT::value(larger(high >> 16, low), 0);
}

template <bool kByChannel>
TWIN8_DEVICE void round_tile(const Operand& x, const Tensor& shape, u32 tile) {
  const u32 count = count_for(shape.tokens);
  const int first = tile % count * kTokens;
  const Element* real = x.real + shape.offset(tile / count, first);
  Rows rows;
  TWIN8_UNROLL
  for (int i = 0; i < Patch::kOfThread * Patch::kSlots; ++i) {
    const Patch patch = Patch::own(i / Patch::kSlots);
    const int token = patch.token(i % Patch::kSlots);
    const Element* row = real + token * shape.token_stride + patch.channel;
    rows[i / Patch::kSlots][i % Patch::kSlots] = first + token < shape.tokens ? load_words<4>(row) : Words<4>{};
  }
  const auto value = [&](int turn, int slot, int channel) {
    return INPUT::value(rows[turn][slot].word[channel / 2], channel % 2);
  };

  const float amax = across_block<Maximum, void>(amax_of(rows));
  const float scale = scale_for(x, amax);
  if (thread_index() == 0) store(x.terms + tile, packed<F32, 2>([&](int i) { return i ? amax : scale; }));

  const Scaler scaler(scale, kLargest);
  u8* codes = x.tiles[tile].codes;
  TWIN8_UNROLL
  for (int turn = 0; turn < Patch::kOfThread; ++turn) {
    const Patch patch = Patch::own(turn);
    TWIN8_UNROLL
    for (int i = 0; i < (kByChannel ? Patch::kChannels : Patch::kSlots); ++i) {
      if constexpr (kByChannel) {
        store(staged(place_by_channel(patch.channel + i, patch.slot)),
              encode<Patch::kSlots>([&](int slot) { return scaler(value(turn, slot, i)); }));
      } else {
        store(codes + place_by_token(patch.token(i), patch.channel),
              encode<Patch::kChannels>([&](int c) { return scaler(value(turn, i, c)); }));
      }
    }
  }
  if constexpr (kByChannel) {
    block_barrier();
    for_own_pieces([&](int place) { store(codes + place, load_words<4>(staged(place))); });
  }
}

}  // namespace tiles

TWIN8_KERNEL(kThreads)
attention_round(tiles::Operand q, tiles::Operand k, tiles::Operand v, tiles::Tensor q_shape,
                tiles::Tensor k_shape, tiles::Tensor v_shape, u32 q_tiles, u32 k_tiles) {
  const u32 tile = block_index();
  await_earlier_kernels();
  start_next_kernel();
  if (tile < q_tiles) {
    tiles::round_tile<false>(q, q_shape, tile);
  } else if (tile < q_tiles + k_tiles) {
    tiles::round_tile<false>(k, k_shape, tile - q_tiles);
  } else {
    tiles::round_tile<true>(v, v_shape, tile - q_tiles - k_tiles);
  }
}

}  // namespace twin8
