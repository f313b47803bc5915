// Merges the splits of decode attention in a fixed order. One query per block. Parameter: OUTPUT.
#include "partials.cuh"

namespace twin8 {

constexpr int kTeams = kThreads / kQuads;  // each merges every kTeams-th split

struct OfTeams {
  StoredPartial at[kTeams];
};

TWIN8_KERNEL(kThreads) decode_merge(const void* partials, OUTPUT::Bits* out, int splits) {
  const int quad = thread_index() % kQuads, team = thread_index() / kQuads;
  const auto of_query = static_cast<const StoredPartial*>(partials) + i64(block_index()) * splits;
  await_earlier_kernels();
  start_next_kernel();

  Partial partial;
  for (int split = team; split < splits; split += kTeams) of_query[split].merge_into(partial, quad);
  shared<OfTeams>().at[team].write(partial, quad);
  block_barrier();
  if (team > 0) return;

  TWIN8_UNROLL
  for (int other = 1; other < kTeams; ++other) shared<OfTeams>().at[other].merge_into(partial, quad);
  const float total = partial.weighting.total, to_mean = total == 0.0f ? 0.0f : 1.0f / total;
  store(out + i64(block_index()) * HEAD + 4 * quad,
        packed<OUTPUT, 4>([&](int c) { return partial.sums[c] * to_mean; }));
}

}  // namespace twin8
