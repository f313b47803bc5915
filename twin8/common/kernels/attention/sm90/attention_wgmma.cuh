// The WGMMAs and the copies that attention's Hopper kernels share.
#pragma once

#include "../attention_problem.cuh"

#define WGMMA_N 128
#include "../../../platform/sm90/wgmma.cuh"

// With N eight wider, for the ones that follow an operand and make the GEMM sum its other operand.
#define TWIN8_NAMES_72 TWIN8_NAMES_64 ",%32,%33,%34,%35"
#define TWIN8_NAMES_136 TWIN8_NAMES_128 ",%64,%65,%66,%67"
#define TWIN8_AFTER_72(use) use(36, 37, 38, 39, 40, 41)
#define TWIN8_AFTER_136(use) use(68, 69, 70, 71, 72, 73)
#define TWIN8_RUNS_72(r) TWIN8_RUNS_64(r), TWIN8_RUNS_8(r + 8)
#define TWIN8_RUNS_136(r) TWIN8_RUNS_128(r), TWIN8_RUNS_8(r + 16)
#define TWIN8_WGMMA_ANY(...)                              \
  if constexpr (N == 64) TWIN8_WGMMA(64, __VA_ARGS__);    \
  if constexpr (N == 72) TWIN8_WGMMA(72, __VA_ARGS__);    \
  if constexpr (N == 128) TWIN8_WGMMA(128, __VA_ARGS__);  \
  if constexpr (N == 136) TWIN8_WGMMA(136, __VA_ARGS__)

#define TWIN8_FP8_A_IN_REGISTERS(accumulate, b, a0, a1, a2, a3) \
  "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b ", p, 1, 1; }"
#define TWIN8_B_TRANSPOSED(accumulate, b, a0, a1, a2, a3) \
  "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b ", p, 1, 1, 1; }"
#define TWIN8_BOTH_MAY_BE_TRANSPOSED(accumulate, b, a, is, ...) "%" #a ", %" #b ", p, 1, 1, %" #is ", %" #is "; }"

namespace twin8::sm90 {

constexpr int kWaves = kTokens / kWgmmaRows * kWarpgroupWaves;  // those that multiply
constexpr int kThreads = (kWaves + kWarpgroupWaves) * kWave;
constexpr int kWgmmaBytes = 32;  // of K, in one instruction

// The two warpgroups take turns to start their WGMMAs. Left alone, they would fall into step.
TWIN8_DEVICE void await_turn(int warpgroup) { named_barrier_sync<kWaves>(1 + warpgroup); }
TWIN8_DEVICE void pass_turn(int warpgroup) { named_barrier_arrive<kWaves>(2 - warpgroup); }

// Hides where the address came from, or a mainloop would read a special register each time round.
template <class T>
TWIN8_DEVICE T& held_in_a_register(T& in_shared_memory) {
  u32 address = shared_address(&in_shared_memory);
  asm volatile("add.u32 %0, %0, %1;" : "+r"(address) : "r"(from_lane(0, 0)));
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// A WGMMA's descriptor counts addresses in units of 16 bytes.
TWIN8_DEVICE u64 advanced(u64 descriptor, int bytes) {
  // Only the low word changes. The compiler would carry into the other.
  asm("mov.b64 %0, {%1, %2};"
      : "=l"(descriptor)
      : "r"(u32(descriptor) + (bytes >> 4)), "r"(u32(descriptor >> 32)));
  return descriptor;
}

// For an operand whose rows run along K. Past the first 64, its columns are this many bytes on.
TWIN8_DEVICE u64 transposed_descriptor(const void* rows, u32 next_chunk) {
  return smem_descriptor(rows) | next_chunk >> 4 << 16;
}

// One instruction's A operand in registers, by half of K and then by line.
using Held = u32[2][2];

// An accumulator of 64 rows, laid out as a Fragment is. Each method issues one WGMMA.
template <int N>
struct Sums {
  float at[N / 8][2][2];

  TWIN8_DEVICE float& operator()(int line, int i) { return at[i / 2][line][i % 2]; }

  template <bool kAreTransposed = false>
  TWIN8_DEVICE void add_16_bit(u64 a, u64 b, bool accumulate) {
    TWIN8_WGMMA_ANY("k16" TWIN8_TYPES(INPUT, INPUT), TWIN8_BOTH_MAY_BE_TRANSPOSED, "r"(u32(accumulate)), "l"(b),
                    "l"(a), "n"(int(kAreTransposed)));
  }

  TWIN8_DEVICE void add_16_bit(const Held& a, u64 transposed) {
    TWIN8_WGMMA_ANY("k16" TWIN8_TYPES(INPUT, INPUT), TWIN8_B_TRANSPOSED, "r"(1), "l"(transposed), "r"(a[0][0]),
                    "r"(a[0][1]), "r"(a[1][0]), "r"(a[1][1]));
  }

  TWIN8_DEVICE void add_fp8(u64 a, u64 b, bool accumulate) {
    TWIN8_WGMMA_ANY("k32" TWIN8_TYPES(3, 3), TWIN8_BOTH_SHARED, "r"(u32(accumulate)), "l"(b), "l"(a));
  }

  TWIN8_DEVICE void add_fp8(const Held& a, u64 b, bool accumulate) {
    TWIN8_WGMMA_ANY("k32" TWIN8_TYPES(3, 3), TWIN8_FP8_A_IN_REGISTERS, "r"(u32(accumulate)), "l"(b), "r"(a[0][0]),
                    "r"(a[0][1]), "r"(a[1][0]), "r"(a[1][1]));
  }

  // The product of 64 rows of `a`, from `first_row` on, with all of `b`.
  template <bool kIsFp8, int kRows, int kBytes>
  TWIN8_DEVICE void start_product(const tiles::Chunks<kRows, kBytes>& a, int first_row,
                                  const tiles::Chunks<N, kBytes>& b) {
    const u64 of_a = smem_descriptor(a.chunk[0] + first_row * kBoxBytes), of_b = smem_descriptor(&b);
    TWIN8_UNROLL
    for (int byte = 0; byte < kBytes; byte += kWgmmaBytes) {
      const int within = byte % kBoxBytes, before = byte - within;
      const u64 own_a = advanced(of_a, before * kRows + within);
      const u64 own_b = advanced(of_b, before * N + within);
      kIsFp8 ? add_fp8(own_a, own_b, byte > 0) : add_16_bit(own_a, own_b, byte > 0);
    }
  }

  TWIN8_DEVICE void fence_registers() {
    TWIN8_UNROLL
    for (int r = 0; r < N / 8; ++r) asm volatile("" : TWIN8_RUNS_8(r)::"memory");
  }
};

// kCopiers threads start to copy `count` rows from a channel on. What is missing becomes zeros, so
// no other sequence's token is ever read. TMA could not know where a sequence ends.
template <int kCopiers, int kRows, int kBytes>
TWIN8_DEVICE void copy_rows(tiles::Chunks<kRows, kBytes>& to, const InputRows& x, u32 head, int token, int count,
                            int first_channel) {
  constexpr int kAcross = kBoxBytes / tiles::kPieceBytes, kDown = kCopiers / kAcross;
  const int piece = thread_index() % kAcross, channel = first_channel + piece * tiles::kPieceChannels;
  const int top = thread_index() % kCopiers / kAcross;
  const tiles::Element* from = x.at(head, token + top) + channel;
  TWIN8_ROLLED
  for (int row = top; row < kRows; row += kDown, from += kDown * x.token_stride) {
    TWIN8_UNROLL
    for (int chunk = 0; chunk < kBytes / kBoxBytes; ++chunk) {
      copy_piece_async(to.chunk[chunk] + tiles::swizzled(row, piece * tiles::kPieceBytes),
                       from + chunk * tiles::kChunk,
                       row < count && channel + chunk * tiles::kChunk < x.channels);
    }
  }
}

}  // namespace twin8::sm90
