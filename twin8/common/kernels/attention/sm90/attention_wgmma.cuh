// Attention's two GEMMs on Hopper, each for 64 queries and one tile of keys.
#pragma once

#include "../attention_tiles.cuh"

#define WGMMA_N 128
#define X_MANTISSA 3
#define W_MANTISSA 3
#include "../../../platform/sm90/wgmma.cuh"

// WGMMA shapes with N = HEAD + 8, for the rows of ones that follow v.
#define TWIN8_NAMES_72 TWIN8_NAMES_64 ",%32,%33,%34,%35"
#define TWIN8_NAMES_136 TWIN8_NAMES_128 ",%64,%65,%66,%67"
#define TWIN8_AFTER_72(use) use(36, 37, 38, 39, 40, 41)
#define TWIN8_AFTER_136(use) use(68, 69, 70, 71, 72, 73)
#define TWIN8_RUNS_72(r) TWIN8_RUNS_64(r), TWIN8_RUNS_8(r + 8)
#define TWIN8_RUNS_136(r) TWIN8_RUNS_128(r), TWIN8_RUNS_8(r + 16)
#define TWIN8_WIDER_64 72
#define TWIN8_WIDER_128 136
#define TWIN8_WIDER_THAN(cols) TWIN8_WIDER_##cols
#define TWIN8_WIDER(cols) TWIN8_WIDER_THAN(cols)
#define TWIN8_FP8_A_IN_REGISTERS(accumulate, b, a0, a1, a2, a3) \
  "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b ", p, 1, 1; }"

namespace twin8::sm90 {

constexpr int kFp8K = 32;  // of one instruction

// WGMMA's descriptor for rows of q or k. The first row must be a multiple of eight.
TWIN8_DEVICE u64 token_descriptor(const void* rows) {
  constexpr u64 kSwizzle = u64(HEAD == 128 ? 1 : 2) << 62, kEightRowsApart = u64(8 * HEAD >> 4) << 32;
  return kSwizzle | kEightRowsApart | (shared_address(rows) & 0x3FFFF) >> 4;
}

struct Scores : Fragment {
  TWIN8_DEVICE void start(u64 q, u64 k) {
    TWIN8_UNROLL
    for (int offset = 0; offset < HEAD; offset += kFp8K) {
      TWIN8_WGMMA(WGMMA_N, "k32" TWIN8_TYPES(3, 3), TWIN8_BOTH_SHARED, "r"(u32(offset > 0)),
                  "l"(k + (offset >> 4)), "l"(q + (offset >> 4)));
    }
  }
};

// Rounded probabilities, four to a word.
struct Weights {
  u32 at[tiles::kTokens / kFp8K][2][2];  // instruction, half of its K, line
};

// Eight rows of ones follow v, so that the GEMM also sums the probabilities.
struct ValuesAndOnes {
  tiles::Tile v;
  u32 ones[8 * tiles::kTokens / 4];
};

struct WeightedValues {
  static constexpr int kRuns = HEAD / 8;

  float at[kRuns + 1][2][2];  // as in a Fragment

  TWIN8_DEVICE void start(const Weights& weights, const ValuesAndOnes& values) {
    TWIN8_UNROLL
    for (int i = 0; i < tiles::kTokens / kFp8K; ++i) {
      const u32(&held)[2][2] = weights.at[i];
      TWIN8_WGMMA(TWIN8_WIDER(HEAD), "k32" TWIN8_TYPES(3, 3), TWIN8_FP8_A_IN_REGISTERS, "r"(u32(i > 0)),
                  "l"(smem_descriptor(&values) + (i * kFp8K >> 4)), "r"(held[0][0]), "r"(held[0][1]),
                  "r"(held[1][0]), "r"(held[1][1]));
    }
  }

  TWIN8_DEVICE void fence_registers() {
    TWIN8_UNROLL
    for (int r = 0; r <= kRuns; ++r) asm volatile("" : TWIN8_RUNS_8(r)::"memory");
  }

  TWIN8_DEVICE float total(int line) const { return at[kRuns][line][0]; }
};

}  // namespace twin8::sm90
