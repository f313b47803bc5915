// WGMMA, Hopper's asynchronous tensor core instruction, which a warpgroup issues together.
// Parameters: WGMMA_N, the instruction's N; X_MANTISSA and W_MANTISSA for FP8, or else INPUT.
#pragma once

#include "async.cuh"

// The assembly lists each accumulator register, four per 8 columns, and then its other operands.
#define TWIN8_TEN(t) \
  ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define TWIN8_NAMES_8 "%0,%1,%2,%3"
#define TWIN8_NAMES_16 TWIN8_NAMES_8 ",%4,%5,%6,%7"
#define TWIN8_NAMES_32 TWIN8_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define TWIN8_NAMES_64 TWIN8_NAMES_32 ",%16,%17,%18,%19" TWIN8_TEN(2) ",%30,%31"
#define TWIN8_NAMES_128 \
  TWIN8_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39" TWIN8_TEN(4) TWIN8_TEN(5) ",%60,%61,%62,%63"
#define TWIN8_NAMES_192 \
  TWIN8_NAMES_128 ",%64,%65,%66,%67,%68,%69" TWIN8_TEN(7) TWIN8_TEN(8) ",%90,%91,%92,%93,%94,%95"
#define TWIN8_NAMES_256 \
  TWIN8_NAMES_192 ",%96,%97,%98,%99" TWIN8_TEN(10) TWIN8_TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127"

#define TWIN8_AFTER_8(use) use(4, 5, 6, 7, 8, 9)
#define TWIN8_AFTER_16(use) use(8, 9, 10, 11, 12, 13)
#define TWIN8_AFTER_32(use) use(16, 17, 18, 19, 20, 21)
#define TWIN8_AFTER_64(use) use(32, 33, 34, 35, 36, 37)
#define TWIN8_AFTER_128(use) use(64, 65, 66, 67, 68, 69)
#define TWIN8_AFTER_192(use) use(96, 97, 98, 99, 100, 101)
#define TWIN8_AFTER_256(use) use(128, 129, 130, 131, 132, 133)

#define TWIN8_RUNS_8(r) "+f"(at[r][0][0]), "+f"(at[r][0][1]), "+f"(at[r][1][0]), "+f"(at[r][1][1])
#define TWIN8_RUNS_16(r) TWIN8_RUNS_8(r), TWIN8_RUNS_8(r + 1)
#define TWIN8_RUNS_32(r) TWIN8_RUNS_16(r), TWIN8_RUNS_16(r + 2)
#define TWIN8_RUNS_64(r) TWIN8_RUNS_32(r), TWIN8_RUNS_32(r + 4)
#define TWIN8_RUNS_128(r) TWIN8_RUNS_64(r), TWIN8_RUNS_64(r + 8)
#define TWIN8_RUNS_192(r) TWIN8_RUNS_128(r), TWIN8_RUNS_64(r + 16)
#define TWIN8_RUNS_256(r) TWIN8_RUNS_128(r), TWIN8_RUNS_128(r + 16)

#define TWIN8_ACCUMULATE(accumulate, ...) "{ .reg .pred p; setp.ne.b32 p, %" #accumulate ", 0;"
#define TWIN8_BOTH_SHARED(accumulate, b, a, ...) "%" #a ", %" #b ", p, 1, 1; }"
#define TWIN8_A_IN_REGISTERS(accumulate, b, a0, a1, a2, a3) \
  "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b ", p, 1, 1, 0; }"
#define TWIN8_WGMMA_OF(cols, k_and_types, operands, ...) \
  asm volatile(TWIN8_AFTER_##cols(TWIN8_ACCUMULATE) "wgmma.mma_async.sync.aligned.m64n" #cols \
               k_and_types " {" TWIN8_NAMES_##cols "}, " TWIN8_AFTER_##cols(operands) \
               : TWIN8_RUNS_##cols(0) : __VA_ARGS__)
#define TWIN8_WGMMA(...) TWIN8_WGMMA_OF(__VA_ARGS__)

#define TWIN8_TYPE_3 ".e4m3"
#define TWIN8_TYPE_2 ".e5m2"
#define TWIN8_TYPE_F16 ".f16"
#define TWIN8_TYPE_BF16 ".bf16"
#define TWIN8_TYPE_OF(name) TWIN8_TYPE_##name
#define TWIN8_TYPES(a, b) ".f32" TWIN8_TYPE_OF(a) TWIN8_TYPE_OF(b)

namespace twin8::sm90 {

constexpr int kWarpgroupWaves = 4, kWgmmaRows = 64, kBoxBytes = 128;

// WGMMA's descriptor for rows that TMA has loaded. The first row must be a multiple of eight.
TWIN8_DEVICE u64 smem_descriptor(const void* rows) {
  constexpr u64 kSwizzled128 = u64(1) << 62, kEightRowsApart = u64(8 * kBoxBytes >> 4) << 32;
  return kSwizzled128 | kEightRowsApart | (shared_address(rows) & 0x3FFFF) >> 4;
}

// The accumulator of one WGMMA, with 64 rows. Each wave holds 16 of them. A lane holds two rows
// (its lines), and two columns of each run of eight.
struct Fragment {
  static constexpr int kRuns = WGMMA_N / 8;

  float at[kRuns][2][2];  // run, line, column

  TWIN8_DEVICE static int own_line(int line) { return lane() / 4 + 8 * line; }
  TWIN8_DEVICE static int own_run(int run) { return 8 * run + 2 * (lane() % 4); }

#if defined(X_MANTISSA)
  // Issues the WGMMAs for one TMA box of K. Unless `accumulate` is set, they overwrite the
  // fragment.
  TWIN8_DEVICE void start_wgmma(u64 x, u64 w, bool accumulate) {
    TWIN8_UNROLL
    for (int k = 0; k < kBoxBytes; k += 32) {
      TWIN8_WGMMA(WGMMA_N, "k32" TWIN8_TYPES(X_MANTISSA, W_MANTISSA), TWIN8_BOTH_SHARED,
                  "r"(u32(accumulate || k > 0)), "l"(w + (k >> 4)), "l"(x + (k >> 4)));
    }
  }
#else
  // With the A operand in registers, indexed by half of K and then by line.
  TWIN8_DEVICE void start_wgmma_k16(const u32 (&rows)[2][2], u64 cols, bool accumulate) {
    TWIN8_WGMMA(WGMMA_N, "k16" TWIN8_TYPES(INPUT, INPUT), TWIN8_A_IN_REGISTERS, "r"(u32(accumulate)),
                "l"(cols), "r"(rows[0][0]), "r"(rows[0][1]), "r"(rows[1][0]), "r"(rows[1][1]));
  }
#endif

  // Call it after wgmma_wait(). It keeps the compiler from reading the accumulator any earlier.
  TWIN8_DEVICE void fence_registers() {
    TWIN8_UNROLL
    for (int r = 0; r < kRuns; ++r) asm volatile("" : TWIN8_RUNS_8(r)::"memory");
  }
};

// Makes the compiler finish computing an A operand in registers before wgmma_fence().
TWIN8_DEVICE void fence_operand(u32 (&rows)[2][2]) {
  asm volatile("" : "+r"(rows[0][0]), "+r"(rows[0][1]), "+r"(rows[1][0]), "+r"(rows[1][1]));
}

// WGMMAs are issued in batches, between these two calls.
TWIN8_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TWIN8_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
TWIN8_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

}  // namespace twin8::sm90
