// What both attention kernels share: the problem, the online softmax and the epilogue. A block of
// threads has one tile of queries, and each step is one tile of keys. Parameter: OUTPUT.
#pragma once

#include "../../platform/softmax.cuh"
#include "attention_tiles.cuh"

namespace twin8 {

using matrix::kLines;
using tiles::kTokens;

constexpr float kLn2 = 0.69314718f;
constexpr u32 kFourOnes = Encoding::kFnuz ? 0x40404040 : 0x38383838;

struct Attention {
  const tiles::Tile *q, *k, *v;
  const tiles::Terms *q_terms, *k_terms, *v_terms;
  const float *earlier_out, *earlier_lse;  // a result for other keys, laid out like `out` and `lse`
  OUTPUT::Bits* out;
  float* lse;
  tiles::Tensor shape;  // of `out`
  int keys, shift;      // query i sees the keys up to i + shift
  u32 all_heads, gqa_group, heads_together;
  float scale;
};

// One block's work. Heads are scheduled in sets whose keys fit in L2 together, and within a set the
// query tiles that see the most keys go first.
struct Queries {
  u32 head, q_tile, first_kv_tile;
  int first_row, steps, unmasked_steps;

  TWIN8_DEVICE explicit Queries(const Attention& a) {
    const u32 count = tiles::count_for(a.shape.tokens), section_blocks = a.heads_together * count;
    const u32 first_head = block_index() / section_blocks * a.heads_together;
    const u32 place = block_index() % section_blocks;
    const u32 heads = smaller(a.heads_together, a.all_heads - first_head);
    const u32 tile = count - 1 - place / heads;
    head = first_head + place % heads;
    q_tile = head * count + tile;
    first_kv_tile = head / a.gqa_group * tiles::count_for(a.keys);
    first_row = tile * kTokens;
    steps = larger(tiles::count_for(seen_by(a, smaller(first_row + kTokens, a.shape.tokens) - 1)), 1);
    unmasked_steps = seen_by(a, first_row) / kTokens;
  }

  TWIN8_DEVICE static int seen_by(const Attention& a, int row) {
    return larger(smaller(row + a.shift + 1, a.keys), 0);
  }
};

// The running softmax of a lane's rows. Exponents are in base 2.
//
// A step's probabilities are relative to its own largest score, and v has its own tile's scale. The
// accumulator is rescaled to those units by the same FMA that adds the step to it.
class Softmax {
 public:
  // The factors that rescale the softmax's denominator and, with `of_v`, the output accumulator.
  struct Conversion {
    float of_total[kLines], of_v;
  };

  TWIN8_DEVICE Softmax(const Attention& a, const Queries& queries, int row)
      : a_(a), queries_(queries), row_(queries.first_row + row),
        q_factor_(load<float>(&a.q_terms[queries.q_tile].scale) * (a.scale * kLog2E)) {
    TWIN8_UNROLL
    for (int line = 0; line < kLines; ++line) peak_[line] = base_[line] = kLowest, total_[line] = 0.0f;
  }

  // Call it early in a step, so that the scales have arrived when the scores are ready.
  TWIN8_DEVICE void fetch_scales(int step) {
    k_scale_ = load<float>(&a_.k_terms[queries_.first_kv_tile + step].scale);
    v_scale_ = load<float>(&a_.v_terms[queries_.first_kv_tile + step].scale);
  }

  // Turns each `score(line, i)`, of the tile's token `key(i)`, into a scaled probability.
  template <class Score, class Key>
  TWIN8_DEVICE Conversion weigh(int step, Score score, Key key) {
    if (step >= queries_.unmasked_steps) mask(step, score, key);
    const float factor = larger_number(q_factor_ * k_scale_, 0x1p-100f);  // never 0 times Inf
    float largest[kLines], bias[kLines];
    Conversion conversion;
    bool is_huge = false;
    TWIN8_UNROLL
    for (int line = 0; line < kLines; ++line) {
      largest[line] = largest_in_line(largest_of([&](int i) { return score(line, i); }));
      const float top = larger_number(largest[line] * factor, kLowest);
      peak_[line] = larger_number(peak_[line], top);
      const float base = larger_number(top, peak_[line] - kDeepestBase);
      conversion.of_total[line] = fast_exp2(base_[line] - base);
      base_[line] = base;
      bias[line] = kLargestExponent - base;
      is_huge |= magnitude(base) > kHuge;
    }
    if (is_huge) subtract_exactly(largest, factor, bias, score);
    TWIN8_UNROLL
    for (int i = 0; i < kLines * kScores; ++i) {
      const int line = i / 4 % kLines;
      float& each = score(line, i / 4 / kLines * 4 + i % 4);
      each = fast_exp2(multiply_add(each, factor, bias[line]));
    }

    largest_v_scale_ = larger_number(largest_v_scale_, v_scale_);
    const float unit = larger_number(v_scale_, largest_v_scale_ * kLeastUnit);
    conversion.of_v = unit_ * fast_reciprocal(unit);
    unit_ = unit;
    return conversion;
  }

  // The total is of the rounded probabilities, so that the weights of v add up to one.
  TWIN8_DEVICE float add_total(const Conversion& conversion, int line, float of_step) {
    total_[line] = multiply_add(total_[line], conversion.of_total[line], of_step);
    return conversion.of_total[line] * conversion.of_v;
  }

  // The epilogue. `acc(line, run)` gives the accumulators of the channels from `channel(run)` on.
  template <class Acc, class Channel>
  TWIN8_DEVICE void write(Acc acc, Channel channel) const {
    TWIN8_UNROLL
    for (int line = 0; line < kLines; ++line) {
      if (row(line) >= a_.shape.tokens) continue;
      const i64 place = i64(queries_.head) * a_.shape.tokens + row(line);
      const Merger merger(lse(line), a_.earlier_lse ? load<float>(a_.earlier_lse + place) : minus_infinity());
      const float to_mean = total_[line] == 0.0f ? 0.0f : fast_reciprocal(total_[line]);
      const float to_real = unit_ * merger.own_share;
      const i64 first = a_.shape.offset(queries_.head, row(line));
      if (matrix::own_piece() == 0) store(a_.lse + place, merger.lse);
      Words<matrix::kRun> earlier[kRuns] = {};
      TWIN8_UNROLL
      for (int run = 0; a_.earlier_out && run < kRuns; ++run) {
        earlier[run] = load_words<matrix::kRun>(a_.earlier_out + first + channel(run));
      }
      TWIN8_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        store(a_.out + first + channel(run), packed<OUTPUT, matrix::kRun>([&](int c) {
                const float own = acc(line, run)[c] * to_mean * to_real;
                const float other = from_bits(earlier[run].word[c]);
                return tiles::within_range<OUTPUT>(multiply_add(other, merger.earlier_share, own));
              }));
      }
    }
  }

 private:
  static constexpr int kScores = kTokens / 4, kRuns = HEAD / 4 / matrix::kRun;
  static constexpr float kLargestExponent = Encoding::kFnuz ? 7.0f : 8.0f;
  static constexpr float kLowest = -3e38f, kHuge = 0x1p16f;
  // A step that contributes less than this uses coarser units, so that rescaling the accumulator to
  // them cannot overflow.
  static constexpr float kDeepestBase = 24.0f, kLeastUnit = 0x1p-40f;

  // Merges two partial results for one row. A row that has seen no key has a log-sum-exp of -Inf.
  struct Merger {
    float lse, own_share, earlier_share;

    TWIN8_DEVICE Merger(float own, float earlier) {
      const float top = larger_number(larger_number(own, earlier), kLowest);
      const float a = fast_exp2((own - top) * kLog2E), b = fast_exp2((earlier - top) * kLog2E);
      const float to_share = a + b == 0.0f ? 0.0f : fast_reciprocal(a + b);
      lse = multiply_add(fast_log2(a + b), kLn2, top);
      own_share = a * to_share;
      earlier_share = b * to_share;
    }
  };

  TWIN8_DEVICE int row(int line) const { return row_ + matrix::own_line(line); }

  TWIN8_DEVICE float lse(int line) const {
    return (base_[line] + (fast_log2(total_[line]) - kLargestExponent)) * kLn2;
  }

  template <class Score, class Key>
  TWIN8_DEVICE void mask(int step, Score score, Key key) const {
    TWIN8_UNROLL
    for (int line = 0; line < kLines; ++line) {
      const int seen = Queries::seen_by(a_, row(line)) - step * kTokens - key(0);
      TWIN8_UNROLL
      for (int i = 0; i < kScores; ++i) {
        if (key(i) - key(0) >= seen) score(line, i) = minus_infinity();
      }
    }
  }

  // Uses two dependency chains, to hide the latency of each maximum.
  template <class Value>
  TWIN8_DEVICE static float largest_of(Value value) {
    float chains[2] = {value(0), value(1)};
    TWIN8_UNROLL
    for (int i = 2; i < kScores; ++i) chains[i % 2] = larger_number(chains[i % 2], value(i));
    return larger_number(chains[0], chains[1]);
  }

  // With a huge base, the bias's rounding error could push probabilities out of FP8's range.
  template <class Score>
  TWIN8_DEVICE void subtract_exactly(const float (&largest)[kLines], float factor,
                                     float (&bias)[kLines], Score score) const {
    TWIN8_UNROLL
    for (int line = 0; line < kLines; ++line) {
      const float finite = larger_number(largest[line], kLowest);
      bias[line] = kLargestExponent + (larger_number(largest[line] * factor, kLowest) - base_[line]);
      TWIN8_UNROLL
      for (int i = 0; i < kScores; ++i) score(line, i) -= finite;
    }
  }

  const Attention& a_;
  const Queries& queries_;
  int row_;  // the wave's first
  float q_factor_, k_scale_, v_scale_;
  float peak_[kLines], base_[kLines], total_[kLines];
  float largest_v_scale_ = 0.0f, unit_ = 0.0f;
};

}  // namespace twin8
