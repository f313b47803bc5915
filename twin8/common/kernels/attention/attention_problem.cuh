// What every attention kernel is given: tensors, sequences, and which keys each query sees.
#pragma once

#include "attention_tiles.cuh"

namespace twin8 {

using tiles::kTokens;

// A tensor of [batch, heads, tokens, channels], whose rows are aligned and dense.
template <class Bits>
struct Rows {
  Bits* data;
  i64 batch_stride, head_stride, token_stride;
  int heads, channels;

  // `head` runs over batch * heads.
  TWIN8_DEVICE i64 offset(u32 head, int token) const {
    return head / heads * batch_stride + head % heads * head_stride + token * token_stride;
  }

  TWIN8_DEVICE Bits* at(u32 head, int token) const { return data + offset(head, token); }
};

using InputRows = Rows<const tiles::Element>;

// Eight channels of a row. Those of a missing row, or past the head's size, are zeros.
TWIN8_DEVICE Words<4> piece_of(const InputRows& x, const tiles::Element* row, bool exists, int channel) {
  return exists && channel < x.channels ? load_words<4>(row + channel) : Words<4>{};
}

// The tokens of one sequence. Its tiles start at its first token, so none holds a neighbour's.
struct Span {
  int start, length;
  u32 first_slot;
};

// Without bounds, all tokens are one sequence. With them, the tokens before the first bound and
// those after the last count as two more, the gaps, which see nothing and are not seen.
//
// A sequence's tiles lie in slots that follow from its start and its number alone, so no table is
// needed. Some slots stay empty. Whatever the bounds hold, every span lies within its buffers.
struct Sequences {
  const int* bounds;
  int count, tokens;
  u32 slots;  // of one head

  TWIN8_DEVICE bool is_gap(int sequence) const { return bounds && (sequence == 0 || sequence == count); }

  TWIN8_DEVICE Span span(int sequence, int tile_tokens) const {
    const int first = start(sequence);
    return {first, larger(start(sequence + 1) - first, 0), u32(first / tile_tokens + sequence)};
  }

  TWIN8_DEVICE int owner_of(u32 slot, int tile_tokens) const {
    int low = 0, high = count;
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      if (u32(start(middle) / tile_tokens + middle) <= slot) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

 private:
  TWIN8_DEVICE int start(int sequence) const {
    if (sequence == 0 || sequence > count) return sequence ? tokens : 0;
    return larger(smaller(int(load_uniform(bounds + sequence - 1)), tokens), 0);
  }
};

// The tokens in one slot.
struct Slot {
  int sequence, first, count;  // the first is counted within its sequence; no count means empty
  Span span;

  TWIN8_DEVICE Slot(const Sequences& all, u32 slot, int tile_tokens)
      : sequence(all.owner_of(slot, tile_tokens)), span(all.span(sequence, tile_tokens)) {
    first = smaller(i64(slot - span.first_slot) * tile_tokens, i64(span.length));
    count = smaller(span.length - first, tile_tokens);
  }

  TWIN8_DEVICE int token() const { return span.start + first; }
};

// Of one sequence. Query i sees the keys from i + first to i + last that exist.
struct Band {
  Span queries, keys;
  int first, last;
};

struct Tiles {
  const tiles::Keys* keys;
  const tiles::Values* values;
  const tiles::Scales* scales;
};

struct Problem {
  InputRows q;
  Tiles tiles;
  Sequences queries, keys;
  int first, last;
  u32 all_heads, gqa_group;
  float scale, softcap;
  float exponent_factor;  // turns a raw score, or under a cap its tanh, into an exponent in base 2

  TWIN8_DEVICE Band band(int sequence, int query_tile) const {
    Band band = {queries.span(sequence, query_tile), keys.span(sequence, kTokens), first, last};
    const int shift = queries.bounds ? band.keys.length - band.queries.length : 0;
    band.first += shift, band.last += shift;
    if (queries.is_gap(sequence)) band.queries.length = band.keys.length = 0;
    return band;
  }

  // Where a query's entry is, in a tensor of [batch, heads, tokens].
  TWIN8_DEVICE i64 entry(u32 head, int token) const { return i64(head) * queries.tokens + token; }
};

// Blocks take heads in sections, whose operands fit in L2 together. Within a section, all heads have
// their turn at one slot before the next slot begins.
struct Turn {
  u32 head, slot;

  TWIN8_DEVICE Turn(u32 index, u32 all_heads, u32 heads_together, u32 slots) {
    const u32 first_head = index / (heads_together * slots) * heads_together;
    const u32 place = index - first_head * slots, heads = smaller(heads_together, all_heads - first_head);
    head = first_head + place % heads, slot = place / heads;
  }
};

}  // namespace twin8
