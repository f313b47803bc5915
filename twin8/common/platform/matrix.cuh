// A wave's MMA or MFMA, in one form for both vendors: a square accumulator from kSide rows of x
// and of w. In FP8 it needs sm_89, gfx942 or later.
//
// An operand is one slice of those rows, of which a lane holds 16 bytes in each of its kLines rows.
// The instructions would order a row's bytes otherwise, but a sum does not care as long as both
// operands agree. Of the accumulator it holds kLines runs of kRun columns, in each of those rows.
#pragma once

#include "platform.cuh"

namespace twin8::matrix {

constexpr int kSide = 16, kSliceBytes = 64;
constexpr int kLines = 64 / kWave, kRun = kSide / kLines / 4;

// The operand of one 16-bit MMA, of which a lane holds two pairs of each line.
constexpr int kMma16BitK = 16;

struct Pairs {
  u32 at[2][kLines];  // half, line
};

using Piece = Words<4>;

struct Operand {
  Piece of_line[kLines];

  // A slice of 16-bit numbers is two MMAs deep.
  TWIN8_DEVICE Pairs pairs(int mma) const {
    Pairs pairs;
    TWIN8_UNROLL
    for (int i = 0; i < 2 * kLines; ++i) pairs.at[i % 2][i / 2] = of_line[i / 2].word[2 * mma + i % 2];
    return pairs;
  }
};

struct Accumulator {
  float at[kLines][kLines][kRun];  // line, run, column
};

#if defined(TWIN8_AMD)

TWIN8_DEVICE int own_line(int) { return thread_index() % kSide; }
TWIN8_DEVICE int own_piece() { return thread_index() % kWave / kSide; }

// Where along a slice of 16-bit numbers one of a lane's four words starts.
TWIN8_DEVICE int own_pair(int word) { return 8 * own_piece() + 2 * word; }

// From shared memory, where `place(row, piece)` gives the address of one of the slice's pieces.
template <int kElementBytes, class Place>
TWIN8_DEVICE Operand read_operand(Place place) {
  return {load_words<4>(place(own_line(0), own_piece()))};
}

// Marks a result of arithmetic in a mainloop. The compiler would pair it with another in a packed
// instruction, which needs moves and does not overlap with MFMAs.
TWIN8_DEVICE float unpaired(float value) { return in_one_register(value); }

// Whether an FP8 MMA keeps all of an accumulator's bits.
constexpr bool kFp8SumsInFp32 = true;

typedef float Floats4 __attribute__((vector_size(16)));

template <int kMantissaOfA, int kMantissaOfB>
TWIN8_DEVICE Floats4 mfma_16x16x32(i64 a, i64 b, Floats4 c) {
  if constexpr (kMantissaOfA == 3 && kMantissaOfB == 3) {
    return __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(a, b, c, 0, 0, 0);
  } else if constexpr (kMantissaOfA == 3) {
    return __builtin_amdgcn_mfma_f32_16x16x32_fp8_bf8(a, b, c, 0, 0, 0);
  } else if constexpr (kMantissaOfB == 3) {
    return __builtin_amdgcn_mfma_f32_16x16x32_bf8_fp8(a, b, c, 0, 0, 0);
  } else {
    return __builtin_amdgcn_mfma_f32_16x16x32_bf8_bf8(a, b, c, 0, 0, 0);
  }
}

// A lane gets four rows of A in one column of B. With w as A, those are neighbours in the result.
template <int kMantissaOfX, int kMantissaOfW>
TWIN8_DEVICE void add_fp8(Accumulator& acc, const Operand& x, const Operand& w) {
  // Put together from words, each half would be read from LDS apart.
  typedef i64 Halves __attribute__((vector_size(16)));
  const Halves of_x = __builtin_bit_cast(Halves, x), of_w = __builtin_bit_cast(Halves, w);
  Floats4 c = __builtin_bit_cast(Floats4, acc);
  c = mfma_16x16x32<kMantissaOfW, kMantissaOfX>(of_w[0], of_x[0], c);
  c = mfma_16x16x32<kMantissaOfW, kMantissaOfX>(of_w[1], of_x[1], c);
  acc = __builtin_bit_cast(Accumulator, c);
}

#if defined(TWIN8_HOST)
using Halves4 = u64;
#else
typedef _Float16 Halves4 __attribute__((vector_size(8)));
#endif
typedef short Bfloats4 __attribute__((vector_size(8)));

// The accumulator's lines are those of `lines`, and their runs go along those of `runs`.
template <bool kIsBfloat>
TWIN8_DEVICE void add_16_bit(Accumulator& acc, const Pairs& lines, const Pairs& runs) {
  Floats4 c = __builtin_bit_cast(Floats4, acc);
  if constexpr (kIsBfloat) {
    c = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(__builtin_bit_cast(Bfloats4, runs),
                                                  __builtin_bit_cast(Bfloats4, lines), c, 0, 0, 0);
  } else {
    c = __builtin_amdgcn_mfma_f32_16x16x16f16(__builtin_bit_cast(Halves4, runs),
                                              __builtin_bit_cast(Halves4, lines), c, 0, 0, 0);
  }
  acc = __builtin_bit_cast(Accumulator, c);
}

#else

TWIN8_DEVICE int own_line(int line) { return thread_index() % kWave / 4 + 8 * line; }
TWIN8_DEVICE int own_piece() { return thread_index() % 4; }
TWIN8_DEVICE int own_pair(int word) { return 2 * own_piece() + 8 * word; }
TWIN8_DEVICE float unpaired(float value) { return value; }

template <int kElementBytes, class Place>
TWIN8_DEVICE Operand read_operand(Place place) {
  const int lane = thread_index() % kWave;
  Operand operand;
  TWIN8_UNROLL
  for (int line = 0; line < kLines; ++line) {
    operand.of_line[line] = kElementBytes == 1 ? load_words<4>(place(own_line(line), own_piece()))
                                               : ptx::ldmatrix_x4(place(8 * line + lane % 8, lane / 8));
  }
  return operand;
}

template <bool kIsBfloat>
TWIN8_DEVICE void add_16_bit(Accumulator& acc, const Pairs& lines, const Pairs& runs) {
  TWIN8_UNROLL
  for (int run = 0; run < kLines; ++run) {
    ptx::mma_m16n8k16<kIsBfloat>(acc.at[0][run], acc.at[1][run],
                                 {lines.at[0][0], lines.at[0][1], lines.at[1][0], lines.at[1][1]},
                                 {runs.at[0][run], runs.at[1][run]});
  }
}

// sm_90 and sm_100 have no FP8 MMA for a single wave. Their compiler would widen the operands to
// fp16 just as this does, but also sum each MMA apart, at four more additions.
#if __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1200
constexpr bool kFp8SumsInFp32 = true;

template <int kMantissa>
TWIN8_DEVICE Pairs widened(const Operand& operand, int word) {
  Pairs pairs;
  TWIN8_UNROLL
  for (int i = 0; i < 2 * kLines; ++i) {
    const u16 codes = ptx::half_of(operand.of_line[i / 2].word[word], i % 2);
    pairs.at[i % 2][i / 2] = kMantissa == 3 ? ptx::cvt_f16x2_e4m3x2(codes) : ptx::cvt_f16x2_e5m2x2(codes);
  }
  return pairs;
}

template <int kMantissaOfX, int kMantissaOfW>
TWIN8_DEVICE void add_fp8(Accumulator& acc, const Operand& x, const Operand& w) {
  TWIN8_UNROLL
  for (int word = 0; word < 4; ++word) {
    add_16_bit<false>(acc, widened<kMantissaOfX>(x, word), widened<kMantissaOfW>(w, word));
  }
}
#else
constexpr bool kFp8SumsInFp32 = false;

template <int kMantissaOfX, int kMantissaOfW>
TWIN8_DEVICE void add_fp8(Accumulator& acc, const Operand& x, const Operand& w) {
  const u32 *upper = x.of_line[0].word, *lower = x.of_line[1].word;
  TWIN8_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int run = i % 2, first = i / 2 * 2;
    const u32* b = w.of_line[run].word;
    ptx::mma_m16n8k32<kMantissaOfX, kMantissaOfW>(
        acc.at[0][run], acc.at[1][run],
        {upper[first], lower[first], upper[first + 1], lower[first + 1]}, {b[first], b[first + 1]});
  }
}
#endif

#endif

// The first column of one of this lane's runs.
TWIN8_DEVICE int own_run(int run) { return run * kSide / kLines + own_piece() * kRun; }

}  // namespace twin8::matrix
