// Hopper's asynchronous matrix instruction, which a group of four waves issues together.
// Parameters: SLAB_COLS; X_MANTISSA and W_MANTISSA.
#pragma once

#include "async.cuh"

// The instruction names each of its registers, 16 for every 32 columns.
#define TWIN8_NAMES_32 "%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18"
#define TWIN8_TEN(t) \
  ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define TWIN8_NAMES_64 TWIN8_NAMES_32 ",%19" TWIN8_TEN(2) ",%30,%31,%32,%33,%34"
#define TWIN8_NAMES_128 \
  TWIN8_NAMES_64 ",%35,%36,%37,%38,%39" TWIN8_TEN(4) TWIN8_TEN(5) ",%60,%61,%62,%63,%64,%65,%66"
#define TWIN8_NAMES_192 \
  TWIN8_NAMES_128 ",%67,%68,%69" TWIN8_TEN(7) TWIN8_TEN(8) ",%90,%91,%92,%93,%94,%95,%96,%97,%98"
#define TWIN8_NAMES_256 TWIN8_NAMES_192 ",%99" TWIN8_TEN(10) TWIN8_TEN(11) TWIN8_TEN(12) ",%130"

#define TWIN8_RUN(r) "+f"(at[r][0][0]), "+f"(at[r][0][1]), "+f"(at[r][1][0]), "+f"(at[r][1][1])
#define TWIN8_RUNS_32(r) TWIN8_RUN(r), TWIN8_RUN(r + 1), TWIN8_RUN(r + 2), TWIN8_RUN(r + 3)
#define TWIN8_RUNS_64(r) TWIN8_RUNS_32(r), TWIN8_RUNS_32(r + 4)
#define TWIN8_RUNS_128(r) TWIN8_RUNS_64(r), TWIN8_RUNS_64(r + 8)
#define TWIN8_RUNS_192(r) TWIN8_RUNS_128(r), TWIN8_RUNS_64(r + 16)
#define TWIN8_RUNS_256(r) TWIN8_RUNS_128(r), TWIN8_RUNS_128(r + 16)

#define TWIN8_TYPE_3 ".e4m3"
#define TWIN8_TYPE_2 ".e5m2"
#define TWIN8_WGMMA_OF(cols, x_mantissa, w_mantissa)                                            \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0;"                                          \
               "wgmma.mma_async.sync.aligned.m64n" #cols "k32.f32" TWIN8_TYPE_##x_mantissa      \
               TWIN8_TYPE_##w_mantissa " {" TWIN8_NAMES_##cols "}, %0, %1, p, 1, 1; }"          \
               : "+l"(x), "+l"(w), "+r"(keeps), TWIN8_RUNS_##cols(0))
#define TWIN8_WGMMA(...) TWIN8_WGMMA_OF(__VA_ARGS__)

namespace twin8::sm90 {

constexpr int kGroupWaves = 4, kSlabRows = 64, kBoxBytes = 128;

// Rows that the copy engine has left in shared memory, from a multiple of eight on.
TWIN8_DEVICE u64 operand_at(const void* rows) {
  constexpr u64 kSwizzled128 = u64(1) << 62, kEightRowsApart = u64(8 * kBoxBytes >> 4) << 32;
  return kSwizzled128 | kEightRowsApart | (shared_address(rows) & 0x3FFFF) >> 4;
}

// The sums of 64 rows. Each wave has 16 of them; a lane has two, and two columns of every eight.
struct Slab {
  static constexpr int kRuns = SLAB_COLS / 8;

  float at[kRuns][2][2];  // run, line, column

  TWIN8_DEVICE static int own_line(int line) { return lane() / 4 + 8 * line; }
  TWIN8_DEVICE static int own_run(int run) { return 8 * run + 2 * (lane() % 4); }

  // Starts to add a box's depth of products to the sums or, unless it `keeps` them, to zero.
  TWIN8_DEVICE void start_adding(u64 x, u64 w, bool keeps) {
    TWIN8_UNROLL
    for (int depth = 0; depth < kBoxBytes; depth += 32) {
      start_32_deep(x + (depth >> 4), w + (depth >> 4), keeps || depth > 0);
    }
  }

  // After the wait for its products. The compiler cannot know that they land that late.
  TWIN8_DEVICE void settle() {
    TWIN8_UNROLL
    for (int r = 0; r < kRuns; ++r) asm volatile("" : TWIN8_RUN(r)::"memory");
  }

 private:
  TWIN8_DEVICE void start_32_deep(u64 x, u64 w, u32 keeps) {
    TWIN8_WGMMA(SLAB_COLS, X_MANTISSA, W_MANTISSA);
  }
};

// Products are started in batches, between these two calls.
TWIN8_DEVICE void open_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TWIN8_DEVICE void close_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
TWIN8_DEVICE void await_batches() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

}  // namespace twin8::sm90
