// The memory layout of integer weights, and their conversion to MMA operands.
// ops/int_gemm/packing.py writes this layout.
//
// Parameters: BITS; INPUT, the 16-bit type of x; GROUP, the codes that share a scale, or 0 for a
// whole channel; ZEROS, if there are zero points; FP4_BLOCK, if the codes are e2m1, of which this
// many share a one-byte scale. Those scales are applied as the codes are converted, and GROUP is 0.
#pragma once

#include "../../platform/fp4.cuh"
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
constexpr int kFp4Block = FP4_BLOCK ? FP4_BLOCK : 32, kFp4Mantissa = kFp4Block == 16 ? 3 : 0;

using Fp4Scales = Words<kBlockK / kFp4Block / 4>;  // of a channel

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
#if FP4_BLOCK
  Fp4Scales fp4_scales[kChannels];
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
    const int fp4_scales_at = kScalesAt + own_channel(strip) * sizeof(Fp4Scales);
    if constexpr (FP4_BLOCK != 0) fp4_scales_ = block.template at<OfLines<Fp4Scales>>(fp4_scales_at);
  }

  // Gives the operand of one MMA: code - zero, or an FP4 code times its scale. Both are exact in INPUT.
  TWIN8_DEVICE matrix::Pairs unpack(int slice) const {
    return converted(slice, [&](u32 word, int place, int line) {
      if constexpr (FP4_BLOCK != 0) {
        const int block = fp4_block(slice);
        return fp4::scaled_pair<INPUT::kIsBfloat, kFp4Mantissa>(word, place, fp4_scales(block, line), block % 4);
      } else {
        const u32 zero = ZEROS ? zeros_[slice / kGroupSlices].at[line] : 1 << (BITS - 1);
        return centred_pair<INPUT::kIsBfloat, BITS, ZEROS>(word, place, zero);
      }
    });
  }

  TWIN8_DEVICE float scale(int group, int line) const { return scales_[group].at[line]; }

  // One of the real values of `unpack`'s pairs, in fp32.
  TWIN8_DEVICE float real(int slice, int half, int line, int element, float of_channel) const {
    if constexpr (FP4_BLOCK != 0) {
      const int block = fp4_block(slice);
      const auto in_fp16 = [](u32 word, int place, int) { return fp4::placed_in_halves(word, place); };
      const matrix::Pairs placed = converted(slice, in_fp16);
      const float of_block = fp4::wide_scale<kFp4Mantissa>(fp4_scales(block, line), block % 4);
      const float code = F16::value(placed.at[half][line], element) * fp4::kHalfShortfall;
      return code * (of_block / fp4::kHalfShortfall * of_channel);
    } else {
      const float factor = GROUP ? scale(slice / kGroupSlices, line) : of_channel;
      return INPUT::value(unpack(slice).at[half][line], element) * factor;
    }
  }

 private:
  // `convert(word, place, line)` gives the pair at that place of a word of codes.
  template <class Convert>
  TWIN8_DEVICE matrix::Pairs converted(int slice, Convert convert) const {
    matrix::Pairs pairs;
    TWIN8_UNROLL
    for (int i = 0; i < 2 * kLines; ++i) {
      const int line = i % kLines, place = slice * 2 * kLines + i, word = place / kPairsAWord;
      pairs.at[i / kLines][line] = convert(codes_[word / 4].word[word % 4], place % kPairsAWord, line);
    }
    return pairs;
  }

  // The first block of a slice. On AMD, two slices span the same 32 columns: see `own_pair`.
  TWIN8_DEVICE static int fp4_block(int slice) { return slice * matrix::kMma16BitK / kSpan * kSpan / kFp4Block; }

  // The word that has that block's scale, with this lane's own in its place.
  TWIN8_DEVICE u32 fp4_scales(int block, int line) const {
    const int later = kSpan > kFp4Block ? matrix::own_pair(0) / kFp4Block : 0;
    return fp4_scales_.at[line].word[block / 4] >> 8 * later;
  }

  static constexpr int kSpan = 2 * matrix::kMma16BitK / kLines;

  Words<4> codes_[kPieces];
  OfLines<float> scales_[kGroups];
  OfLines<u8> zeros_[kGroups];
  OfLines<Fp4Scales> fp4_scales_;
};

}  // namespace twin8::ints
