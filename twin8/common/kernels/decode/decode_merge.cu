// Merges the splits of decode attention in a fixed order. One query per block. Parameter: OUTPUT.
#include "partials.cuh"

namespace twin8 {

constexpr int kTeams = kThreads / kQuads;  // each merges every kTeams-th split
constexpr int kInFlight = 8;               // loads, whose latency is most of this kernel's time

struct OfTeams {
  StoredPartial at[kTeams];
};

TWIN8_KERNEL(kThreads) decode_merge(const void* partials, OUTPUT::Bits* out, int splits) {
  const int quad = thread_index() % kQuads, team = thread_index() / kQuads;
  const auto of_query = static_cast<const StoredPartial*>(partials) + i64(block_index()) * splits;
  start_next_kernel();
  await_earlier_kernels();

  Partial partial;
  TWIN8_ROLLED
  for (int first = 0; first < splits; first += kInFlight * kTeams) {
    Partial loaded[kInFlight];
    TWIN8_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int split = first + i * kTeams + team;
      if (split < splits) loaded[i] = of_query[split].read(quad);
    }
    TWIN8_UNROLL
    for (const Partial& each : loaded) partial.merge(each);
  }
  shared<OfTeams>().at[team].write(partial, quad);
  block_barrier();
  if (team > 0) return;

  TWIN8_UNROLL
  for (int other = 1; other < kTeams; ++other) partial.merge(shared<OfTeams>().at[other].read(quad));
  const float total = partial.weighting.total, to_mean = total == 0.0f ? 0.0f : 1.0f / total;
  store(out + i64(block_index()) * HEAD + 4 * quad,
        packed<OUTPUT, 4>([&](int c) { return partial.sums[c] * to_mean; }));
}

}  // namespace twin8
