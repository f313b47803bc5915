// The FP8 matrix product on Hopper. Blocks stay resident and work through the tiles: one group of
// waves moves data (pipeline.cuh) and the others multiply.
// Parameter: PRECISE, to sum each step apart.
#include "pipeline.cuh"

namespace twin8 {
namespace sm90 {

constexpr int kGroupRows = TILE_ROWS * kTeams / GROUPS;
constexpr int kSlabsDown = kGroupRows / kSlabRows, kSlabsAcross = TILE_COLS / SLAB_COLS;
constexpr int kSlabs = kSlabsDown * kSlabsAcross;
static_assert(PRECISE ? !W_BLOCKS || kStepDepth % SLAB_COLS == 0 : !X_BLOCKS && !W_BLOCKS);

// One group's sums for one tile.
class GroupSums {
 public:
  // `wave` counts those that multiply.
  TWIN8_DEVICE GroupSums(const Product& p, const Work& work, int wave)
      : p_(p), work_(work), wave_(wave), top_(wave % kTeamWaves / kGroupWaves * kGroupRows) {}

  // Leaves the sums in the matrix unit throughout, and returns with the last step under way.
  TWIN8_DEVICE void multiply_fast(Cursor& cursor) {
    for (int step = 0; step < work_.steps; ++step, cursor.step()) {
      memory().stage_full[cursor.stage].wait(cursor.lap);
      open_batch();
      TWIN8_UNROLL
      for (int s = 0; s < kSlabs; ++s) start(slabs_[s], s, cursor.stage, step > 0);
      close_batch();
      await_batches<1>();
      if (step > 0) release(cursor.previous());
    }
  }

  TWIN8_DEVICE void await_last_step(const Cursor& cursor) {
    await_batches<0>();
    release(cursor.previous());
    TWIN8_UNROLL
    for (Slab& slab : slabs_) slab.settle();
  }

  // While this group adds a step's sums to its own, the other has the matrix unit.
  TWIN8_DEVICE void multiply_precisely(Cursor& cursor) {
    StepScales<2 * kSlabsDown, kSlabsAcross> scales(
        p_, work_, [&](int r) { return work_.row + row(r); },
        [&](int across) { return work_.col + across * SLAB_COLS; });
    TWIN8_UNROLL
    for (Slab& slab : slabs_) slab = {};
    Slab of_step;
    for (int step = 0; step < work_.steps; ++step, cursor.step()) {
      scales.advance(work_, step);
      memory().stage_full[cursor.stage].wait(cursor.lap);
      TWIN8_UNROLL
      for (int s = 0; s < kSlabs; ++s) {
        open_batch();
        start(of_step, s, cursor.stage, false);
        close_batch();
        await_batches<0>();
        of_step.settle();
        if (s == kSlabs - 1) release(cursor.stage);
        TWIN8_UNROLL
        for (int i = 0; i < 4 * Slab::kRuns; ++i) {
          const int run = i / 4, line = i / 2 % 2, c = i % 2;
          scales.add(slabs_[s].at[run][line][c], of_step.at[run][line][c],
                     s / kSlabsAcross * 2 + line, s % kSlabsAcross);
        }
      }
    }
  }

  // Straight from registers, to a result of any shape and dtype.
  TWIN8_DEVICE void write(const TileTerms& terms) const {
    TWIN8_UNROLL
    for (int run = 0; run < TILE_COLS / 8; ++run) {
      const int col = Slab::own_run(run);
      const ColumnTerms columns[] = {terms.of_column(col), terms.of_column(col + 1)};
      TWIN8_UNROLL
      for (int r = 0; r < 2 * kSlabsDown; ++r) {
        write_sums<2>(p_, work_.split, work_.row + row(r), work_.col + col, pair(r, run),
                      terms.row_scales[row(r)], columns);
      }
    }
  }

#if STAGED_OUTPUT
  // To shared memory, for the copy engine.
  TWIN8_DEVICE void stage(const TileTerms& terms) const {
    TWIN8_UNROLL
    for (int i = 0; i < kSlabsDown * TILE_COLS / kBoxCols; ++i) {
      stage_box(terms, i % kSlabsDown, i / kSlabsDown);
    }
    publish_to_copy_engine();
  }

 private:
  // This wave's rows of it, in squares of 16. All are finished first, as no load may pass a store.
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
      store_matrices(line + 16 * (piece ^ lane() % 8), pairs[square]);
    }
  }

  TWIN8_DEVICE u32 finished_pair(const TileTerms& terms, int r, int run) const {
    const float *sums = pair(r, run), of_row = terms.row_scales[row(r)];
    const int col = Slab::own_run(run);
    return OUTPUT::pair(finished(sums[0], of_row, terms.of_column(col)),
                        finished(sums[1], of_row, terms.of_column(col + 1)));
  }
#endif

 private:
  // Within the tile, this wave's first row of a slab.
  TWIN8_DEVICE int wave_top(int down) const {
    return top_ + down * kSlabRows + wave_ % kGroupWaves * kWaveRows;
  }

  // Of this lane's rows, the r-th, and its two sums in one of the tile's runs.
  TWIN8_DEVICE int row(int r) const { return wave_top(r / 2) + Slab::own_line(r % 2); }
  TWIN8_DEVICE const float* pair(int r, int run) const {
    return slabs_[r / 2 * kSlabsAcross + run / Slab::kRuns].at[run % Slab::kRuns][r % 2];
  }

  TWIN8_DEVICE void start(Slab& sums, int slab, u32 stage, bool keeps) const {
    const Stage& operands = memory().stages[stage];
    sums.start_adding(operand_at(operands.x[top_ + slab / kSlabsAcross * kSlabRows]),
                      operand_at(operands.w[slab % kSlabsAcross * SLAB_COLS]), keeps);
  }

  // Every block of the cluster writes to this block's stages.
  TWIN8_DEVICE static void release(u32 stage) {
    Barrier& free = memory().stage_free[stage];
    if (lane() < kCluster) kCluster == 1 ? free.arrive() : free.arrive_in(lane());
  }

  const Product& p_;
  const Work& work_;
  int wave_, top_;
  Slab slabs_[kSlabs];
};

TWIN8_DEVICE void multiply(const Product& p, int wave) {
  const int team = PINGPONG ? wave / kTeamWaves : 0;
  Cursor cursor;
  for_each_tile(p, [&](const Work& work, u32 count) {
    if (count % kTeams != team) return cursor.skip(work.steps);
    // What the teams hand on to one another, the first has from the start.
    const u32 parity = count / kTeams % 2, handed_on = parity ^ (team == 0);
    // One team's epilogue runs under the other's products.
    if constexpr (PINGPONG) memory().turn[team].wait(handed_on);
    GroupSums sums(p, work, wave);
    PRECISE ? sums.multiply_precisely(cursor) : sums.multiply_fast(cursor);
    if constexpr (PINGPONG) memory().turn[1 - team].arrive_as_wave();
    if constexpr (!PRECISE) sums.await_last_step(cursor);

    if constexpr (!PARTIAL) memory().terms_full[team].wait(parity);
#if STAGED_OUTPUT
    memory().results_free[team].wait(handed_on);
    sums.stage(memory().terms[team]);
    memory().results_full.arrive_as_wave();
#else
    sums.write(memory().terms[team]);
#endif
    if constexpr (!PARTIAL) memory().terms_free[team].arrive_as_wave();
  });
}

}  // namespace sm90

TWIN8_KERNEL((1 + GROUPS) * sm90::kGroupWaves * kWave)
gemm_hopper(const __grid_constant__ sm90::TensorMap x, const __grid_constant__ sm90::TensorMap w,
            const __grid_constant__ sm90::TensorMap out, const __grid_constant__ Product p) {
  using namespace sm90;
  // An equal share is 168 registers a thread, and the sums alone may need more.
  constexpr bool kNeedsRegisters = GROUPS == 2 && (kSlabs + PRECISE) * SLAB_COLS / 2 > 96;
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

  if (wave < kGroupWaves) {
    if constexpr (kNeedsRegisters) give_up_registers_beyond<40>();
    if (wave == 0) fetch_operands(p, x, w);
    if (wave == 1 && !PARTIAL) fetch_terms(p);
#if STAGED_OUTPUT
    if (wave == 2) send_results(p, out);
#endif
  } else {
    if constexpr (kNeedsRegisters) take_registers_up_to<232>();
    multiply(p, wave - kGroupWaves);
  }
}

}  // namespace twin8
