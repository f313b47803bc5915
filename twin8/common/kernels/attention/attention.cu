// The shared attention kernel, using the platform's MMA or MFMA.
//
// A step has two phases. One multiplies by the keys in shared memory while the values are written
// there, and the other does the reverse. Each tile is in flight to registers for a whole step.
#include "../../platform/window.cuh"
#include "../shared_tile.cuh"
#include "attention.cuh"

namespace twin8 {

using matrix::kRun;
using matrix::kSide;
using matrix::kSliceBytes;
using matrix::Operand;
using matrix::Piece;

// Each wave has kDown fragments of kSide queries.
constexpr int kDown = kTokens / kSide / WAVES;

// Keys are permuted so that a lane's scores are already its operand for the GEMM with v.
TWIN8_DEVICE int key_of(int piece, int score) {
  constexpr int kBytes = sizeof(Piece);
  return piece * kBytes + tiles::token_in(score / kBytes * kSliceBytes + score % kBytes);
}

// They take that order on their way into shared memory, so that reading them has no bank conflicts.
struct K : SharedTile<kTokens, HEAD, K> {
  TWIN8_DEVICE static int source_of(int row, int byte) {
    const int fragment = row / kSide, run = row % kSide / (4 * kRun), piece = row / kRun % 4;
    return tiles::place_by_token(key_of(piece, 4 * fragment + run * kRun + row % kRun), byte);
  }
};

struct V : SharedTile<HEAD, kTokens, V> {
  TWIN8_DEVICE static int source_of(int row, int byte) { return tiles::place_by_channel(row, byte); }
};

// The tiles of k or of v, which pass through registers one after another.
template <class Tile>
class TileStream {
 public:
  TWIN8_DEVICE TileStream(const tiles::Tile* all, const Queries& queries)
      : first_(all + uniform(queries.first_kv_tile)), last_step_(uniform(queries.steps - 1)) {
    fetch();
  }

  // Writes one tile to shared memory, and starts to load the next.
  TWIN8_DEVICE void advance() {
    Tile::write(share_);
    fetch();
  }

 private:
  TWIN8_DEVICE void fetch() {
    // Past the end it loads the last again, which needs no branch.
    const Window window(first_ + smaller(step_++, last_step_), sizeof(tiles::Tile));
    TWIN8_UNROLL
    for (int turn = 0; turn < Tile::kTurns; ++turn) {
      share_.of_turn[turn] = window.at<Piece>(Tile::source_of(Tile::own_row(turn), Tile::own_byte()));
    }
    keep_order();
  }

  const tiles::Tile* first_;
  int step_ = 0, last_step_;
  typename Tile::Share share_;
};

// One fragment of a wave's queries, with its output accumulator.
class Rows {
 public:
  TWIN8_DEVICE Rows(const Attention& a, const Queries& queries, int down)
      : softmax_(a, queries, top(down)) {
    TWIN8_UNROLL
    for (int slice = 0; slice < K::kSlices; ++slice) {
      q_[slice] = matrix::read_operand<1>([&](int row, int piece) {
        const int byte = slice * kSliceBytes + piece * sizeof(Piece);
        return a.q[queries.q_tile].codes + tiles::place_by_token(top(down) + row, byte);
      });
    }
  }

  TWIN8_DEVICE void fetch_scales(int step) { softmax_.fetch_scales(step); }

  TWIN8_DEVICE void add_scores(int fragment, int slice, const Operand& keys) {
    if (slice == 0) scores_[fragment] = {};
    matrix::add_fp8<3, 3>(scores_[fragment], q_[slice], keys);
  }

  // Turns the scores into probabilities.
  TWIN8_DEVICE void weigh(int step) {
    conversion_ = softmax_.weigh(step, [&](int line, int i) -> float& { return score_at(line, i); },
                                 [](int i) { return key_of(matrix::own_piece(), i); });
    totals_ = {};
  }

  // A slice's probabilities are rounded at their first use, so that the next slice's exponentials
  // overlap with its MMAs. A row of ones beside the values gives their total.
  TWIN8_DEVICE void add_values(int fragment, int slice, const Operand& values) {
    if (fragment == 0) round_weights(slice);
    matrix::Accumulator& sums = kSumsApart ? of_step_[fragment] : acc_[fragment];
    if (slice == 0 && kSumsApart) sums = {};
    if (slice == 0 && !kSumsApart) rescale(fragment);
    matrix::add_fp8<3, 3>(sums, weights_, values);
    if (slice == V::kSlices - 1 && kSumsApart) rescale(fragment);
  }

  TWIN8_DEVICE void add_totals() {
    TWIN8_UNROLL
    for (int line = 0; line < kLines; ++line) softmax_.add_total(conversion_, line, totals_.at[line][0][0]);
  }

  TWIN8_DEVICE void write() const {
    softmax_.write([&](int line, int run) { return acc_[run / kLines].at[line][run % kLines]; },
                   [](int run) { return run / kLines * kSide + matrix::own_run(run % kLines); });
  }

 private:
  static constexpr bool kSumsApart = !matrix::kFp8SumsInFp32;

  TWIN8_DEVICE static int top(int down) { return (thread_index() / kWave * kDown + down) * kSide; }

  TWIN8_DEVICE float& score_at(int line, int i) { return scores_[i / 4].at[line][i % 4 / kRun][i % kRun]; }

  TWIN8_DEVICE void round_weights(int slice) {
    Operand ones;
    TWIN8_UNROLL
    for (int line = 0; line < kLines; ++line) {
      ones.of_line[line] = {kFourOnes, kFourOnes, kFourOnes, kFourOnes};
      weights_.of_line[line] =
          encode<sizeof(Piece)>([&](int byte) { return score_at(line, slice * sizeof(Piece) + byte); });
    }
    matrix::add_fp8<3, 3>(totals_, weights_, ones);
  }

  // Brings the accumulator to this step's units, and adds the step if that was summed apart.
  TWIN8_DEVICE void rescale(int fragment) {
    TWIN8_UNROLL
    for (int i = 0; i < 4 * kLines; ++i) {
      const int line = i / 4, run = i % 4 / kRun, c = i % kRun;
      const float factor = conversion_.of_total[line] * conversion_.of_v;
      float& sum = acc_[fragment].at[line][run][c];
      sum = kSumsApart ? multiply_add(sum, factor, of_step_[fragment].at[line][run][c]) : sum * factor;
      sum = matrix::unpaired(sum);
    }
  }

  Softmax softmax_;
  Softmax::Conversion conversion_;
  Operand q_[K::kSlices], weights_;
  matrix::Accumulator scores_[kTokens / kSide], totals_, of_step_[HEAD / kSide], acc_[HEAD / kSide] = {};
};

// All of a wave's queries, which share each operand that it reads.
class WaveRows {
 public:
  TWIN8_DEVICE WaveRows(const Attention& a, const Queries& queries)
      : first_(a, queries, 0), last_(a, queries, kDown - 1) {}

  template <class Use>
  TWIN8_DEVICE void each(Use use) {
    static_assert(kDown <= 2);
    use(first_);
    if constexpr (kDown == 2) use(last_);
  }

 private:
  Rows first_, last_;
};

// Calls `use(fragment, slice, operand)` for all of a tile, which it reads kAhead operands ahead.
// Fragments follow one another, so that no MMA waits for the one before it. Once the first MMAs
// have their operands, the other tile is replaced.
template <class Tile, class Other, class Use>
TWIN8_DEVICE void for_each_operand(TileStream<Other>& other, Use use) {
  constexpr int kFragments = Tile::kTileRows / kSide, kCount = kFragments * Tile::kSlices, kAhead = 2;
  Operand operands[kCount];
  TWIN8_UNROLL
  for (int next = 0; next < kCount + kAhead; ++next) {
    if (next < kCount) operands[next] = Tile::read(0, next % kFragments, next / kFragments);
    keep_order();
    if (next == kAhead + 1) other.advance();
    if (const int i = next - kAhead; i >= 0) use(i % kFragments, i / kFragments, operands[i]);
  }
}

TWIN8_KERNEL(kThreads) attention(Attention a) {
  const Queries queries(a);
  await_earlier_kernels();
  start_next_kernel();

  WaveRows wave(a, queries);
  TileStream<K> k(a.k, queries);
  TileStream<V> v(a.v, queries);
  k.advance();
  TWIN8_ROLLED
  for (int step = 0; step < queries.steps; ++step) {
    wave.each([&](Rows& rows) { rows.fetch_scales(step); });
    block_barrier();
    for_each_operand<K>(v, [&](int fragment, int slice, const Operand& keys) {
      wave.each([&](Rows& rows) { rows.add_scores(fragment, slice, keys); });
    });
    wave.each([&](Rows& rows) { rows.weigh(step); });
    block_barrier();
    for_each_operand<V>(k, [&](int fragment, int slice, const Operand& values) {
      wave.each([&](Rows& rows) { rows.add_values(fragment, slice, values); });
    });
    wave.each([](Rows& rows) { rows.add_totals(); });
  }
  wave.each([](Rows& rows) { rows.write(); });
}

}  // namespace twin8
