// The portable GEMM with integer weights: one tile per block, using the platform's 16-bit MMA or
// MFMA. Weights are loaded directly into the registers of the wave that needs them, and x goes
// through shared memory. The next K step of both is loaded while the current one is multiplied.
// Parameters: TILE_ROWS and TILE_COLS.
#include "../block.cuh"
#include "int_gemm.cuh"

namespace twin8 {
namespace ints {

static_assert(WAVES == kStrips);  // each has its strip of every block across the tile
constexpr int kDown = TILE_ROWS / kSide, kAcross = TILE_COLS / kChannels;

TWIN8_DEVICE int own_strip() { return thread_index() / kWave; }

// One K step of the tile's rows of x.
class Activations {
 public:
  // Elements past M or K are zero.
  TWIN8_DEVICE void fetch(const Gemm& p, int first_row, int step) {
    const int at = step * kBlockK + own_piece() * kPieceElements;
    TWIN8_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      const int row = first_row + own_row(turn);
      const bool exists = row < p.rows && at < p.k;
      fetched_[turn] = exists ? load_words<4>(p.x + row * p.x_pitch + 2 * i64(at)) : Words<4>{};
    }
  }

  TWIN8_DEVICE void share() const {
    TWIN8_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      store(&shared<Storage>().rows[own_row(turn)][own_piece()], fetched_[turn]);
    }
  }

  TWIN8_DEVICE static matrix::Pairs read(int down, int slice) {
    matrix::Pairs pairs;
    TWIN8_UNROLL
    for (int i = 0; i < 2 * kLines; ++i) {
      const auto& row = shared<Storage>().rows[down * kSide + matrix::own_line(i % kLines)];
      pairs.at[i / kLines][i % kLines] = load<u32>(&row[2 * slice + i / kLines].word[matrix::own_piece()]);
    }
    return pairs;
  }

 private:
  static constexpr int kPieceElements = 8, kRowPieces = kBlockK / kPieceElements;
  static constexpr int kTurns = TILE_ROWS * kRowPieces / kThreads;

  struct Storage {
    Words<4> rows[TILE_ROWS][kRowPieces + 1];  // padded, so that rows start in different banks
  };

  TWIN8_DEVICE static int own_piece() { return thread_index() % kRowPieces; }
  TWIN8_DEVICE static int own_row(int turn) { return (turn * kThreads + thread_index()) / kRowPieces; }

  Words<4> fetched_[kTurns];
};

struct Weights {
  Strip strips[kAcross];

  TWIN8_DEVICE void fetch(const Gemm& p, int first_col, int step) {
    TWIN8_UNROLL
    for (int across = 0; across < kAcross; ++across) {
      strips[across].read(blocks_of(p, first_col + across * kChannels)[step], own_strip());
    }
  }
};

// One wave's part of the output tile.
class Accumulator {
 public:
  TWIN8_DEVICE void add_step(const Weights& w) {
    TWIN8_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      Accumulator of_group;
      TWIN8_UNROLL
      for (int slice = 0; slice < kGroupSlices; ++slice) {
        (GROUP ? of_group : *this).add_slice(w, group * kGroupSlices + slice);
      }
      if constexpr (GROUP != 0) add_scaled(of_group, w, group);
    }
  }

  TWIN8_DEVICE void write(const Gemm& p, const Work& work) const {
    TWIN8_UNROLL
    for (int across = 0; across < kAcross; ++across) {
      const Columns columns(p, work.col + across * kChannels + own_channel(own_strip()));
      TWIN8_UNROLL
      for (int i = 0; i < kDown * kLines * matrix::kRun; ++i) {
        const int down = i / matrix::kRun / kLines, run = i / matrix::kRun % kLines, r = i % matrix::kRun;
        columns.write(work.split, work.row + down * kSide + matrix::own_run(run) + r,
                      [&](int line) { return fragments_[across][down].at[line][run][r]; });
      }
    }
  }

 private:
  TWIN8_DEVICE void add_slice(const Weights& w, int slice) {
    matrix::Pairs x[kDown];
    TWIN8_UNROLL
    for (int down = 0; down < kDown; ++down) x[down] = Activations::read(down, slice);
    TWIN8_UNROLL
    for (int across = 0; across < kAcross; ++across) {
      const matrix::Pairs numbers = w.strips[across].unpack(slice);
      TWIN8_UNROLL
      for (int down = 0; down < kDown; ++down) {
        matrix::add_16_bit<INPUT::kIsBfloat>(fragments_[across][down], numbers, x[down]);
      }
    }
  }

  TWIN8_DEVICE void add_scaled(const Accumulator& of_group, const Weights& w, int group) {
    TWIN8_UNROLL
    for (int fragment = 0; fragment < kAcross * kDown; ++fragment) {
      const int across = fragment / kDown, down = fragment % kDown;
      TWIN8_UNROLL
      for (int i = 0; i < kLines * kLines * matrix::kRun; ++i) {
        const int line = i / matrix::kRun / kLines, run = i / matrix::kRun % kLines, r = i % matrix::kRun;
        float& sum = fragments_[across][down].at[line][run][r];
        sum = multiply_add(of_group.fragments_[across][down].at[line][run][r],
                           w.strips[across].scale(group, line), sum);
      }
    }
  }

  matrix::Accumulator fragments_[kAcross][kDown] = {};
};

}  // namespace ints

TWIN8_KERNEL(kThreads) int_gemm(Gemm p) {
  const Work work = p.work(block_index(), TILE_ROWS, TILE_COLS);
  ints::Activations x;
  ints::Weights next;
  const auto fetch = [&](int step) {
    next.fetch(p, work.col, work.first_step + step);
    x.fetch(p, work.row, work.first_step + step);
  };
  await_earlier_kernels();
  start_next_kernel();

  fetch(0);
  ints::Accumulator acc;
  for (int step = 0; step < work.steps; ++step) {
    const ints::Weights w = next;
    x.share();
    block_barrier();
    if (step + 1 < work.steps) fetch(step + 1);
    acc.add_step(w);
    block_barrier();
  }
  acc.write(p, work);
}

}  // namespace twin8
