// A wave's MMA or MFMA, in one form for both vendors: a square accumulator from kSide rows of x
// and of w. In FP8 it needs sm_89, gfx942 or later.
//
// A lane holds one piece of each of its kLines rows, of x and of w alike. The instructions would
// order a row's bytes otherwise, but a sum does not care as long as both operands agree.
// Of the accumulator it holds kLines runs of kRun columns, in each of those rows.
#pragma once

#include "platform.cuh"

namespace twin8::matrix {

constexpr int kSide = 16, kMmaK = 64;
constexpr int kLines = 64 / kWave, kRun = kSide / kLines / 4;

using Piece = Words<4>;

struct Operand {
  Piece of_line[kLines];
};

struct Accumulator {
  float at[kLines][kLines][kRun];  // line, run, column
};

// Of a 16-bit operand, a lane holds two pairs of each line: pair own_piece() of each half of K.
constexpr int kMma16BitK = 16;

struct Pairs {
  u32 at[2][kLines];  // half, line
};

#if defined(TWIN8_AMD)

TWIN8_DEVICE int own_line(int) { return thread_index() % kSide; }
TWIN8_DEVICE int own_piece() { return thread_index() % kWave / kSide; }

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
  const auto half = [](const Operand& operand, int first) {
    return i64(u64(operand.of_line[0].word[first + 1]) << 32 | operand.of_line[0].word[first]);
  };
  Floats4 c = __builtin_bit_cast(Floats4, acc);
  c = mfma_16x16x32<kMantissaOfW, kMantissaOfX>(half(w, 0), half(x, 0), c);
  c = mfma_16x16x32<kMantissaOfW, kMantissaOfX>(half(w, 2), half(x, 2), c);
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

template <bool kIsBfloat>
TWIN8_DEVICE void add_16_bit(Accumulator& acc, const Pairs& lines, const Pairs& runs) {
  TWIN8_UNROLL
  for (int run = 0; run < kLines; ++run) {
    ptx::mma_m16n8k16<kIsBfloat>(acc.at[0][run], acc.at[1][run],
                                 {lines.at[0][0], lines.at[0][1], lines.at[1][0], lines.at[1][1]},
                                 {runs.at[0][run], runs.at[1][run]});
  }
}

#endif

// The first column of one of this lane's runs.
TWIN8_DEVICE int own_run(int run) { return run * kSide / kLines + own_piece() * kRun; }

}  // namespace twin8::matrix
