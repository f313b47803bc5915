// The shared forward kernel, using the platform's MMA or MFMA. A block has one work item.
//
// A step has a phase for each chunk of the keys, and one for the values. While a phase multiplies
// from one copy of the shared tile, the next phase's is written to the other, and the one after that
// is in flight to registers.
#include "../../platform/window.cuh"
#include "../shared_tile.cuh"
#include "attention_totals.cuh"

namespace twin8 {

using matrix::kRun;
using matrix::kSide;
using matrix::kSliceBytes;
using matrix::Operand;
using matrix::Piece;
using tiles::kKeyChunks;

using Tile = SharedTile<kTokens, tiles::kRowBytes, void, 2>;

constexpr int kDown = kTokens / kSide / WAVES;  // a wave's fragments of queries
constexpr int kPhases = kKeyChunks + 1;

// Keys are permuted so that a lane's scores are already its operand for the GEMM with v.
TWIN8_DEVICE int key_of(int piece, int score) {
  constexpr int kBytes = sizeof(Piece);
  return piece * kBytes + tiles::column_in(score / kBytes * kSliceBytes + score % kBytes);
}

// Brings each phase's operand through registers to shared memory.
class Stream {
 public:
  TWIN8_DEVICE Stream(const Problem& p, int part, u32 tile) : p_(p), part_(part) {
    TWIN8_UNROLL
    for (int turn = 0; turn < Tile::kTurns; ++turn) fetch(0, tile, turn);
    replace(0, tile, 0);
  }

  TWIN8_DEVICE int copy() const { return copy_; }

  TWIN8_DEVICE void begin_phase() {
    block_barrier();
    copy_ ^= 1;
  }

  TWIN8_DEVICE void advance(int phase, u32 tile, u32 next_tile) {
    replace((phase + 1) % kPhases, phase + 2 < kPhases ? tile : next_tile, copy_ ^ 1);
  }

 private:
  TWIN8_DEVICE static bool has(int phase, int turn) {
    return phase < kKeyChunks || turn < Tile::kTurns * kChannels / kTokens;
  }

  // Rows are put in the order of the lanes' accumulators, so that reading them has no bank conflicts.
  TWIN8_DEVICE void fetch(int phase, u32 tile, int turn) {
    constexpr int kOfTurn = kTokens / Tile::kTurns / 4;  // of a lane's accumulators
    const int row = Tile::own_row(0), piece = row / kRun % 4;
    const int i = row / kSide * 4 + row % kSide / (4 * kRun) * kRun + row % kRun;
    const bool is_keys = phase < kKeyChunks;
    const u8* rows = is_keys ? p_.tiles.keys[tile].chunk[phase % kKeyChunks]
                             : p_.tiles.values[tile].chunk[0] + part_ * sizeof(ValuePart);
    // What all lanes skip goes into the window, where it takes no vector register.
    const int skipped = is_keys ? key_of(0, turn / 2 * 2 * kOfTurn) : turn * 4 * kOfTurn;
    const int own = is_keys ? key_of(piece, i + turn % 2 * kOfTurn) : i / 2 * 8 + 2 * piece + i % 2;
    const Window window(rows + skipped * tiles::kRowBytes, kOutside);
    share_.of_turn[turn] = window.at<Piece>(tiles::swizzled(own, Tile::own_byte()));
  }

  // Each piece's load starts as soon as its registers are free, so that some are always in flight.
  TWIN8_DEVICE void replace(int held, u32 next_tile, int copy) {
    const int next = (held + 1) % kPhases;
    TWIN8_UNROLL
    for (int turn = 0; turn < Tile::kTurns; ++turn) {
      if (has(held, turn)) Tile::write_turn(share_, turn, copy);
      if (has(next, turn)) fetch(next, next_tile, turn);
      keep_order();
    }
  }

  const Problem& p_;
  int part_, copy_ = 1;
  Tile::Share share_;
};

// One fragment of a wave's queries, with its output accumulator.
class Fragment {
 public:
  TWIN8_DEVICE Fragment(const Problem& p, const Queries& queries, int down)
      : top_((uniform(thread_index() / kWave) * kDown + down) * kSide) {
    softmax_.start_item();
    totals_.start_item();
    TWIN8_UNROLL
    for (int line = 0; line < kLines; ++line) {
      // A missing row takes the last one's queries. Its result is dropped.
      const int before_last = larger(queries.count - 1 - top_ - matrix::own_line(line), 0);
      const auto row = p.q.at(queries.head, queries.token + queries.count - 1) - before_last * p.q.token_stride;
      TWIN8_UNROLL
      for (int i = 0; i < 4 * kQuerySlices; ++i) {
        const int channel = i / 4 * kSliceBytes / 2 + matrix::own_pair(i % 4);
        const u32 pair = load<u32>(row + (channel < p.q.channels ? channel : 0));
        q_[i / 4].of_line[line].word[i % 4] = channel < p.q.channels ? pair : 0;
      }
      // On AMD, a score of NaN would become a code of 0.
      float amax = 0.0f;
      TWIN8_UNROLL
      for (const Operand& slice : q_) amax = Maximum::of(amax, tiles::amax_of(slice.of_line[line]));
      if (largest_in_line(to_bits(amax) >= kInfBits) > 0.0f) totals_.spoil(line);
    }
  }

  TWIN8_DEVICE void add_scores(int fragment, int slice, const Operand& keys) {
    if (slice == 0) scores_[fragment] = {};
    TWIN8_UNROLL
    for (int mma = 0; mma < 2; ++mma) {
      matrix::add_16_bit<INPUT::kIsBfloat>(scores_[fragment], q_[slice].pairs(mma), keys.pairs(mma));
    }
  }

  TWIN8_DEVICE void prepare(const Problem& p, const Step& step) {
    const auto score = [&](int line, int i) -> float& { return in(scores_, line, i); };
    const auto key = [](int i) { return key_of(matrix::own_piece(), i); };
    softmax_.mask(p, step, step.flags, top_, score, key);
    Units units = softmax_.find_units(p, step, step.flags, score, key);
    if (step.flags & Step::kScalesDiffer) totals_.limit(units, [&](int line, int i) { return in(acc_, line, i); });
    TWIN8_UNROLL
    for (int line = 0; line < kLines; ++line) factors_[line] = totals_.convert(line, units);
    step_totals_ = {};
  }

  // A slice's probabilities are made at their first use, so that the next slice's
  // overlap with its MMAs. A row of ones beside the values gives their total.
  TWIN8_DEVICE void add_values(const Problem& p, int fragment, int slice, const Operand& values) {
    if (fragment == 0) make_weights(p, slice);
    matrix::Accumulator& sums = kSumsApart ? of_step_[fragment] : acc_[fragment];
    if (slice == 0 && kSumsApart) sums = {};
    if (slice == 0 && !kSumsApart) rescale(fragment);
    matrix::add_fp8<3, 3>(sums, weights_, values);
    if (slice == Tile::kSlices - 1 && kSumsApart) rescale(fragment);
  }

  TWIN8_DEVICE void add_totals() {
    TWIN8_UNROLL
    for (int line = 0; line < kLines; ++line) totals_.add(line, step_totals_.at[line][0][0]);
  }

  TWIN8_DEVICE void write(const Attention& a, const Queries& queries) {
    totals_.write(a, Destination::of(a, queries), top_,
                  [&](int line, int i) -> float& { return in(acc_, line, i); });
  }

 private:
  static constexpr bool kSumsApart = !matrix::kFp8SumsInFp32;
  static constexpr int kQuerySlices = kKeyChunks * Tile::kSlices;

  TWIN8_DEVICE static float& in(matrix::Accumulator* across, int line, int i) {
    return across[i / 4].at[line][i % 4 / kRun][i % kRun];
  }

  TWIN8_DEVICE void make_weights(const Problem& p, int slice) {
    Operand ones;
    TWIN8_UNROLL
    for (int line = 0; line < kLines; ++line) {
      ones.of_line[line] = {kFourOnes, kFourOnes, kFourOnes, kFourOnes};
      TWIN8_UNROLL
      for (int word = 0; word < 4; ++word) {
        const auto score = [&](int line, int i) { return in(scores_, line, i); };
        weights_.of_line[line].word[word] = softmax_.codes(p, line, slice * sizeof(Piece) + 4 * word, score);
      }
    }
    matrix::add_fp8<3, 3>(step_totals_, weights_, ones);
  }

  // Brings the accumulator to this step's units, and adds the step if that was summed apart.
  TWIN8_DEVICE void rescale(int fragment) {
    TWIN8_UNROLL
    for (int i = 0; i < 4 * kLines; ++i) {
      const int line = i / 4;
      float& sum = in(acc_ + fragment, line, i % 4);
      sum = kSumsApart ? multiply_add(sum, factors_[line], in(of_step_ + fragment, line, i % 4))
                       : sum * factors_[line];
      sum = matrix::unpaired(sum);
    }
  }

  int top_;
  Softmax softmax_;
  Totals totals_;
  float factors_[kLines];
  Operand q_[kQuerySlices], weights_;
  matrix::Accumulator scores_[kTokens / kSide], step_totals_, of_step_[kChannels / kSide];
  matrix::Accumulator acc_[kChannels / kSide] = {};
};

// All of a wave's queries, which share each operand that it reads.
class Fragments {
 public:
  TWIN8_DEVICE Fragments(const Problem& p, const Queries& queries)
      : first_(p, queries, 0), last_(p, queries, kDown - 1) {}

  template <class Use>
  TWIN8_DEVICE void each(Use use) {
    static_assert(kDown <= 2);
    use(first_);
    if constexpr (kDown == 2) use(last_);
  }

 private:
  Fragment first_, last_;
};

// Calls `use(fragment, slice, operand)` for all of a phase's tile, which it reads kAhead operands
// ahead. Fragments follow one another, so that no MMA waits for the one before it. Once the first
// MMAs have their operands, it calls `advance`.
template <int kRows, int kElementBytes, class Advance, class Use>
TWIN8_DEVICE void run_phase(Stream& stream, Advance advance, Use use) {
  constexpr int kFragments = kRows / kSide, kCount = kFragments * Tile::kSlices, kAhead = 2;
  stream.begin_phase();
  Operand operands[kCount];
  TWIN8_UNROLL
  for (int next = 0; next < kCount + kAhead; ++next) {
    if (next < kCount) {
      operands[next] = Tile::read<kElementBytes>(0, next % kFragments, next / kFragments, stream.copy());
    }
    keep_order();
    if (next == kAhead + 1) advance();
    if (const int i = next - kAhead; i >= 0) use(i % kFragments, i / kFragments, operands[i]);
  }
}

TWIN8_KERNEL(kThreads) attention(Attention a) {
  await_earlier_kernels();
  start_next_kernel();
  const Problem& p = a.problem;
  Steps steps(a, block_index());
  if (!steps.queries.count) return;

  Fragments wave(p, steps.queries);
  Stream stream(p, steps.queries.part, uniform(steps.tile()));
  bool is_last;
  TWIN8_ROLLED
  do {
    const Step step = steps.current(p);
    const u32 tile = uniform(steps.tile());
    is_last = steps.is_last();
    steps.advance(p);
    const u32 next_tile = uniform(steps.tile());

    TWIN8_UNROLL
    for (int chunk = 0; chunk < kKeyChunks; ++chunk) {
      run_phase<kTokens, 2>(stream, [&] { stream.advance(chunk, tile, next_tile); },
                            [&](int fragment, int slice, const Operand& keys) {
        wave.each([&](Fragment& own) { own.add_scores(fragment, chunk * Tile::kSlices + slice, keys); });
      });
    }
    wave.each([&](Fragment& own) { own.prepare(p, step); });
    run_phase<kChannels, 1>(stream, [&] { stream.advance(kKeyChunks, tile, next_tile); },
                            [&](int fragment, int slice, const Operand& values) {
      wave.each([&](Fragment& own) { own.add_values(p, fragment, slice, values); });
    });
    wave.each([](Fragment& own) { own.add_totals(); });
  } while (!is_last);
  wave.each([&](Fragment& own) { own.write(a, steps.queries); });
}

}  // namespace twin8
