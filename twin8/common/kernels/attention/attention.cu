// The portable attention kernel, over the platform's matrix instruction. Each wave has 16 queries.
//
// A step's tiles travel to registers while the step before is multiplied out of shared memory.
#include "attention.cuh"
#include "../block.cuh"

namespace twin8 {

using matrix::kDepth;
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

// One slice of the depth. `place(row, byte)` is within `codes`, for each of a square's rows.
template <class Place>
TWIN8_DEVICE Operand operand_of(const u8* codes, int slice, Place place) {
  const int byte = slice * kDepth + matrix::own_piece() * sizeof(Piece);
  Operand operand;
  TWIN8_UNROLL
  for (int line = 0; line < kLines; ++line) {
    operand.of_line[line] = load_words<4>(codes + place(matrix::own_line(line), byte));
  }
  return operand;
}

// A wave's queries and their sums.
class WaveSums {
 public:
  TWIN8_DEVICE WaveSums(const Attention& a, const Queries& queries) : softmax_(a, queries, top()) {
    TWIN8_UNROLL
    for (int slice = 0; slice < kHeadSlices; ++slice) {
      q_[slice] = operand_of(a.q[queries.q_tile].codes, slice, [](int row, int byte) {
        return tiles::place_by_token(top() + row, byte);
      });
    }
  }

  TWIN8_DEVICE void add_step(int step) {
    softmax_.fetch_scales(step);
    matrix::Sums scores[kTokens / kSide];
    TWIN8_UNROLL
    for (int square = 0; square < kTokens / kSide; ++square) scores[square] = scores_of(square);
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
    softmax_.write([&](int line, int run) { return sums_[run / kLines].at[line][run % kLines]; },
                   [](int run) { return run / kLines * kSide + matrix::own_run(run % kLines); });
  }

 private:
  static constexpr int kHeadSlices = HEAD / kDepth, kKeySlices = kTokens / kDepth;

  TWIN8_DEVICE static int top() { return thread_index() / kWave * kSide; }

  // Keys are read in such an order that a lane's scores, in turn, go with its pieces of v.
  TWIN8_DEVICE static int key_of(int piece, int score) {
    constexpr int kBytes = sizeof(Piece);
    return piece * kBytes + tiles::token_in(score / kBytes * kDepth + score % kBytes);
  }

  TWIN8_DEVICE matrix::Sums scores_of(int square) const {
    const auto place = [&](int column, int byte) {
      const int run = column / (4 * kRun), piece = column / kRun % 4;
      return tiles::place_by_token(key_of(piece, 4 * square + run * kRun + column % kRun), byte);
    };
    matrix::Sums scores = {};
    TWIN8_UNROLL
    for (int s = 0; s < kHeadSlices; ++s) matrix::add_fp8<3, 3>(scores, q_[s], operand_of(K::codes(), s, place));
    return scores;
  }

  template <class Values>
  TWIN8_DEVICE static matrix::Sums weighted(const Operand (&weights)[kKeySlices], Values values) {
    matrix::Sums sums = {};
    TWIN8_UNROLL
    for (int s = 0; s < kKeySlices; ++s) matrix::add_fp8<3, 3>(sums, weights[s], values(s));
    return sums;
  }

  TWIN8_DEVICE void add_values(const Operand (&weights)[kKeySlices], const Softmax::Conversion& conversion) {
    Operand ones;
    TWIN8_UNROLL
    for (Piece& piece : ones.of_line) piece = {kFourOnes, kFourOnes, kFourOnes, kFourOnes};
    const matrix::Sums totals = weighted(weights, [&](int) { return ones; });
    float factors[kLines];
    TWIN8_UNROLL
    for (int line = 0; line < kLines; ++line) {
      factors[line] = softmax_.add_total(conversion, line, totals.at[line][0][0]);
    }
    TWIN8_UNROLL
    for (int square = 0; square < HEAD / kSide; ++square) {
      const auto place = [&](int row, int byte) { return tiles::place_by_channel(square * kSide + row, byte); };
      const matrix::Sums of_step = weighted(weights, [&](int s) { return operand_of(V::codes(), s, place); });
      TWIN8_UNROLL
      for (int i = 0; i < 4 * kLines; ++i) {
        const int line = i / 4, run = i % 4 / kRun, c = i % kRun;
        float& sum = sums_[square].at[line][run][c];
        sum = multiply_add(sum, factors[line], of_step.at[line][run][c]);
      }
    }
  }

  Softmax softmax_;
  Operand q_[kHeadSlices];
  matrix::Sums sums_[HEAD / kSide] = {};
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
  WaveSums sums(a, queries);
  for (int step = 0; step < queries.steps; ++step) {
    k.share();
    v.share();
    block_barrier();
    if (step + 1 < queries.steps) fetch(step + 1);
    sums.add_step(step);
    block_barrier();
  }
  sums.write();
}

}  // namespace twin8
