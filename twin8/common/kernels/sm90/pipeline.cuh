// How a Hopper block's waves share their work and their memory, and the two that fetch for the rest.
//
// Parameters: TILE_ROWS and TILE_COLS; GROUPS of four waves that multiply; PINGPONG, if those take
// turns at whole tiles and do not share each; STAGES; CLUSTER_ROWS by CLUSTER_COLS blocks that share
// their loads; STAGED_OUTPUT, if results leave through the copy engine; SHARED_BYTES.
#pragma once

#include "../product.cuh"
#include "wgmma.cuh"

namespace twin8::sm90 {

constexpr int kCluster = CLUSTER_ROWS * CLUSTER_COLS;
constexpr int kTeams = PINGPONG ? GROUPS : 1;  // a team works on one tile
constexpr int kTeamWaves = GROUPS * kGroupWaves / kTeams;
constexpr int kWaveRows = kSlabRows / kGroupWaves;

struct alignas(1024) Stage {
  u8 x[TILE_ROWS][kBoxBytes];
  u8 w[TILE_COLS][kBoxBytes];
};

// Of results: one is filled while the other leaves.
struct alignas(1024) WaveBoxes {
  u8 rows[2][kWaveRows][kBoxBytes];
};

struct TileTerms {
  alignas(16) ColumnTerms columns[TILE_COLS];
  float row_scales[TILE_ROWS];
};

struct Shared {
  Stage stages[STAGES];
#if STAGED_OUTPUT
  WaveBoxes boxes[GROUPS * kGroupWaves];
#endif
  TileTerms terms[kTeams];
  Barrier stage_full[STAGES], stage_free[STAGES];
  Barrier terms_full[kTeams], terms_free[kTeams], turn[kTeams];

  TWIN8_DEVICE void set_up_barriers() {
    for (int stage = 0; stage < STAGES; ++stage) {
      stage_full[stage].set_up(1);
      stage_free[stage].set_up(kTeamWaves * kCluster);
    }
    for (int team = 0; team < kTeams; ++team) {
      terms_full[team].set_up(kWave);
      terms_free[team].set_up(kTeamWaves * kWave);
      turn[team].set_up(kTeamWaves);
    }
    publish_to_copy_engine();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES && kStepDepth == kBoxBytes);

TWIN8_DEVICE Shared& memory() { return dynamic_shared<Shared>(); }

// A place in the ring of stages.
struct Cursor {
  u32 stage = 0, lap = 0;  // only the lap's parity is kept

  TWIN8_DEVICE void step() {
    const bool wraps = stage == STAGES - 1;
    stage = wraps ? 0 : stage + 1;
    lap ^= wraps;
  }

  TWIN8_DEVICE void skip(u32 steps) {
    lap ^= (stage + steps) / STAGES % 2;
    stage = (stage + steps) % STAGES;
  }
};

TWIN8_DEVICE int rank_down() { return block_index() % kCluster / CLUSTER_COLS; }
TWIN8_DEVICE int rank_across() { return block_index() % CLUSTER_COLS; }

// Calls `use(work, count)` for each of this block's tiles. A cluster's may lie past the edges.
template <class Use>
TWIN8_DEVICE void for_each_tile(const Product& p, Use use) {
  u32 count = 0;
  for (u32 i = block_index() / kCluster; i < p.work_count(); i += gridDim.x / kCluster) {
    Work work = p.work(i, CLUSTER_ROWS * TILE_ROWS, CLUSTER_COLS * TILE_COLS);
    work.row += rank_down() * TILE_ROWS;
    work.col += rank_across() * TILE_COLS;
    use(work, count++);
  }
}

// kSharers blocks, kRanksApart from one another, need the same rows. Each loads a part for all.
template <int kSharers, int kRanksApart, int kRows>
TWIN8_DEVICE void load_part(const TensorMap& map, u8 (&rows)[kRows][kBoxBytes], int part,
                            int first_row, int depth, Barrier& landed) {
  if constexpr (kSharers == 1) return map.load(rows, first_row, depth, landed);
  constexpr u32 kRanks = ((1 << kSharers * kRanksApart) - 1) / ((1 << kRanksApart) - 1);
  const int first_rank = block_index() % kCluster - part * kRanksApart;
  const int row = part * (kRows / kSharers);
  map.load_to_all(kRanks << first_rank, rows[row], first_row + row, depth, landed);
}

// By one thread.
TWIN8_DEVICE void fetch_operands(const Product& p, const TensorMap& x, const TensorMap& w) {
  Cursor cursor;
  for_each_tile(p, [&](const Work& work, u32) {
    for (int step = 0; step < work.steps; ++step, cursor.step()) {
      Stage& stage = memory().stages[cursor.stage];
      Barrier& full = memory().stage_full[cursor.stage];
      const int depth = (work.first_step + step) * kStepDepth;
      memory().stage_free[cursor.stage].wait(cursor.lap ^ 1);
      full.arrive_and_expect(sizeof(Stage));
      load_part<CLUSTER_ROWS, CLUSTER_COLS>(w, stage.w, rank_down(), work.col, depth, full);
      load_part<CLUSTER_COLS, 1>(x, stage.x, rank_across(), work.row, depth, full);
    }
  });
  // The block must outlive the last arrivals from its cluster.
  for (int stage = 0; kCluster > 1 && stage < STAGES; ++stage, cursor.step()) {
    memory().stage_free[cursor.stage].wait(cursor.lap ^ 1);
  }
}

// By one wave, while the tile is multiplied.
TWIN8_DEVICE void fetch_terms(const Product& p) {
  for_each_tile(p, [&](const Work& work, u32 count) {
    const int team = count % kTeams;
    TileTerms& terms = memory().terms[team];
    memory().terms_free[team].wait(count / kTeams % 2 ^ 1);
    TWIN8_UNROLL
    for (int first = 0; first < TILE_COLS; first += kWave) {
      terms.columns[first + lane()] = column_terms(p, work.col + first + lane());
    }
    TWIN8_UNROLL
    for (int first = 0; first < TILE_ROWS; first += kWave) {
      terms.row_scales[first + lane()] = row_scale(p, work.row + first + lane());
    }
    memory().terms_full[team].arrive();
  });
}

}  // namespace twin8::sm90
