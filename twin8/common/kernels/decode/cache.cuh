// Reads kSide keys of a KV cache straight into the operands of 16-bit MMAs.
//
// Parameters: HEAD; INPUT, the dtype of the queries; IS_FP8, if the cache holds codes of ENCODING
// with a scale for each key and each value, and not numbers of INPUT.
#pragma once

#include "../../platform/matrix.cuh"
#include "../../platform/window.cuh"
#include "../fp8.cuh"

namespace twin8 {

using matrix::kLines;
using matrix::kRun;
using matrix::kSide;
using matrix::Pairs;

constexpr int kElementBytes = IS_FP8 ? 1 : 2, kRowBytes = HEAD * kElementBytes;
constexpr int kMmas = HEAD / kSide;  // of either GEMM, for kSide keys
constexpr int kOwnKeys = kLines * kRun;  // whose scores a lane has

TWIN8_DEVICE int own_key(int i) { return matrix::own_run(i / kRun) + i % kRun; }

// N neighbouring elements of a row.
template <int N>
class Elements {
 public:
  TWIN8_DEVICE void load_from(const Window& window, Offset offset) {
    TWIN8_UNROLL
    for (int p = 0; p < kPieces; ++p) pieces_[p] = window.at<Piece, Reuse::kNone>(offset + p * sizeof(Piece));
  }

  // Element i of this and element j of another as a pair. FP8 codes are exact in either dtype.
  template <class Dtype>
  TWIN8_DEVICE u32 paired(int i, const Elements& other, int j) const {
    if constexpr (!IS_FP8) {
      const u32 low = word(i / 2), high = other.word(j / 2);
      if (i % 2 != j % 2) return low;  // they are neighbours already
      return i % 2 ? pick_bytes<2, 3, 6, 7>(low, high) : pick_bytes<0, 1, 4, 5>(low, high);
    }
    const float low = decoded(i), high = other.decoded(j);
    return Dtype::kIsBfloat ? pick_bytes<2, 3, 6, 7>(to_bits(low), to_bits(high)) : Dtype::pair(low, high);
  }

 private:
  static constexpr int kWords = N * kElementBytes / 4, kPieceWords = kWords < 4 ? kWords : 4;
  static constexpr int kPieces = kWords / kPieceWords;
  using Piece = Words<kPieceWords>;

  TWIN8_DEVICE u32 word(int i) const { return pieces_[i / kPieceWords].word[i % kPieceWords]; }

  TWIN8_DEVICE float decoded(int i) const {
    float values[4];
    decode_word(word(i / 4), values);
    return values[i % 4];
  }

  Piece pieces_[kPieces];
};

// The second operand of q @ k.T. A lane has 16 bytes of each slice of its lines.
class Keys {
 public:
  // The first of a lane's four channels in one MMA. Queries take the same order.
  TWIN8_DEVICE static int own_channel(int mma) {
    return (mma / kOfSlice * 4 + matrix::own_piece()) * kOfPiece + mma % kOfSlice * 4;
  }

  TWIN8_DEVICE void load_from(const Window& window) {
    TWIN8_UNROLL
    for (int i = 0; i < kLines * kSlices; ++i) {
      const int line = i / kSlices, slice = i % kSlices;
      const int byte = own_channel(slice * kOfSlice) * kElementBytes;
      pieces_[line][slice].load_from(window, matrix::own_line(line) * kRowBytes + byte);
    }
  }

  TWIN8_DEVICE Pairs operand(int mma) const {
    Pairs pairs;
    TWIN8_UNROLL
    for (int i = 0; i < 2 * kLines; ++i) {
      const auto& piece = pieces_[i / 2][mma / kOfSlice];
      const int first = mma % kOfSlice * 4 + i % 2 * 2;
      pairs.at[i % 2][i / 2] = piece.paired<INPUT>(first, piece, first + 1);
    }
    return pairs;
  }

 private:
  static constexpr int kOfPiece = sizeof(matrix::Piece) / kElementBytes;  // elements
  static constexpr int kOfSlice = kOfPiece / 4, kSlices = kMmas / kOfSlice;  // MMAs, and slices

  Elements<kOfPiece> pieces_[kLines][kSlices];
};

// The second operand of the GEMM with the values, which sums over keys. A lane has its own keys, and
// of those kMmas neighbouring channels for each of its lines. Each MMA takes one of these channels.
class Values {
 public:
  TWIN8_DEVICE void load_from(const Window& window) {
    TWIN8_UNROLL
    for (int i = 0; i < kOwnKeys * kLines; ++i) {
      const int key = i / kLines, byte = matrix::own_line(i % kLines) * kMmas * kElementBytes;
      channels_[i % kLines][key].load_from(window, own_key(key) * kRowBytes + byte);
    }
  }

  template <class Dtype>
  TWIN8_DEVICE Pairs operand(int mma) const {
    Pairs pairs;
    TWIN8_UNROLL
    for (int i = 0; i < 2 * kLines; ++i) {
      const auto* two_keys = channels_[i / 2] + i % 2 * 2;
      pairs.at[i % 2][i / 2] = two_keys[0].template paired<Dtype>(mma, two_keys[1], mma);
    }
    return pairs;
  }

 private:
  Elements<kMmas> channels_[kLines][kOwnKeys];
};

// The scales of kSide keys or values, one in each lane.
class Scales {
 public:
  TWIN8_DEVICE void load_from(const Window& window) {
    if constexpr (IS_FP8) own_ = window.at<u32>(thread_index() % kSide * sizeof(float));
  }

  TWIN8_DEVICE float of_key(int i) const { return IS_FP8 ? from_bits(from_lane(own_, own_key(i))) : 1.0f; }

 private:
  u32 own_;
};

}  // namespace twin8
