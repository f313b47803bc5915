// An MMA operand on its way through shared memory: each thread writes a few 16-byte pieces of the
// tile, and each wave reads the fragments that it multiplies.
#pragma once

#include "../platform/matrix.cuh"
#include "block.cuh"

namespace twin8 {

// One phase of a read takes the same piece of eight rows (ldmatrix), four pieces of two rows
// (NVIDIA's plain loads), or one piece of four rows and the next piece of the next four (gfx942).
// An XOR with this spreads each of those over all banks.
TWIN8_DEVICE int piece_swizzle(int row) { return (row & 1) << 2 | (row >> 1 & 3); }

// `Name` tells two tiles of one shape apart. With two copies, one is written while the other is read.
template <int kRows, int kRowBytes, class Name, int kCopies = 1>
class SharedTile {
  using Piece = matrix::Piece;
  static constexpr int kRowPieces = kRowBytes / sizeof(Piece), kRowsATurn = kThreads / kRowPieces;

 public:
  static constexpr int kTileRows = kRows, kBytes = kRowBytes, kSlices = kRowBytes / matrix::kSliceBytes;
  // A tile too small to give each thread a piece has spare rows, which are never read.
  static constexpr int kTurns = (kRows + kRowsATurn - 1) / kRowsATurn;

  // A thread's pieces, in registers.
  struct Share {
    Piece of_turn[kTurns];
  };

  TWIN8_DEVICE static int own_row(int turn) { return turn * kRowsATurn + thread_index() / kRowPieces; }
  TWIN8_DEVICE static int own_byte() { return thread_index() % kRowPieces * sizeof(Piece); }

  TWIN8_DEVICE static void write_turn(const Share& share, int turn, int copy = 0) {
    store(place(copy, turn * kRowsATurn, own_row(0), thread_index() % kRowPieces), share.of_turn[turn]);
  }

  TWIN8_DEVICE static void write(const Share& share, int copy = 0) {
    TWIN8_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) write_turn(share, turn, copy);
  }

  // One slice of a fragment. Fragments count from `first_row`, which may differ between waves, so
  // that all of a wave's addresses are two registers plus constants.
  template <int kElementBytes = 1>
  TWIN8_DEVICE static matrix::Operand read(int first_row, int fragment, int slice, int copy = 0) {
    const int constant = fragment * matrix::kSide * kRowBytes + slice / 2 * 2 * matrix::kSliceBytes;
    return matrix::read_operand<kElementBytes>([&](int row, int piece) {
      return place(copy, first_row, row, slice % 2 * 4 + piece) + constant;
    });
  }

 private:
  static_assert(kRowsATurn % 8 == 0, "the swizzle repeats every eight rows");

  struct Storage {
    alignas(Piece) u8 rows[kCopies][kTurns * kRowsATurn][kRowBytes];
  };

  TWIN8_DEVICE static u8* place(int copy, int first_row, int row, int piece) {
    const int swizzle = piece_swizzle(row) % kRowPieces;
    const u32 own = row * kRowBytes + (piece ^ swizzle) * sizeof(Piece);
    return shared<Storage>().rows[copy][first_row] + own;
  }
};

}  // namespace twin8
