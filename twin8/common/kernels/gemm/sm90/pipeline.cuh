// The Hopper GEMM's pipeline: its shared memory, its tile loop and its four producer waves.
//
// Parameters: TILE_ROWS and TILE_COLS; GROUPS, the number of consumer warpgroups; PINGPONG, if
// those alternate between whole tiles instead of sharing each; STAGES; CLUSTER_ROWS by
// CLUSTER_COLS, the blocks that share loads by multicast; STAGED_OUTPUT, if results are stored by
// TMA; SHARED_BYTES; W_BY_ROW and HAS_BIAS.
#pragma once

#include "../gemm.cuh"
#include "../../../platform/sm90/ring.cuh"
#include "../../../platform/sm90/wgmma.cuh"

namespace twin8::sm90 {

constexpr int kCluster = CLUSTER_ROWS * CLUSTER_COLS;
constexpr int kTeams = PINGPONG ? GROUPS : 1;  // a team is the warpgroups that share a tile
constexpr int kTeamWaves = GROUPS * kWarpgroupWaves / kTeams;
constexpr int kWaveRows = kWgmmaRows / kWarpgroupWaves;

struct alignas(1024) Stage {
  u8 x[TILE_ROWS][kBoxBytes];
  u8 w[TILE_COLS][kBoxBytes];
};

constexpr bool kHasBlocks = X_BLOCKS || W_BLOCKS;
// The columns that share a block scale in every tile. A tile of 192 may start in mid-block.
constexpr int kScaleCols = W_BLOCKS && W_BY_ROW ? 1 : WGMMA_N & -WGMMA_N;

// The block scales of one K step.
struct alignas(16) StepScales {
  static constexpr int kOfX = X_BLOCKS ? TILE_ROWS : 4, kOfW = TILE_COLS / kScaleCols;

  float x[kOfX], w[kOfW];

  // The column of w[i]. If each has a scale, the four that a lane needs of 16 lie together.
  TWIN8_DEVICE static int column_at(int i) {
    return kScaleCols > 1 ? i * kScaleCols : i / 16 * 16 + i / 2 % 2 * 8 + i / 4 % 4 * 2 + i % 2;
  }
};

constexpr int kBoxCols = kBoxBytes / 2;  // of results

// The epilogue's scales and biases. It is bound by shared memory bandwidth, so it does not reload a
// term that is the same for all columns.
struct TileTerms {
  alignas(8) float scales[TILE_COLS], biases[HAS_BIAS ? TILE_COLS : 1];
  float row_scales[TILE_ROWS];

  TWIN8_DEVICE ColumnTerms of_column(int col) const {
    return {W_BLOCKS ? 1.0f : scales[W_BY_ROW ? col : 0], HAS_BIAS ? biases[col] : 0.0f};
  }
};

struct Shared {
  Stage stages[STAGES];
#if STAGED_OUTPUT
  u8 results[TILE_COLS / kBoxCols][TILE_ROWS][kBoxBytes];
#endif
  // Two rounds of the ring, so that a warpgroup can release a stage before it has used the scales.
  StepScales scales[kHasBlocks ? 2 * STAGES : 1];
  TileTerms terms[kTeams];
  Barrier stage_full[STAGES], stage_free[STAGES];
  Barrier terms_full[kTeams], terms_free[kTeams], turn[kTeams];
  Barrier results_full, results_free[kTeams];  // free for that team

  TWIN8_DEVICE StepScales& scales_at(const Cursor& cursor) {
    return scales[kHasBlocks ? 2 * cursor.stage + cursor.phase : 0];
  }

  TWIN8_DEVICE void set_up_barriers() {
    for (int stage = 0; stage < STAGES; ++stage) {
      stage_full[stage].set_up(1 + kHasBlocks * kWave);
      stage_free[stage].set_up(kTeamWaves * kCluster);
    }
    for (int team = 0; team < kTeams; ++team) {
      terms_full[team].set_up(kWave);
      terms_free[team].set_up(kTeamWaves);
      results_free[team].set_up(1);
      turn[team].set_up(kTeamWaves);
    }
    results_full.set_up(kTeamWaves);
    fence_for_tma();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES && kTileK == kBoxBytes);

TWIN8_DEVICE Shared& memory() { return dynamic_shared<Shared>(); }

TWIN8_DEVICE int rank_down() { return block_index() % kCluster / CLUSTER_COLS; }
TWIN8_DEVICE int rank_across() { return block_index() % CLUSTER_COLS; }

// The persistent tile loop: a whole wave calls `use(work, count)` for each of this block's tiles.
// In a cluster, a tile may lie outside the result. Locating a tile takes a long chain of divisions,
// so each lane locates one of the next 32.
template <class Use>
TWIN8_DEVICE void for_each_tile(const Gemm& p, Use use) {
  const u32 clusters = gridDim.x / kCluster, tiles = p.scheduler.count();
  Work ahead;
  for (u32 count = 0, i = block_index() / kCluster; i < tiles; ++count, i += clusters) {
    if (count % kWave == 0) {
      const u32 own = smaller(i + lane() * clusters, tiles - 1);
      ahead = p.scheduler.work(own, CLUSTER_ROWS * TILE_ROWS, CLUSTER_COLS * TILE_COLS);
    }
    const int row = from_lane(ahead.row, count) + rank_down() * TILE_ROWS;
    const int col = from_lane(ahead.col, count) + rank_across() * TILE_COLS;
    Work work = p.scheduler.work_at(row, col, kHasSplits ? from_lane(ahead.split, count) : 0);
    if constexpr (GROUPING == kByRows) {
      work.group = from_lane(ahead.group, count);
      work.end_row = from_lane(ahead.end_row, count);
    }
    use(work, count);
  }
}

// kSharers blocks, whose cluster ranks differ by kRanksApart, need the same rows. Each loads a part
// of them and multicasts it.
template <int kSharers, int kRanksApart, int kRows>
TWIN8_DEVICE void load_part(const TensorMap& map, u8 (&rows)[kRows][kBoxBytes], int part,
                            int first_row, int k, Barrier& landed, CachePolicy policy) {
  if constexpr (kSharers == 1) return map.load(rows, first_row, k, landed, policy);
  constexpr u32 kRanks = ((1 << kSharers * kRanksApart) - 1) / ((1 << kRanksApart) - 1);
  const int first_rank = block_index() % kCluster - part * kRanksApart;
  const int row = part * (kRows / kSharers);
  map.load_multicast(kRanks << first_rank, rows[row], first_row + row, k, landed);
}

// Run by one wave, which fills the ring of stages.
TWIN8_DEVICE void fetch_operands(const Gemm& p, const TensorMap& x, const TensorMap& w) {
  // TMA is slow to zero-fill missing rows, so if M is less than the tile's height, so is x's box.
  // The rest of its stage holds garbage, which only reaches accumulators that are never written.
  const int x_rows = CLUSTER_COLS == 1 ? smaller(p.rows, TILE_ROWS) : TILE_ROWS;
  const CachePolicy of_x(false), of_w(p.rows <= TILE_ROWS);
  Cursor cursor;
  for_each_tile(p, [&](const Work& work, u32) {
    const int w_row = work.col + work.group * p.of_group.w_rows, w_k = work.group * p.of_group.w_k;
    for (int step = 0; step < work.steps; ++step, cursor.step()) {
      Stage& stage = memory().stages[cursor.stage];
      Barrier& full = memory().stage_full[cursor.stage];
      const int k = (work.first_step + step) * kTileK;
      memory().stage_free[cursor.stage].wait(cursor.phase ^ 1);
      if (!is_elected()) continue;
      full.arrive_and_expect((x_rows + TILE_COLS) * kBoxBytes);
      load_part<CLUSTER_ROWS, CLUSTER_COLS>(w, stage.w, rank_down(), w_row, w_k + k, full, of_w);
      load_part<CLUSTER_COLS, 1>(x, stage.x, rank_across(), work.row, k, full, of_x);
    }
  });
  // The block must outlive the last arrivals from its cluster.
  for (int stage = 0; kCluster > 1 && stage < STAGES; ++stage, cursor.step()) {
    memory().stage_free[cursor.stage].wait(cursor.phase ^ 1);
  }
}

// A lane's share of the N scales that one operand has in each K step of a tile. Their wave competes
// with the consumers for issue slots, so all addresses but a step's first are computed once a tile.
template <int N>
class ScaleCopies {
 public:
  // `scale_of(i)` gives the address of the i-th in the first step.
  template <class ScaleOf>
  TWIN8_DEVICE ScaleCopies(ScaleOf scale_of, i64 step_stride) : first_(scale_of(0)), stride_(step_stride) {
    TWIN8_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) offsets_[turn] = scale_of(turn * kWave + lane()) - first_;
  }

  TWIN8_DEVICE void start_step(float (&scales)[N]) {
    TWIN8_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      const int i = turn * kWave + lane();
      if (N % kWave == 0 || i < N) copy_async(scales[i], first_ + offsets_[turn]);
    }
    first_ += stride_;
  }

 private:
  static constexpr int kTurns = (N + kWave - 1) / kWave;

  const float* first_;
  i64 stride_;
  u32 offsets_[kTurns];
};

// Run by one wave, which adds each K step's block scales to its stage. Their place is free a round
// before the stage is, so the copies start ahead of the wait.
TWIN8_DEVICE void fetch_scales(const Gemm& whole) {
  static_assert(STAGES >= 2);
  Cursor cursor;
  for_each_tile(whole, [&](const Work& work, u32) {
    const Gemm& p = whole.of(work);
    ScaleCopies<StepScales::kOfX> of_x(
        [&](int i) { return p.scale_of_row(work.row + i, work.first_step); }, p.x_grid.step_stride);
    ScaleCopies<StepScales::kOfW> of_w(
        [&](int i) { return p.scale_of_col(work.col + StepScales::column_at(i), work.first_step); },
        p.w_grid.step_stride);
    for (int step = 0; step < work.steps; ++step, cursor.step()) {
      if constexpr (X_BLOCKS) of_x.start_step(memory().scales_at(cursor).x);
      if constexpr (W_BLOCKS) of_w.start_step(memory().scales_at(cursor).w);
      memory().stage_free[cursor.stage].wait(cursor.phase ^ 1);
      memory().stage_full[cursor.stage].arrive_after_copies();
    }
  });
  await_copies();
}

// Run by one wave, which loads the epilogue's scales and biases during the tile's mainloop.
TWIN8_DEVICE void fetch_terms(const Gemm& whole) {
  for_each_tile(whole, [&](const Work& work, u32 count) {
    const Gemm& p = whole.of(work);
    const int team = count % kTeams;
    TileTerms& terms = memory().terms[team];
    memory().terms_free[team].wait(count / kTeams % 2 ^ 1);
    TWIN8_UNROLL
    for (int first = 0; first < TILE_COLS; first += kWave) {
      const ColumnTerms column = column_terms(p, work.col + first + lane());
      terms.scales[first + lane()] = column.scale;
      if (HAS_BIAS) terms.biases[first + lane()] = column.bias;
    }
    TWIN8_UNROLL
    for (int first = 0; first < TILE_ROWS; first += kWave) {
      terms.row_scales[first + lane()] = row_scale(p, work.row + first + lane());
    }
    memory().terms_full[team].arrive();
  });
}

#if STAGED_OUTPUT
// Run by one wave, for a tile that its group ends in. TMA would also write the next group's rows.
TWIN8_DEVICE void send_rows(const Gemm& p, const Work& work, int first_row, int rows) {
  constexpr int kOfBox = kBoxBytes / 16, kOfRow = TILE_COLS / 8;  // 16-byte pieces
  constexpr int kInFlight = 4;  // the WGMMAs keep shared memory busy, so a load from it is slow
  u16* corner = static_cast<u16*>(p.out) + i64(first_row) * p.cols + work.col;
  TWIN8_ROLLED
  for (int first = lane(); first < rows * kOfRow; first += kInFlight * kWave) {
    Words<4> pieces[kInFlight];
    TWIN8_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const u32 row = u32(first + i * kWave) / kOfRow % TILE_ROWS, piece = u32(first + i * kWave) % kOfRow;
      pieces[i] = load<Words<4>>(memory().results[piece / kOfBox][row] + 16 * (piece % kOfBox ^ row % 8));
    }
    TWIN8_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int row = u32(first + i * kWave) / kOfRow, col = 8 * (u32(first + i * kWave) % kOfRow);
      if (row < rows && work.col + col < p.cols) store(corner + i64(row) * p.cols + col, pieces[i]);
    }
  }
}

// Run by one wave, which stores a tile's results by TMA during the next tile's mainloop.
TWIN8_DEVICE void send_results(const Gemm& p, const TensorMap& out) {
  for_each_tile(p, [&](const Work& work, u32 count) {
    const int first_row = work.split * p.rows + work.row, rows = p.of(work).rows - work.row;
    memory().results_full.wait(count % 2);
    if (GROUPING != kDense && rows < TILE_ROWS) {
      send_rows(p, work, first_row, rows);
      return memory().results_free[(count + 1) % kTeams].arrive_as_wave();
    }
    if (!is_elected()) return;
    TWIN8_UNROLL
    for (int box = 0; box < TILE_COLS / kBoxCols; ++box) {
      out.store(memory().results[box], first_row, work.col + box * kBoxCols);
    }
    tma_store_wait();
    memory().results_free[(count + 1) % kTeams].arrive();
  });
}
#endif

}  // namespace twin8::sm90
