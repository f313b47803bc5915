// The portable attention kernel, using the platform's MMA or MFMA. Each wave has 16 queries.
//
// The next step's tiles are loaded into registers while the current step is multiplied from shared
// memory.
#include "attention.cuh"
#include "../block.cuh"

namespace twin8 {

using matrix::kMmaK;
using matrix::kRun;
using matrix::kSide;
using matrix::Operand;
using matrix::Piece;

static_assert(WAVES * kSide == kTokens);

template <class Name>
class SharedTile {
 public:
  TWIN8_DEVICE void fetch(const tiles::Tile& tile) {
    TWIN8_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) fetched_[turn] = load_words<4>(tile.codes + own_place(turn));
  }

  TWIN8_DEVICE void share() const {
    TWIN8_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) store(codes() + own_place(turn), fetched_[turn]);
  }

  TWIN8_DEVICE static u8* codes() { return shared<Storage>().codes; }

 private:
  static constexpr int kTurns = tiles::kPieces / kThreads;

  struct Storage : tiles::Tile {};

  TWIN8_DEVICE static int own_place(int turn) { return (turn * kThreads + thread_index()) * sizeof(Piece); }

  Piece fetched_[kTurns];
};

using K = SharedTile<struct OfK>;
using V = SharedTile<struct OfV>;

// Loads one K slice of an MMA operand. `place(row, byte)` gives an offset into `codes`.
template <class Place>
TWIN8_DEVICE Operand operand_of(const u8* codes, int slice, Place place) {
  const int byte = slice * kMmaK + matrix::own_piece() * sizeof(Piece);
  Operand operand;
  TWIN8_UNROLL
  for (int line = 0; line < kLines; ++line) {
    operand.of_line[line] = load_words<4>(codes + place(matrix::own_line(line), byte));
  }
  return operand;
}

// One wave's queries and their output accumulator.
class Accumulator {
 public:
  TWIN8_DEVICE Accumulator(const Attention& a, const Queries& queries) : softmax_(a, queries, top()) {
    TWIN8_UNROLL
    for (int slice = 0; slice < kHeadSlices; ++slice) {
      q_[slice] = operand_of(a.q[queries.q_tile].codes, slice, [](int row, int byte) {
        return tiles::place_by_token(top() + row, byte);
      });
    }
  }

  TWIN8_DEVICE void add_step(int step) {
    softmax_.fetch_scales(step);
    matrix::Accumulator scores[kTokens / kSide];
    TWIN8_UNROLL
    for (int i = 0; i < kTokens / kSide; ++i) scores[i] = scores_of(i);
    const auto score = [&](int line, int i) -> float& { return scores[i / 4].at[line][i % 4 / kRun][i % kRun]; };
    const Softmax::Conversion conversion =
        softmax_.weigh(step, score, [](int i) { return key_of(matrix::own_piece(), i); });

    Operand weights[kKeySlices];
    TWIN8_UNROLL
    for (int i = 0; i < kKeySlices * kLines; ++i) {
      const int slice = i / kLines, line = i % kLines;
      weights[slice].of_line[line] = encode<sizeof(Piece)>([&](int byte) {
        return score(line, slice * sizeof(Piece) + byte);
      });
    }
    add_values(weights, conversion);
  }

  TWIN8_DEVICE void write() const {
    softmax_.write([&](int line, int run) { return acc_[run / kLines].at[line][run % kLines]; },
                   [](int run) { return run / kLines * kSide + matrix::own_run(run % kLines); });
  }

 private:
  static constexpr int kHeadSlices = HEAD / kMmaK, kKeySlices = kTokens / kMmaK;

  TWIN8_DEVICE static int top() { return thread_index() / kWave * kSide; }

  // Keys are permuted so that a lane's scores are already its operand for the GEMM with v.
  TWIN8_DEVICE static int key_of(int piece, int score) {
    constexpr int kBytes = sizeof(Piece);
    return piece * kBytes + tiles::token_in(score / kBytes * kMmaK + score % kBytes);
  }

  TWIN8_DEVICE matrix::Accumulator scores_of(int fragment) const {
    const auto place = [&](int column, int byte) {
      const int run = column / (4 * kRun), piece = column / kRun % 4;
      return tiles::place_by_token(key_of(piece, 4 * fragment + run * kRun + column % kRun), byte);
    };
    matrix::Accumulator scores = {};
    TWIN8_UNROLL
    for (int s = 0; s < kHeadSlices; ++s) matrix::add_fp8<3, 3>(scores, q_[s], operand_of(K::codes(), s, place));
    return scores;
  }

  template <class Values>
  TWIN8_DEVICE static matrix::Accumulator weighted(const Operand (&weights)[kKeySlices], Values values) {
    matrix::Accumulator acc = {};
    TWIN8_UNROLL
    for (int s = 0; s < kKeySlices; ++s) matrix::add_fp8<3, 3>(acc, weights[s], values(s));
    return acc;
  }

  TWIN8_DEVICE void add_values(const Operand (&weights)[kKeySlices], const Softmax::Conversion& conversion) {
    Operand ones;
    TWIN8_UNROLL
    for (Piece& piece : ones.of_line) piece = {kFourOnes, kFourOnes, kFourOnes, kFourOnes};
    const matrix::Accumulator totals = weighted(weights, [&](int) { return ones; });
    float factors[kLines];
    TWIN8_UNROLL
    for (int line = 0; line < kLines; ++line) {
      factors[line] = softmax_.add_total(conversion, line, totals.at[line][0][0]);
    }
    TWIN8_UNROLL
    for (int fragment = 0; fragment < HEAD / kSide; ++fragment) {
      const auto place = [&](int row, int byte) {
        return tiles::place_by_channel(fragment * kSide + row, byte);
      };
      const matrix::Accumulator of_step = weighted(weights, [&](int s) { return operand_of(V::codes(), s, place); });
      TWIN8_UNROLL
      for (int i = 0; i < 4 * kLines; ++i) {
        const int line = i / 4, run = i % 4 / kRun, c = i % kRun;
        float& sum = acc_[fragment].at[line][run][c];
        sum = multiply_add(sum, factors[line], of_step.at[line][run][c]);
      }
    }
  }

  Softmax softmax_;
  Operand q_[kHeadSlices];
  matrix::Accumulator acc_[HEAD / kSide] = {};
};

TWIN8_KERNEL(kThreads) attention(Attention a) {
  const Queries queries(a);
  K k;
  V v;
  const auto fetch = [&](int step) {
    k.fetch(a.k[queries.first_kv_tile + step]);
    v.fetch(a.v[queries.first_kv_tile + step]);
  };
  await_earlier_kernels();
  start_next_kernel();

  fetch(0);
  Accumulator acc(a, queries);
  for (int step = 0; step < queries.steps; ++step) {
    k.share();
    v.share();
    block_barrier();
    if (step + 1 < queries.steps) fetch(step + 1);
    acc.add_step(step);
    block_barrier();
  }
  acc.write();
}

}  // namespace twin8
