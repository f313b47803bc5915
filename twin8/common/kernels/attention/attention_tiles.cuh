// Attention's operands in FP8: tiles of 128 tokens of one head, each with one scale. On every
// target, their layout in global memory is the one that WGMMA expects in shared memory. Parameter:
// HEAD.
//
// Rows of q and k are tokens. Rows of v are channels, and its tokens are permuted within each 16,
// so that a lane's accumulators from q @ k.T are already its operand for the GEMM with v.
#pragma once

#include "../fp8.cuh"

namespace twin8::tiles {

constexpr int kTokens = 128;
constexpr int kPieceBytes = sizeof(Words<4>), kPieces = kTokens * HEAD / kPieceBytes;

struct Tile {
  alignas(kPieceBytes) u8 codes[kTokens * HEAD];
};

struct Terms {
  float scale, amax;
};

// Swizzles so that the same piece of eight rows lies in different banks.
template <int kRowBytes>
TWIN8_DEVICE int swizzled(int row, int byte) {
  const int place = row * kRowBytes + byte;
  return place ^ (place >> 7 & (kRowBytes / kPieceBytes - 1)) << 4;
}

TWIN8_DEVICE int place_by_token(int token, int channel) { return swizzled<HEAD>(token, channel); }
TWIN8_DEVICE int place_by_channel(int channel, int slot) { return swizzled<kTokens>(channel, slot); }

// The token in one of the slots of a row of v.
TWIN8_DEVICE int token_in(int slot) { return (slot & ~14) | (slot & 2) << 2 | (slot & 12) >> 1; }

TWIN8_DEVICE int count_for(int tokens) { return (tokens + kTokens - 1) / kTokens; }

// The largest values of a 16-bit dtype round up in FP8, and must not come back as Inf.
template <class Dtype>
TWIN8_DEVICE float within_range(float value) {
  if constexpr (sizeof(typename Dtype::Bits) == 2) {
    if (!is_nan(value)) return clamp_number(value, Dtype::kIsBfloat ? 0x1.FEp127f : 65504.0f);
  }
  return value;
}

// A 16-bit or 32-bit tensor of [batch, heads, tokens, HEAD], whose rows are aligned and dense.
struct Tensor {
  i64 batch_stride, head_stride, token_stride;
  int heads, tokens;

  // `head` runs over batch * heads.
  TWIN8_DEVICE i64 offset(u32 head, int token) const {
    return head / heads * batch_stride + head % heads * head_stride + token * token_stride;
  }
};

}  // namespace twin8::tiles
