// The backward pass's last kernel, which narrows q's gradient. A block has one tile of queries.
//
// A row's score gradients have a known sum, which rounding misses by a little. That excess times the
// keys' common part would swamp the result, so it is taken out along the median of the last three keys
// that the row sees. Parameter: OUTPUT.
#include "../block.cuh"
#include "../vector.cuh"
#include "attention_gradients.cuh"

namespace twin8 {

TWIN8_DEVICE float median_of(float a, float b, float c) {
  return larger(smaller(a, b), smaller(larger(a, b), c));
}

TWIN8_KERNEL(kThreads)
attention_backward_finish(Backward b, const float* of_lse, u32 is_anchored,
                          Rows<OUTPUT::Bits> of_q, float* score_sums) {
  using namespace tiles;
  constexpr int kGroup = QuerySums::kGroup, kAcross = kThreads / kQueries, kTurns = KEY_SIZE / kGroup / kAcross;
  await_earlier_kernels();
  start_next_kernel();
  const Problem& p = b.problem;
  const u32 head = block_index() / p.queries.slots;
  const Slot slot(p.queries, block_index() % p.queries.slots, kQueries);
  const int row = thread_index() / kAcross, first_group = thread_index() % kAcross;
  if (row >= slot.count) return;

  const Band band = p.band(slot.sequence, kQueries);
  const int query = slot.first + row, first = larger(query + band.first, 0);
  const int last = smaller(query + band.last, band.keys.length - 1);
  const bool has_anchor = is_anchored && first <= last;
  const Keys* keys = p.tiles.keys + (head / p.gqa_group * p.keys.slots + band.keys.first_slot);
  QuerySums& sums = b.sums[block_index()];
  Vector<F32, kGroup> groups[kTurns];
  TWIN8_UNROLL
  for (int turn = 0; turn < kTurns; ++turn) {
    groups[turn] = groups[turn].at(reinterpret_cast<const u32*>(sums.group(row, turn * kAcross + first_group)));
  }

  const i64 entry = p.entry(head, slot.token() + row);
  const float score_sum = load<float>(&sums.of_scores[row]);
  const float excess = has_anchor ? score_sum - (of_lse ? load<float>(of_lse + entry) : 0.0f) : 0.0f;
  if (first_group == 0) store(score_sums + entry, score_sum);
  TWIN8_UNROLL
  for (int i = 0; i < 2 * kTurns; ++i) {
    const int turn = i / 2, within = i % 2 * kPieceChannels;
    const int channel = (turn * kAcross + first_group) * kGroup + within;
    Words<4> near[3] = {};
    TWIN8_UNROLL
    for (int back = 0; back < 3; ++back) {
      const int key = larger(last - back, first);
      if (has_anchor) near[back] = load_words<4>(keys[key / kTokens].at(key % kTokens, channel * sizeof(Element)));
    }
    const auto result = Vector<OUTPUT, kPieceChannels>::of([&](int c) {
      const float anchor = median_of(value_in(near[0], c), value_in(near[1], c), value_in(near[2], c));
      return multiply_add(-excess, anchor, groups[turn][slot_of(within + c)]) * p.scale;
    });
    if (channel < of_q.channels) result.store_at(of_q.at(head, slot.token() + row) + channel);
  }
}

}  // namespace twin8
