// One wave's part of an FP8 GEMM's output tile, with its block scales and its epilogue.
//
// Parameters: TILE_ROWS and TILE_COLS; WAVES_DOWN; X_MANTISSA and W_MANTISSA, 3 for e4m3 and 2 for
// e5m2; W_BY_ROW, if each row of w has its own scales.
#pragma once

#include "loaders.cuh"

namespace twin8 {

using matrix::kLines;
using matrix::kRun;
using matrix::kSide;

// Each wave holds kDown by kAcross accumulator fragments, each kSide by kSide.
constexpr int kWavesAcross = WAVES / WAVES_DOWN;
constexpr int kDown = TILE_ROWS / WAVES_DOWN / kSide, kAcross = TILE_COLS / kWavesAcross / kSide;
static_assert(kDown > 0 && kAcross > 0 && kTileK % TILE_COLS == 0);

// Rows and columns count from the tile's corner.
TWIN8_DEVICE int wave_top() { return thread_index() / kWave / kWavesAcross * kDown * kSide; }
TWIN8_DEVICE int wave_left() { return thread_index() / kWave % kWavesAcross * kAcross * kSide; }
TWIN8_DEVICE int own_row(int r) { return wave_top() + r / kLines * kSide + matrix::own_line(r % kLines); }
TWIN8_DEVICE int own_run(int run) { return wave_left() + run / kLines * kSide + matrix::own_run(run % kLines); }

// One K step of the kSide rows of x or w that a fragment needs.
struct StepOperand {
  static constexpr int kSlices = kTileK / matrix::kSliceBytes;

  matrix::Operand of_slice[kSlices];

  template <class Tile>
  TWIN8_DEVICE void read(int first_row, int fragment, int copy = 0) {
    TWIN8_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      of_slice[slice] = Tile::read(first_row, fragment, slice, copy);
    }
  }
};

// The block scales of a lane's rows and columns in one K step.
struct StepScales {
  static constexpr int kOfX = kDown * kLines, kOfW = W_BLOCKS && W_BY_ROW ? kAcross * kLines * kRun : 1;

  float x[kOfX], w[kOfW];
};

// The same as they are loaded. If each column has a scale, each lane loads one of its wave's.
struct LoadedScales {
  static_assert(StepScales::kOfW == 1 || kAcross * kSide <= kWave);

  float x[StepScales::kOfX], w[1];

  TWIN8_DEVICE StepScales arrived() const {
    constexpr bool kByColumn = StepScales::kOfW > 1;
    StepScales scales;
    TWIN8_UNROLL
    for (int r = 0; r < StepScales::kOfX; ++r) scales.x[r] = kByColumn ? x[r] : x[r] * w[0];
    TWIN8_UNROLL
    for (int c = 0; c < StepScales::kOfW; ++c) {
      const int lane = c / kRun / kLines * kSide + matrix::own_run(c / kRun % kLines) + c % kRun;
      scales.w[c] = kByColumn ? from_bits(from_lane(to_bits(w[0]), lane)) : 1.0f;
    }
    return scales;
  }
};

class StepScalesLoader {
 public:
  TWIN8_DEVICE StepScalesLoader(const Gemm& p, const Work& work)
      : x_(p.x_scale, p.x_grid, work.row, p.rows, work, [](int r) { return own_row(r); }),
        w_(p.w_scale, p.w_grid, work.col, p.cols, work,
           [](int) { return W_BY_ROW ? wave_left() + thread_index() % (kAcross * kSide) : 0; }) {}

  TWIN8_DEVICE LoadedScales next() {
    LoadedScales scales;
    x_.next(scales.x);
    w_.next(scales.w);
    return scales;
  }

 private:
  ScaleLoader<StepScales::kOfX, X_BLOCKS> x_;
  ScaleLoader<1, W_BLOCKS> w_;
};

class Accumulator {
 public:
  // A K step is summed apart if it has scales, or if the tensor cores would lose its low bits.
  static constexpr bool kSumsApart = X_BLOCKS || W_BLOCKS || !matrix::kFp8SumsInFp32;

  // Issues one fragment's MMAs. What it gives goes to finish(), best after the next fragment's.
  TWIN8_DEVICE matrix::Accumulator start(int down, int across, const StepOperand& x,
                                         const StepOperand& w) const {
    matrix::Accumulator sums = kSumsApart ? matrix::Accumulator{} : fragments_[down][across];
    TWIN8_UNROLL
    for (int s = 0; s < StepOperand::kSlices; ++s) {
      matrix::add_fp8<X_MANTISSA, W_MANTISSA>(sums, x.of_slice[s], w.of_slice[s]);
    }
    return sums;
  }

  TWIN8_DEVICE void finish(int down, int across, const matrix::Accumulator& sums,
                           const StepScales& scales) {
    if constexpr (!kSumsApart) fragments_[down][across] = sums;
    TWIN8_UNROLL
    for (int i = 0; kSumsApart && i < kLines * kLines * kRun; ++i) {
      const int line = i / kRun / kLines, run = i / kRun % kLines, c = i % kRun;
      float& sum = fragments_[down][across].at[line][run][c];
      add_step(sum, sums.at[line][run][c], scales.x[down * kLines + line],
               scales.w[((across * kLines + run) * kRun + c) % StepScales::kOfW]);
      sum = matrix::unpaired(sum);
    }
  }

  TWIN8_DEVICE void write(const Gemm& p, const Work& work) const {
    float row_scales[kDown * kLines];
    TWIN8_UNROLL
    for (int r = 0; r < kDown * kLines; ++r) row_scales[r] = row_scale(p, work.row + own_row(r));
    TWIN8_UNROLL
    for (int run = 0; run < kAcross * kLines; ++run) {
      const int col = work.col + own_run(run);
      ColumnTerms columns[kRun];
      TWIN8_UNROLL
      for (int c = 0; c < kRun; ++c) columns[c] = column_terms(p, col + c);
      TWIN8_UNROLL
      for (int r = 0; r < kDown * kLines; ++r) {
        const float* acc = fragments_[r / kLines][run / kLines].at[r % kLines][run % kLines];
        write_outputs<kRun>(p, work.split, work.row + own_row(r), col, acc, row_scales[r], columns);
      }
    }
  }

 private:
  matrix::Accumulator fragments_[kDown][kAcross] = {};
};

}  // namespace twin8
