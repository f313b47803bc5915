// The backward pass's last kernel, which narrows q's gradient. A block has one tile of queries.
//
// A row's score gradients have a known sum, which rounding misses by a little. That excess times the
// keys' common part would swamp the result, so it is taken out along the last key that the row sees.
// Parameter: OUTPUT.
#include "../block.cuh"
#include "../vector.cuh"
#include "attention_gradients.cuh"

namespace twin8 {

TWIN8_KERNEL(kThreads)
attention_backward_finish(Backward b, const float* of_lse, const float* of_sinks, u32 is_anchored,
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
  const int query = slot.first + row, anchor = smaller(query + band.last, band.keys.length - 1);
  const bool has_anchor = is_anchored && anchor >= larger(query + band.first, 0);
  const Keys* keys = p.tiles.keys + (head / p.gqa_group * p.keys.slots + band.keys.first_slot);
  QuerySums& sums = b.sums[block_index()];
  Vector<F32, kGroup> groups[kTurns];
  Words<4> key[kTurns][2] = {};
  TWIN8_UNROLL
  for (int turn = 0; turn < kTurns; ++turn) {
    const int group = turn * kAcross + first_group;
    groups[turn] = groups[turn].at(reinterpret_cast<const u32*>(sums.group(row, group)));
    TWIN8_UNROLL
    for (int half = 0; has_anchor && half < 2; ++half) {
      key[turn][half] =
          load_words<4>(keys[anchor / kTokens].at(anchor % kTokens, (2 * group + half) * kPieceBytes));
    }
  }

  const i64 entry = p.entry(head, slot.token() + row);
  const float score_sum = load<float>(&sums.of_scores[row]);
  const float expected = (of_lse ? load<float>(of_lse + entry) : 0.0f) - load<float>(of_sinks + entry);
  const float excess = has_anchor ? score_sum - expected : 0.0f;
  if (first_group == 0) store(score_sums + entry, score_sum);
  TWIN8_UNROLL
  for (int i = 0; i < 2 * kTurns; ++i) {
    const int turn = i / 2, half = i % 2;
    const int channel = (turn * kAcross + first_group) * kGroup + half * kPieceChannels;
    if (channel >= of_q.channels) continue;
    Vector<OUTPUT, kPieceChannels>::of([&](int c) {
      const float sum = groups[turn][slot_of(half * kPieceChannels + c)];
      return multiply_add(-excess, value_in(key[turn][half], c), sum) * p.scale;
    }).store_at(of_q.at(head, slot.token() + row) + channel);
  }
}

}  // namespace twin8
