// N neighbouring elements of a tensor, which move in the widest instructions that they fill.
#pragma once

#include "dtypes.cuh"

namespace twin8 {

// N is a power of two. The address must be a multiple of the vector's size, or of 16 bytes.
template <class Dtype, int N>
class Vector {
 public:
  using Bits = typename Dtype::Bits;

  TWIN8_DEVICE static Vector at(const Bits* first) {
    Vector vector;
    TWIN8_UNROLL
    for (int p = 0; p < kPieces; ++p) {
      if constexpr (N == 1) {
        vector.pieces_[p].word[0] = load<Bits>(first);
      } else {
        vector.pieces_[p] = load_words<kPieceWords>(first + p * kPieceElements);
      }
    }
    return vector;
  }

  // Rounds the values that `real(i)` gives.
  template <class Real>
  TWIN8_DEVICE static Vector of(Real real) {
    Vector vector;
    TWIN8_UNROLL
    for (int p = 0; p < kPieces; ++p) {
      if constexpr (N == 1) {
        vector.pieces_[p].word[0] = Dtype::rounded(real(0));
      } else {
        vector.pieces_[p] =
            packed<Dtype, kPieceElements>([&](int i) { return real(p * kPieceElements + i); });
      }
    }
    return vector;
  }

  TWIN8_DEVICE float operator[](int i) const {
    const auto& piece = pieces_[i / kPieceElements];
    return Dtype::value(piece.word[i % kPieceElements / kEachWord], i % kEachWord);
  }

  TWIN8_DEVICE void store_at(Bits* first) const {
    TWIN8_UNROLL
    for (int p = 0; p < kPieces; ++p) {
      if constexpr (N == 1) {
        store<Bits>(first, pieces_[p].word[0]);
      } else {
        store(first + p * kPieceElements, pieces_[p]);
      }
    }
  }

 private:
  static constexpr int kEachWord = 4 / sizeof(Bits), kWords = (N + kEachWord - 1) / kEachWord;
  static constexpr int kPieceWords = kWords < 4 ? kWords : 4, kPieces = kWords / kPieceWords;
  static constexpr int kPieceElements = kPieceWords * kEachWord;

  Words<kPieceWords> pieces_[kPieces];
};

}  // namespace twin8
