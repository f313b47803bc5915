// The memory layout of integer weights, and their conversion to MMA operands.
// ops/int_gemm/packing.py writes this layout.
//
// Parameters: BITS; INPUT, the 16-bit type of x; GROUP, the codes that share a scale, or 0 for a
// whole channel; ZEROS, if there are zero points.
#pragma once

#include "../../platform/matrix.cuh"
#include "../dtypes.cuh"

namespace twin8::ints {

using matrix::kLines;
using matrix::kSide;

constexpr int kBlockK = 128, kStrips = 4, kChannels = kStrips * kSide;  // of a block
constexpr int kSlices = kBlockK / matrix::kMma16BitK;
constexpr int kGroups = GROUP ? kBlockK / GROUP : 1, kGroupSlices = kSlices / kGroups;
constexpr int kPairsAWord = 16 / BITS;
constexpr int kPieces = kSlices * 2 * kLines / kPairsAWord / 4;  // of each lane

// One K step of 64 channels, with its scales and zero points. Codes and zero points are stored with
// 2^(BITS - 1) added.
struct Block {
  Words<4> codes[kStrips][kPieces][kWave];
#if GROUP
  float scales[kGroups][kChannels];
#endif
#if ZEROS
  u8 zeros[kGroups][kChannels];
#endif
};

// A lane's first channel within its block. Its channels are adjacent, so that its results are too.
TWIN8_DEVICE int own_channel(int strip) { return strip * kSide + kLines * matrix::own_line(0); }

template <class T>
struct OfLines {
  alignas(kLines * sizeof(T)) T at[kLines];
};

// A code placed in the low mantissa bits of a float gives that code plus a constant. bf16 has too
// few mantissa bits for an 8-bit code, so there the top bit is converted separately.
constexpr bool kSplitsTopBit = BITS == 8 && INPUT::kIsBfloat;
constexpr u32 kBothHalves = 0x00010001u;

// The codes in the low bits of both halves of a word, as two floats. Unless kSplitsTopBit, they are
// too large by a constant.
TWIN8_DEVICE u32 as_floats(u32 codes) {
  constexpr u32 kUnitSteps = (INPUT::kIsBfloat ? 0x4300 : 0x6400) * kBothHalves;  // 128 or 1024
  if constexpr (!kSplitsTopBit) return and_xor(codes, ((1 << BITS) - 1) * kBothHalves, kUnitSteps);
  constexpr u32 kTopBit = 0x80 * kBothHalves;
  return INPUT::exact_difference(and_xor(codes, kTopBit - kBothHalves, kUnitSteps),
                                 and_xor(codes, kTopBit, kUnitSteps | kTopBit));
}

// A lane's share of 16 channels of a block.
class Strip {
 public:
  TWIN8_DEVICE void read(const Block& block, int strip) {
    TWIN8_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      codes_[piece] = load_words<4>(&block.codes[strip][piece][thread_index() % kWave]);
    }
    TWIN8_UNROLL
    for (int group = 0; group < kGroups; ++group) {
#if GROUP
      scales_[group] = load<OfLines<float>>(&block.scales[group][own_channel(strip)]);
#endif
#if ZEROS
      zeros_[group] = load<OfLines<u8>>(&block.zeros[group][own_channel(strip)]);
#endif
    }
  }

  // Gives code - zero as an MMA operand. These integers are exact in INPUT.
  TWIN8_DEVICE matrix::Pairs unpack(int slice) const {
    matrix::Pairs pairs;
    TWIN8_UNROLL
    for (int i = 0; i < 2 * kLines; ++i) {
      const int line = i % kLines, place = slice * 2 * kLines + i, word = place / kPairsAWord;
      const u32 codes = as_floats(codes_[word / 4].word[word % 4] >> place % kPairsAWord * BITS);
      const u32 zero = ZEROS ? zeros_[slice / kGroupSlices].at[line] : 1 << (BITS - 1);
      pairs.at[i / kLines][line] = kSplitsTopBit && !ZEROS
                                       ? codes
                                       : INPUT::exact_difference(codes, as_floats(zero * kBothHalves));
    }
    return pairs;
  }

  TWIN8_DEVICE float scale(int group, int line) const { return scales_[group].at[line]; }

 private:
  Words<4> codes_[kPieces];
  OfLines<float> scales_[kGroups];
  OfLines<u8> zeros_[kGroups];
};

}  // namespace twin8::ints
