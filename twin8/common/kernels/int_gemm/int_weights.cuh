// The memory layout of integer weights, and their conversion to MMA operands.
// ops/int_gemm/packing.py writes this layout.
//
// Parameters: BITS; INPUT, the 16-bit type of x; GROUP, the codes that share a scale, or 0 for a
// whole channel; ZEROS, if there are zero points.
#pragma once

#include "../../platform/integers.cuh"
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

  template <class T>
  TWIN8_DEVICE T at(int offset) const {
    return load<T>(reinterpret_cast<const u8*>(this) + offset);
  }
};

// A lane's first channel within its block. Its channels are adjacent, so that its results are too.
TWIN8_DEVICE int own_channel(int strip) { return strip * kSide + kLines * matrix::own_line(0); }

template <class T>
struct OfLines {
  alignas(kLines * sizeof(T)) T at[kLines];
};

// A lane's share of 16 channels of a block.
class Strip {
 public:
  // `block.at<T>(offset)` gives what lies at that byte of a Block.
  template <class Source>
  TWIN8_DEVICE void read(const Source& block, int strip) {
    constexpr int kScalesAt = sizeof(Block::codes);
    constexpr int kZerosAt = kScalesAt + (GROUP ? kGroups * kChannels * sizeof(float) : 0);
    TWIN8_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      const int index = (strip * kPieces + piece) * kWave + thread_index() % kWave;
      codes_[piece] = block.template at<Words<4>>(index * sizeof(Words<4>));
    }
    TWIN8_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      const int index = group * kChannels + own_channel(strip);
      const int scale_at = kScalesAt + index * sizeof(float);
      if constexpr (GROUP != 0) scales_[group] = block.template at<OfLines<float>>(scale_at);
      if constexpr (ZEROS) zeros_[group] = block.template at<OfLines<u8>>(kZerosAt + index);
    }
  }

  // Gives code - zero as the operand of one MMA. These integers are exact in INPUT.
  TWIN8_DEVICE matrix::Pairs unpack(int slice) const {
    matrix::Pairs pairs;
    TWIN8_UNROLL
    for (int i = 0; i < 2 * kLines; ++i) {
      const int line = i % kLines, place = slice * 2 * kLines + i, word = place / kPairsAWord;
      const u32 zero = ZEROS ? zeros_[slice / kGroupSlices].at[line] : 1 << (BITS - 1);
      pairs.at[i / kLines][line] = centred_pair<INPUT::kIsBfloat, BITS, ZEROS>(
          codes_[word / 4].word[word % 4], place % kPairsAWord, zero);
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
