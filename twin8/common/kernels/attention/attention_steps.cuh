// The work of both forward kernels.
//
// A work item is a tile of queries, with up to 128 channels of the values. Each step takes one tile
// of keys. A tile whose values have several scales takes a step for each.
#pragma once

#include "attention_problem.cuh"

namespace twin8 {

constexpr int kChannels = VALUE_SIZE < 128 ? VALUE_SIZE : 128, kParts = VALUE_SIZE / kChannels;

using ValuePart = tiles::Chunks<kChannels, kTokens>;

struct Attention {
  Problem problem;
  const float* sinks;
  const float *earlier_out, *earlier_lse;  // a result for other keys, laid out like `out` and `lse`
  Rows<OUTPUT::Bits> out;
  float* lse;
  u32 items, heads_together;
};

// An item's queries.
struct Queries {
  u32 head;
  int token, count, part;
};

// Where an item's results go.
struct Destination {
  i64 first_element, first_entry;
  int rows, first_channel;
  float sink;

  TWIN8_DEVICE static Destination of(const Attention& a, const Queries& queries) {
    return {a.out.offset(queries.head, queries.token), a.problem.entry(queries.head, queries.token),
            queries.count, queries.part * kChannels,
            a.sinks ? load<float>(a.sinks + queries.head % a.out.heads) : minus_infinity()};
  }
};

// Row r of the item sees the tile's keys from r + first to r + last, of which `count` exist.
struct Step {
  enum Flag : u32 {
    kHidesLateKeys = 1,
    kHidesEarlyKeys = 2,
    kIsMixed = 4,       // only the tokens with `scale` take part
    kScalesDiffer = 8,  // so much, among the item's steps so far, that the accumulator could overflow
  };

  u32 flags;
  float scale;
  int first, last, count;
  u64 members[2];  // of a mixed tile: a bit for each token
};

// An item's steps. Slots are taken from the last, whose queries see the most keys.
class Steps {
 public:
  Queries queries;

  TWIN8_DEVICE Steps(const Attention& a, u32 item) {
    const Problem& p = a.problem;
    const Turn turn(item / kParts, p.all_heads, a.heads_together, p.queries.slots);
    const Slot slot(p.queries, p.queries.slots - 1 - turn.slot, kTokens);
    queries = {turn.head, slot.token(), slot.count, int(item % kParts)};

    const Band band = p.band(slot.sequence, kTokens);
    const int left = larger(slot.first + band.first, 0) / kTokens * kTokens;
    end_ = smaller(slot.first + slot.count + band.last, band.keys.length) - left;
    first_ = slot.first + band.first - left, last_ = slot.first + band.last - left;
    count_ = band.keys.length - left;
    tile_ = turn.head / p.gqa_group * p.keys.slots;
    // Queries that see no key take one step, in which all is hidden.
    if (end_ > 0) tile_ += band.keys.first_slot + left / kTokens;
    if (end_ <= 0) count_ = 0;
    fetch_scales(p);
  }

  TWIN8_DEVICE u32 tile() const { return tile_; }
  TWIN8_DEVICE bool is_last() const { return end_ <= kTokens && scale_ <= least_; }

  TWIN8_DEVICE Step current(const Problem& p) const {
    constexpr u32 kSafeRange = 20 << 23;  // in binades
    const bool scales_differ = highest_ - lowest_ > kSafeRange || !lowest_ || highest_ >= kInfBits;
    const u32 flags = (last_ < kTokens - 1 || count_ < kTokens ? Step::kHidesLateKeys : 0) |
                      (first_ > 1 - kTokens ? Step::kHidesEarlyKeys : 0) | (is_mixed_ ? Step::kIsMixed : 0) |
                      (scales_differ ? Step::kScalesDiffer : 0);
    Step step = {flags, from_bits(scale_), first_, last_, count_};
    if (is_mixed_) step.members[0] = members(p, 0), step.members[1] = members(p, kTokens / 2);
    return step;
  }

  // After the last step it stays where it is.
  TWIN8_DEVICE void advance(const Problem& p) {
    if (scale_ > least_) {
      scale_ = next_scale(p);
    } else if (end_ > kTokens) {
      ++tile_, first_ -= kTokens, last_ -= kTokens, count_ -= kTokens, end_ -= kTokens;
      fetch_scales(p);
    }
  }

 private:
  TWIN8_DEVICE void fetch_scales(const Problem& p) {
    const tiles::Scales& scales = p.tiles.scales[uniform(tile_)];
    scale_ = load_uniform(&scales.largest), least_ = load_uniform(&scales.least), is_mixed_ = scale_ != least_;
    highest_ = larger(highest_, scale_), lowest_ = smaller(lowest_, least_);
  }

  // These are scalar loads on AMD, which leave the tiles' loads in flight.
  TWIN8_DEVICE u32 scale_of(const Problem& p, int token) const {
    return load_uniform(&p.tiles.scales[uniform(tile_)].of_token[token]);
  }

  TWIN8_DEVICE u32 next_scale(const Problem& p) const {
    u32 next = 0;
    TWIN8_UNROLL_BY(8)
    for (int token = 0; token < kTokens; ++token) {
      const u32 scale = scale_of(p, token);
      next = scale < scale_ ? larger(next, scale) : next;
    }
    return next;
  }

  TWIN8_DEVICE u64 members(const Problem& p, int first) const {
    u64 bits = 0;
    TWIN8_UNROLL_BY(8)
    for (int token = first + kTokens / 2 - 1; token >= first; --token) {
      bits = bits << 1 | (scale_of(p, token) == scale_);
    }
    return bits;
  }

  u32 tile_;
  int first_, last_, count_, end_;  // all count from the tile's first key
  bool is_mixed_;
  // Scales are bits here, so that NaN is the largest.
  u32 scale_, least_;                 // of the step, and of its tile
  u32 highest_ = 0, lowest_ = ~0u;  // of the item
};

}  // namespace twin8
