// The FP8 GEMM on Hopper. It is persistent and warp-specialized: one producer warpgroup moves data
// (pipeline.cuh), and the consumer warpgroups issue WGMMAs and run the epilogue.
// Parameter: PRECISE, to accumulate each K step separately and add it in fp32.
#include "pipeline.cuh"

namespace twin8 {
namespace sm90 {

constexpr int kWarpgroupRows = TILE_ROWS * kTeams / GROUPS;
constexpr int kFragmentsDown = kWarpgroupRows / kWgmmaRows, kFragmentsAcross = TILE_COLS / WGMMA_N;
constexpr int kFragments = kFragmentsDown * kFragmentsAcross;
constexpr int kUnrolledSteps = kHasBlocks && kScaleCols > 1 ? 4 : 1;  // it slows the other loops
static_assert(PRECISE || !kHasBlocks);

// A lane's block scales for one fragment and K step. It reads them ahead of the WGMMAs, unless
// each column has its own: registers cannot hold those beside two accumulators.
class FragmentScales {
 public:
  TWIN8_DEVICE FragmentScales(const StepScales& step, int first_row, int first_col)
      : w_(step.w + first_col / kScaleCols) {
    TWIN8_UNROLL
    for (int line = 0; line < 2; ++line) lines_[line] = X_BLOCKS ? step.x[first_row + 8 * line] : 1;
    TWIN8_UNROLL
    for (int b = 0; b < kBlocks; ++b) blocks_[b] = W_BLOCKS ? w_[b] : 1;
  }

  TWIN8_DEVICE float of_line(int line) const { return lines_[line]; }
  TWIN8_DEVICE float of_column(int run, int c) const {
    if constexpr (kScaleCols > 1) return blocks_[8 * run / kScaleCols];
    const Words<4> two_runs = load<Words<4>>(w_ + run / 2 * 16 + lane() % 4 * 4);
    return from_bits(two_runs.word[run % 2 * 2 + c]);
  }

 private:
  static constexpr int kBlocks = kScaleCols > 1 ? WGMMA_N / kScaleCols : 1;

  const float* w_;
  float lines_[2], blocks_[kBlocks];
};

// One warpgroup's accumulator for one tile.
class Accumulator {
 public:
  // `wave` is the index among the consumer waves.
  TWIN8_DEVICE Accumulator(const Gemm& p, const Work& work, int wave)
      : p_(p), work_(work), wave_(wave), top_(wave % kTeamWaves / kWarpgroupWaves * kWarpgroupRows) {}

  // Accumulates all of K in the tensor cores. It returns with the last step's WGMMAs in flight.
  TWIN8_DEVICE void multiply_fast(Cursor& cursor) {
    for (int step = 0; step < work_.steps; ++step, cursor.step()) {
      memory().stage_full[cursor.stage].wait(cursor.phase);
      wgmma_fence();
      TWIN8_UNROLL
      for (int s = 0; s < kFragments; ++s) start(fragments_[s], s, operands_in(cursor.stage), step > 0);
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) release(cursor.previous());
    }
  }

  TWIN8_DEVICE void await_last_step(const Cursor& cursor) {
    wgmma_wait<0>();
    release(cursor.previous());
    TWIN8_UNROLL
    for (Fragment& fragment : fragments_) fragment.fence_registers();
  }

  // While this warpgroup adds a step's result to its accumulator, the other uses the tensor cores.
  TWIN8_DEVICE void multiply_precisely(Cursor& cursor) {
    TWIN8_UNROLL
    for (Fragment& fragment : fragments_) fragment = {};
    Fragment of_step;
    memory().stage_full[cursor.stage].wait(cursor.phase);
    Operands operands = operands_in(cursor.stage);
#pragma unroll kUnrolledSteps
    for (int step = 0; step < work_.steps; ++step) {
      const StepScales& scales = memory().scales_at(cursor);
      const u32 stage = cursor.stage;
      TWIN8_UNROLL
      for (int s = 0; s < kFragments; ++s) {
        const FragmentScales own(scales, row(s / kFragmentsAcross * 2), s % kFragmentsAcross * WGMMA_N);
        wgmma_fence();
        start(of_step, s, operands, false);
        wgmma_commit();
        if (s == kFragments - 1) {  // prepares the next step while the tensor cores are busy
          cursor.step();
          if (step + 1 < work_.steps) memory().stage_full[cursor.stage].wait(cursor.phase);
          operands = operands_in(cursor.stage);
        }
        wgmma_wait<0>();
        of_step.fence_registers();
        if (s == kFragments - 1) release(stage);
        TWIN8_UNROLL
        for (int i = 0; i < 4 * Fragment::kRuns; ++i) {
          const int run = i / 4, line = i / 2 % 2, c = i % 2;
          add_step(fragments_[s].at[run][line][c], of_step.at[run][line][c], own.of_line(line),
                   own.of_column(run, c));
        }
      }
    }
  }

  // Writes directly from registers, which works for a result of any shape and dtype.
  TWIN8_DEVICE void write(const TileTerms& terms) const {
    TWIN8_UNROLL
    for (int run = 0; run < TILE_COLS / 8; ++run) {
      const int col = Fragment::own_run(run);
      const ColumnTerms columns[] = {terms.of_column(col), terms.of_column(col + 1)};
      TWIN8_UNROLL
      for (int r = 0; r < 2 * kFragmentsDown; ++r) {
        write_outputs<2>(p_, work_.split, work_.row + row(r), work_.col + col, pair(r, run),
                         terms.row_scales[row(r)], columns);
      }
    }
  }

#if STAGED_OUTPUT
  // Writes to shared memory, for a TMA store.
  TWIN8_DEVICE void stage(const TileTerms& terms) const {
    TWIN8_UNROLL
    for (int i = 0; i < kFragmentsDown * TILE_COLS / kBoxCols; ++i) {
      stage_box(terms, i % kFragmentsDown, i / kFragmentsDown);
    }
    fence_for_tma();
  }

 private:
  // Stages this wave's rows of one TMA box, in 16x16 squares. All values are computed first, since
  // the compiler cannot move a load from shared memory above a store to it.
  TWIN8_DEVICE void stage_box(const TileTerms& terms, int down, int box) const {
    constexpr int kSquares = kBoxCols / 16;
    u32 pairs[kSquares][4];
    TWIN8_UNROLL
    for (int i = 0; i < 4 * kSquares; ++i) {
      pairs[i / 4][i % 4] = finished_pair(terms, 2 * down + i % 2, box * kBoxCols / 8 + i / 2);
    }
    u8* line = memory().results[box][wave_top(down) + lane() % 16];
    TWIN8_UNROLL
    for (int square = 0; square < kSquares; ++square) {
      const int piece = 2 * square + lane() / 16;
      stmatrix_x4(line + 16 * (piece ^ lane() % 8), pairs[square]);
    }
  }

  TWIN8_DEVICE u32 finished_pair(const TileTerms& terms, int r, int run) const {
    const float *acc = pair(r, run), of_row = terms.row_scales[row(r)];
    const int col = Fragment::own_run(run);
    return OUTPUT::pair(finished(acc[0], of_row, terms.of_column(col)),
                        finished(acc[1], of_row, terms.of_column(col + 1)));
  }
#endif

 private:
  // This wave's first row of a fragment, counted from the top of the tile.
  TWIN8_DEVICE int wave_top(int down) const {
    return top_ + down * kWgmmaRows + wave_ % kWarpgroupWaves * kWaveRows;
  }

  // This lane's r-th row, and that row's two accumulators in one run of eight columns.
  TWIN8_DEVICE int row(int r) const { return wave_top(r / 2) + Fragment::own_line(r % 2); }
  TWIN8_DEVICE const float* pair(int r, int run) const {
    return fragments_[r / 2 * kFragmentsAcross + run / Fragment::kRuns].at[run % Fragment::kRuns][r % 2];
  }

  // WGMMA's descriptors of this warpgroup's first fragment.
  struct Operands {
    u64 x, w;
  };

  TWIN8_DEVICE Operands operands_in(u32 stage) const {
    return {smem_descriptor(memory().stages[stage].x[top_]), smem_descriptor(memory().stages[stage].w)};
  }

  TWIN8_DEVICE static void start(Fragment& acc, int fragment, const Operands& first, bool accumulate) {
    constexpr int kRow = kBoxBytes / 16;  // descriptors count 16 bytes
    acc.start_wgmma(first.x + fragment / kFragmentsAcross * kWgmmaRows * kRow,
                    first.w + fragment % kFragmentsAcross * WGMMA_N * kRow, accumulate);
  }

  // Every block of the cluster multicasts into this block's stages, so all must be told.
  TWIN8_DEVICE static void release(u32 stage) {
    Barrier& free = memory().stage_free[stage];
    if (lane() < kCluster) kCluster == 1 ? free.arrive() : free.arrive_in(lane());
  }

  const Gemm& p_;
  const Work& work_;
  int wave_, top_;
  Fragment fragments_[kFragments];
};

TWIN8_DEVICE void multiply(const Gemm& p, int wave) {
  const int team = PINGPONG ? wave / kTeamWaves : 0;
  Cursor cursor;
  for_each_tile(p, [&](const Work& work, u32 count) {
    if (count % kTeams != team) return cursor.skip(work.steps);
    // The teams pass the turn and the output buffer to each other, and team 0 starts with both.
    const u32 parity = count / kTeams % 2, handed_on = parity ^ (team == 0);
    // With ping-pong scheduling, one warpgroup runs its epilogue while the other issues WGMMAs.
    if constexpr (PINGPONG) memory().turn[team].wait(handed_on);
    const Gemm& own = p.of(work);
    Accumulator acc(own, work, wave);
    PRECISE ? acc.multiply_precisely(cursor) : acc.multiply_fast(cursor);
    if constexpr (PINGPONG) memory().turn[1 - team].arrive_as_wave();
    if constexpr (!PRECISE) acc.await_last_step(cursor);

    if constexpr (!PARTIAL) memory().terms_full[team].wait(parity);
#if STAGED_OUTPUT
    memory().results_free[team].wait(handed_on);
    acc.stage(memory().terms[team]);
    memory().results_full.arrive_as_wave();
#else
    acc.write(memory().terms[team]);
#endif
    if constexpr (!PARTIAL) memory().terms_free[team].arrive_as_wave();
  });
}

}  // namespace sm90

TWIN8_KERNEL((1 + GROUPS) * sm90::kWarpgroupWaves * kWave)
gemm_hopper(const __grid_constant__ sm90::TensorMap x, const __grid_constant__ sm90::TensorMap w,
            const __grid_constant__ sm90::TensorMap out, const __grid_constant__ Gemm p) {
  using namespace sm90;
  // An equal split gives each thread 168 registers, which is too few for a large accumulator.
  constexpr bool kNeedsRegisters = GROUPS == 2 && (kFragments + PRECISE) * WGMMA_N / 2 > 96;
  const int wave = wave_index();
  if (thread_index() == 0) {
    x.prefetch();
    w.prefetch();
    memory().set_up_barriers();
  }
  if constexpr (kCluster > 1) publish_barriers_to_cluster();
  block_barrier();
  await_earlier_kernels();
  start_next_kernel();

  if (wave < kWarpgroupWaves) {
    if constexpr (kNeedsRegisters) setmaxnreg_dec<40>();
    if (wave == 0) fetch_operands(p, x, w);
    if (wave == 1 && !PARTIAL) fetch_terms(p);
#if STAGED_OUTPUT
    if (wave == 2) send_results(p, out);
#endif
    if (wave == 3 && kHasBlocks) fetch_scales(p);
  } else {
    if constexpr (kNeedsRegisters) setmaxnreg_inc<232>();
    multiply(p, wave - kWarpgroupWaves);
  }
}

}  // namespace twin8
