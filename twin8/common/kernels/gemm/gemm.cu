// The portable FP8 GEMM: one tile per block, using the platform's MMA or MFMA.
//
// The next K step's operands are loaded into registers while the current step is multiplied from
// shared memory.
// Parameters: TILE_ROWS and TILE_COLS; X_MANTISSA and W_MANTISSA, 3 for e4m3 and 2 for e5m2;
// W_BY_ROW, if each row of w has its own scales.
#include "../../platform/matrix.cuh"
#include "../block.cuh"
#include "gemm.cuh"

namespace twin8 {

using matrix::kLines;
using matrix::kRun;
using matrix::kSide;
using matrix::Piece;

constexpr int kRowPieces = kTileK / sizeof(Piece);
constexpr int kSlices = kTileK / matrix::kMmaK;

// Each wave holds kDown by kAcross accumulator fragments, each kSide by kSide.
constexpr int kWavesDown = TILE_ROWS > 2 * kSide ? 2 : 1, kWavesAcross = WAVES / kWavesDown;
constexpr int kDown = TILE_ROWS / kWavesDown / kSide, kAcross = TILE_COLS / kWavesAcross / kSide;
static_assert(kDown > 0 && kAcross > 0 && kTileK % TILE_COLS == 0);

// One K step of kRows rows of an operand, on its way from global memory to the tensor cores.
template <int kRows, class Name>
class OperandTile {
 public:
  // Rows past the end repeat the last row, and elements past K are zero.
  TWIN8_DEVICE void fetch(const u8* data, i64 pitch, int first_row, int rows, int step, int k) {
    const int at = step * kTileK + own_piece() * sizeof(Piece);
    TWIN8_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      const u8* row = data + smaller(first_row + own_row(turn), rows - 1) * pitch;
      fetched_[turn] = has_row(turn) && at < k ? load_words<4>(row + at) : Piece{};
    }
  }

  TWIN8_DEVICE void share() const {
    TWIN8_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      if (has_row(turn)) store(place(own_row(turn), own_piece()), fetched_[turn]);
    }
  }

  TWIN8_DEVICE static void read(matrix::Operand (&slices)[kSlices], int first_row) {
    TWIN8_UNROLL
    for (int i = 0; i < kSlices * kLines; ++i) {
      const int slice = i / kLines, line = i % kLines;
      const int piece = slice * kRowPieces / kSlices + matrix::own_piece();
      slices[slice].of_line[line] = load_words<4>(place(first_row + matrix::own_line(line), piece));
    }
  }

 private:
  static constexpr int kRowsATurn = kThreads / kRowPieces;
  static constexpr int kTurns = (kRows + kRowsATurn - 1) / kRowsATurn;

  struct Storage {
    Piece rows[kRows][kRowPieces];
  };

  TWIN8_DEVICE static int own_piece() { return thread_index() % kRowPieces; }
  TWIN8_DEVICE static int own_row(int turn) { return turn * kRowsATurn + thread_index() / kRowPieces; }
  TWIN8_DEVICE static bool has_row(int turn) { return kRows >= kRowsATurn || own_row(turn) < kRows; }

  // Swizzled to avoid bank conflicts, both between the halves of two rows and between the same
  // piece of eight rows.
  TWIN8_DEVICE static Piece* place(int row, int piece) {
    return &shared<Storage>().rows[row][piece ^ ((row & 1) << 2 | (row >> 1 & 3))];
  }

  Piece fetched_[kTurns];
};

// The block scales of a thread's kRows rows and kCols columns, fetched one K step ahead.
template <int kRows, int kCols>
struct StepScales {
  float x[kRows], w[kCols];

  template <class RowOf, class ColOf>
  TWIN8_DEVICE void fetch(const Gemm& p, int step, RowOf row_of, ColOf col_of) {
    TWIN8_UNROLL
    for (int r = 0; r < kRows; ++r) x[r] = X_BLOCKS ? load<float>(p.scale_of_row(row_of(r), step)) : 1;
    TWIN8_UNROLL
    for (int c = 0; c < kCols; ++c) w[c] = W_BLOCKS ? load<float>(p.scale_of_col(col_of(c), step)) : 1;
  }
};

// One wave's part of the output tile.
class Accumulator {
 public:
  using X = OperandTile<TILE_ROWS, struct OfX>;
  using W = OperandTile<TILE_COLS, struct OfW>;

  TWIN8_DEVICE Accumulator(const Gemm& p, const Work& work) : p_(p), work_(work) { fetch_scales(0); }

  TWIN8_DEVICE void multiply(int step) {
    scales_ = next_scales_;
    fetch_scales(smaller(step + 1, work_.steps - 1));
    matrix::Operand w[kAcross][kSlices], x[kSlices];
    TWIN8_UNROLL
    for (int across = 0; across < kAcross; ++across) W::read(w[across], left() + across * kSide);
    TWIN8_UNROLL
    for (int down = 0; down < kDown; ++down) {
      X::read(x, top() + down * kSide);
      TWIN8_UNROLL
      for (int across = 0; across < kAcross; ++across) add_fragment(down, across, x, w[across]);
    }
  }

  TWIN8_DEVICE void write() const {
    TWIN8_UNROLL
    for (int run = 0; run < kAcross * kLines; ++run) {
      const int col = work_.col + run_start(run);
      ColumnTerms columns[kRun];
      TWIN8_UNROLL
      for (int c = 0; c < kRun; ++c) columns[c] = column_terms(p_, col + c);
      TWIN8_UNROLL
      for (int r = 0; r < kDown * kLines; ++r) {
        const float* acc = fragments_[r / kLines][run / kLines].at[r % kLines][run % kLines];
        const int at = work_.row + row(r);
        write_outputs<kRun>(p_, work_.split, at, col, acc, row_scale(p_, at), columns);
      }
    }
  }

 private:
  TWIN8_DEVICE static int top() { return thread_index() / kWave / kWavesAcross * kDown * kSide; }
  TWIN8_DEVICE static int left() { return thread_index() / kWave % kWavesAcross * kAcross * kSide; }
  TWIN8_DEVICE static int row(int r) {
    return top() + r / kLines * kSide + matrix::own_line(r % kLines);
  }

  TWIN8_DEVICE static int run_start(int run) {
    return left() + run / kLines * kSide + matrix::own_run(run % kLines);
  }

  TWIN8_DEVICE void fetch_scales(int step) {
    next_scales_.fetch(
        p_, work_.first_step + step, [&](int r) { return work_.row + row(r); },
        [&](int c) { return work_.col + (W_BY_ROW ? run_start(c / kRun) + c % kRun : 0); });
  }

  TWIN8_DEVICE void add_fragment(int down, int across, const matrix::Operand (&x)[kSlices],
                                 const matrix::Operand (&w)[kSlices]) {
    matrix::Accumulator of_step = {};
    TWIN8_UNROLL
    for (int s = 0; s < kSlices; ++s) matrix::add_fp8<X_MANTISSA, W_MANTISSA>(of_step, x[s], w[s]);
    TWIN8_UNROLL
    for (int i = 0; i < kLines * kLines * kRun; ++i) {
      const int line = i / kRun / kLines, run = i / kRun % kLines, c = i % kRun;
      const int own_col = W_BY_ROW ? (across * kLines + run) * kRun + c : 0;
      add_step(fragments_[down][across].at[line][run][c], of_step.at[line][run][c],
               scales_.x[down * kLines + line], scales_.w[own_col]);
    }
  }

  const Gemm& p_;
  const Work& work_;
  StepScales<kDown * kLines, W_BY_ROW ? kAcross * kLines * kRun : 1> scales_, next_scales_;
  matrix::Accumulator fragments_[kDown][kAcross] = {};
};

TWIN8_KERNEL(kThreads) gemm(Gemm p) {
  const Work work = p.work(block_index(), TILE_ROWS, TILE_COLS);
  Accumulator::X x;
  Accumulator::W w;
  const auto fetch = [&](int step) {
    x.fetch(p.x, p.x_pitch, work.row, p.rows, work.first_step + step, p.k);
    w.fetch(p.w, p.w_pitch, work.col, p.cols, work.first_step + step, p.k);
  };
  await_earlier_kernels();
  start_next_kernel();

  fetch(0);
  Accumulator acc(p, work);
  for (int step = 0; step < work.steps; ++step) {
    x.share();
    w.share();
    block_barrier();
    if (step + 1 < work.steps) fetch(step + 1);
    acc.multiply(step);
    block_barrier();
  }
  acc.write();
}

}  // namespace twin8
