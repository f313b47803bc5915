// Attention's keys and values, in tiles of 128 tokens of one head. On every target, their layout in
// global memory is the one that WGMMA expects in shared memory. Parameters: KEY_SIZE, VALUE_SIZE and
// INPUT.
#pragma once

#include "../fp8.cuh"

namespace twin8::tiles {

using Element = INPUT::Bits;

constexpr int kTokens = 128, kRowBytes = 128, kPieceBytes = sizeof(Words<4>);
constexpr int kChunk = kRowBytes / sizeof(Element), kPieceChannels = kPieceBytes / sizeof(Element);
constexpr int kKeyChunks = KEY_SIZE / kChunk;

// The same piece of eight rows lies in different banks.
TWIN8_DEVICE int swizzled(int row, int byte) { return row * kRowBytes + (byte ^ (row & 7) << 4); }

// A matrix with wider rows is cut into chunks, which lie one after another.
template <int kRows, int kBytes>
struct Chunks {
  alignas(kPieceBytes) u8 chunk[(kBytes + kRowBytes - 1) / kRowBytes][kRows * kRowBytes];

  TWIN8_DEVICE const u8* at(int row, int byte) const {
    return chunk[byte / kRowBytes] + swizzled(row, byte % kRowBytes);
  }
  TWIN8_DEVICE u8* at(int row, int byte) { return chunk[byte / kRowBytes] + swizzled(row, byte % kRowBytes); }
};

// Within each 16, this order brings together the four columns that a lane has of an accumulator.
TWIN8_DEVICE int slot_of(int column) { return (column & ~14) | (column & 8) >> 2 | (column & 6) << 1; }
TWIN8_DEVICE int column_in(int slot) { return (slot & ~14) | (slot & 2) << 2 | (slot & 12) >> 1; }

// Rows are tokens, in 16 bits.
using Keys = Chunks<kTokens, KEY_SIZE * sizeof(Element)>;

// Rows are channels, in FP8. Tokens lie in slots, so that a lane's scores are already its operand.
// Channels are permuted within each 32, so that a lane gets eight neighbours in the output.
using Values = Chunks<VALUE_SIZE, kTokens>;

TWIN8_DEVICE int row_of(int channel) { return (channel & ~30) | (channel & 6) << 2 | (channel & 24) >> 2; }

// Four neighbouring channels of one token.
TWIN8_DEVICE u32 value_word(const Values& values, int token, int channel) {
  u32 word = 0;
  TWIN8_UNROLL
  for (int i = 0; i < 4; ++i) word |= u32(load<u8>(values.at(row_of(channel + i), slot_of(token)))) << 8 * i;
  return word;
}

// The values' scales. Nearly always, all of a tile's tokens share one. A token whose key or value
// is not finite has codes of zero and a scale of NaN, which counts as the largest.
struct Scales {
  float of_token[kTokens], largest, least, padding[2];
};

constexpr float kLargestCode = Encoding::kFnuz ? 224.0f : 448.0f;

// The smallest power of two that brings `amax` within the codes, or NaN.
TWIN8_DEVICE float measured_scale(float amax) {
  constexpr u32 kPastSevenQuarters = 0x1FFFFF, kLargestExponent = (Encoding::kFnuz ? 7 : 8) << 23;
  const u32 bits = larger(to_bits(amax), to_bits(0x1p-100f));
  return from_bits(bits >= kInfBits ? kNanBits : ((bits + kPastSevenQuarters) & kInfBits) - kLargestExponent);
}

// It compares magnitudes as integers, where NaN is the largest.
TWIN8_DEVICE float amax_of(const Words<4>& piece) {
  u32 high = 0, low = 0;
  TWIN8_UNROLL
  for (const u32 pair : piece.word) high = larger(high, pair & 0x7FFF0000u), low = larger(low, pair & 0x7FFFu);
  return INPUT::value(larger(high >> 16, low), 0);
}

TWIN8_DEVICE float value_in(const Words<4>& piece, int channel) {
  return INPUT::value(piece.word[channel / 2], channel % 2);
}

}  // namespace twin8::tiles
