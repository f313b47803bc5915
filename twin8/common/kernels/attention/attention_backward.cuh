// What both backward mainloops share. Parameters: OUTPUT, SOFTCAP, and the channels whose gradients
// this launch finds: KEY_PART from FIRST_KEY on, and VALUE_PART from FIRST_VALUE on.
//
// A block has one tile of keys, and walks over the queries that see them, in all heads of its group.
// Scores are transposed: an accumulator's rows are keys. The probabilities' gradient is a GEMM in
// FP8, and the other four are in 16 bits.
#pragma once

#include "../../platform/softmax.cuh"
#include "../vector.cuh"
#include "attention_gradients.cuh"

namespace twin8 {

using OutputRows = Rows<OUTPUT::Bits>;

constexpr bool kHasKeys = KEY_PART > 0, kHasValues = VALUE_PART > 0;
// An absent part keeps a size, so that the code that would use it compiles.
constexpr int kKeyPart = kHasKeys ? KEY_PART : tiles::kChunk, kValuePart = kHasValues ? VALUE_PART : tiles::kChunk;
constexpr u32 kTwoOnes = INPUT::kIsBfloat ? 0x3F803F80 : 0x3C003C00;

// A block's keys.
struct KeyTile {
  u32 head, index;
  int token, count;

  // Query i sees the tile's keys from i + first to i + last.
  int first, last;
  Span queries;

  TWIN8_DEVICE KeyTile(const Problem& p, u32 heads_together) {
    const Turn turn(block_index(), p.all_heads / p.gqa_group, heads_together, p.keys.slots);
    const Slot slot(p.keys, turn.slot, kTokens);
    const Band band = p.band(slot.sequence, kQueries);
    head = turn.head, index = turn.head * p.keys.slots + turn.slot;
    token = slot.token(), count = slot.count;
    first = band.first - slot.first, last = band.last - slot.first, queries = band.queries;
  }

  // A token that is not finite has already spoiled the log-sum-exp of each query that sees it.
  TWIN8_DEVICE float value_scale(const Problem& p, int key) const {
    const float scale = load<float>(&p.tiles.scales[index].of_token[key]);
    return is_nan(scale) ? 0.0f : scale;
  }
};

// The steps of a block, each of kRows queries of one head. Every block starts at the last queries, so
// that those which run together find each other's operands and sums in L2.
template <int kRows>
class Walk {
 public:
  int row;  // within the sequence

  TWIN8_DEVICE Walk(const Problem& p, const KeyTile& keys) : top_(larger(-keys.last, 0)) {
    const int end = smaller(keys.count - keys.first, keys.queries.length);
    row = start_ = end > top_ ? (end - 1) / kRows * kRows : -kRows;
  }

  TWIN8_DEVICE bool has_ended() const { return row + kRows <= top_; }

  // Before the first.
  TWIN8_DEVICE int steps(const Problem& p) const {
    return has_ended() ? 0 : (row / kRows - top_ / kRows + 1) * p.gqa_group;
  }

  TWIN8_DEVICE void advance(const Problem& p) {
    row -= kRows;
    if (has_ended() && ++member_ < p.gqa_group) row = start_;
  }

  TWIN8_DEVICE u32 head(const Problem& p, const KeyTile& keys) const { return keys.head * p.gqa_group + member_; }

  TWIN8_DEVICE u32 tile(const Problem& p, const KeyTile& keys) const {
    return head(p, keys) * p.queries.slots + keys.queries.first_slot + row / kQueries;
  }

 private:
  int top_, start_;
  u32 member_ = 0;
};

// Which of a step's queries see which of the block's keys.
struct Edge {
  int first, last, rows, keys;

  Edge() = default;
  TWIN8_DEVICE Edge(const KeyTile& tile, int row)
      : first(tile.first + row), last(tile.last + row), rows(tile.queries.length - row), keys(tile.count) {}

  TWIN8_DEVICE bool hides_any(int step_rows) const {
    return first + step_rows > 1 || last < kTokens - 1 || rows < step_rows || keys < kTokens;
  }

  // The first query that sees a key, and the end of those that do.
  TWIN8_DEVICE int top(int key) const { return key - last; }
  TWIN8_DEVICE int end(int key) const { return key < keys ? smaller(key - first + 1, rows) : 0; }
};

// Gives a raw score's probability, and leaves in its place the probability's derivative.
TWIN8_DEVICE float probability_of(const Problem& p, float& score, float bias) {
  if constexpr (SOFTCAP) score = fast_tanh(score * (p.scale / p.softcap));
  const float probability = fast_exp2(multiply_add(score, p.exponent_factor, bias));
  score = SOFTCAP ? probability * multiply_add(-score, score, 1.0f) : probability;
  return probability;
}

// From the product of a value's codes and the output gradient's. It is without the factor of
// `Problem::scale`, which the results get at the end.
TWIN8_DEVICE float score_gradient(float derivative, float product, float value_scale, float mean) {
  return derivative * multiply_add(product, RowTerms::scale_in(mean) * value_scale, -mean);
}

// Writes N neighbouring channels of one key's gradient, which `real(i)` gives.
template <int N, class Real>
TWIN8_DEVICE void write_gradient(const OutputRows& to, const KeyTile& keys, int key, int channel, Real real) {
  if (key >= keys.count || channel >= to.channels) return;
  Vector<OUTPUT, N>::of(real).store_at(to.at(keys.head, keys.token + key) + channel);
}

}  // namespace twin8
