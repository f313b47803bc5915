// Sorts the tokens' choices by expert: a stable counting sort, so the order is the same on every run.
//
// A slot is one choice of one token. Each block has a share of the slots, and thread e looks through
// them for expert e. With several blocks, a first launch counts and a second places.
// Parameters: COUNTING; INDEX, the type of an expert's number; FACTOR, the routing weights' dtype.
#include "../block.cuh"
#include "../dtypes.cuh"

namespace twin8 {

struct Route {
  const INDEX* choices;        // [slots]. A number that is no expert's is dropped
  const FACTOR::Bits* weights;  // [slots], or null for ones
  int* counts;                 // [blocks, experts], or null if there is one block
  int* offsets;                // [experts]: where each one's rows end
  int* positions;              // [slots]: each one's row, or -1
  int* sources;                // [rows]: each one's token, or 0 in padding
  float* factors;              // [rows]: each one's routing weight, or 0 in padding
  int slots, slots_per_block, slots_per_token, blocks, experts, rows;
  int multiple;  // if it exceeds 1, each expert's rows are padded to a multiple of it, and not to 0
};

struct Turn {
  alignas(16) int choices[kThreads];
  int positions[kThreads];
};

// Numbers this thread's slots from `next` on, and gives the number after the last.
// Each thread gets one call of `use(slot, position)` for a slot of each turn.
template <class Use>
TWIN8_DEVICE int number_own_slots(const Route& r, int next, Use use) {
  Turn& turn = shared<Turn>();
  const int own = thread_index(), start = block_index() * r.slots_per_block;
  const int end = smaller(start + r.slots_per_block, r.slots);
  for (int first = start; first < end; first += kThreads) {
    const INDEX choice = first + own < end ? load<INDEX>(r.choices + first + own) : -1;
    store(&turn.choices[own], u64(choice) < u64(r.experts) ? int(choice) : -1);
    store(&turn.positions[own], -1);
    block_barrier();
    for (int i = 0; i < smaller(end - first, kThreads); i += 4) {
      const Words<4> four = load<Words<4>>(&turn.choices[i]);
      TWIN8_UNROLL
      for (int j = 0; j < 4; ++j) {
        if (int(four.word[j]) == own) store(&turn.positions[i + j], next++);
      }
    }
    block_barrier();
    if (first + own < end) use(first + own, load<int>(&turn.positions[own]));
  }
  return next;
}

TWIN8_DEVICE int count_own_slots(const Route& r) {
  return number_own_slots(r, 0, [](int, int) {});
}

struct WaveTotals {
  int at[WAVES];
};

// The sum over this thread and those before it. `total` gets the whole block's.
TWIN8_DEVICE int sum_of_threads_so_far(int value, int& total) {
  const int wave = thread_index() / kWave;
  int sum = sum_of_lanes_so_far(value);
  if (thread_index() % kWave == kWave - 1) store(&shared<WaveTotals>().at[wave], sum);
  block_barrier();
  total = 0;
  TWIN8_UNROLL
  for (int other = 0; other < WAVES; ++other) {
    const int of_other = load<int>(&shared<WaveTotals>().at[other]);
    total += of_other;
    sum += other < wave ? of_other : 0;
  }
  return sum;
}

TWIN8_DEVICE void fill_row(const Route& r, int row, int token, float factor) {
  store(r.sources + row, token);
  store(r.factors + row, factor);
}

TWIN8_DEVICE void place_slots(const Route& r) {
  const int expert = thread_index(), block = block_index();
  const bool exists = expert < r.experts;
  int count = r.counts ? 0 : count_own_slots(r), in_earlier_blocks = 0;
  for (int other = 0; r.counts && exists && other < r.blocks; ++other) {
    const int of_other = load<int>(r.counts + other * r.experts + expert);
    count += of_other;
    in_earlier_blocks += other < block ? of_other : 0;
  }
  const int height = exists && r.multiple > 1 ? ceil_div(larger(count, 1), r.multiple) * r.multiple : count;
  int used;
  const int end = sum_of_threads_so_far(height, used), start = end - height;
  if (exists && block == 0) store(r.offsets + expert, end);

  number_own_slots(r, start + in_earlier_blocks, [&](int slot, int position) {
    const float factor = r.weights ? FACTOR::value(load<FACTOR::Bits>(r.weights + slot), 0) : 1.0f;
    store(r.positions + slot, position);
    if (position >= 0) fill_row(r, position, slot / r.slots_per_token, factor);
  });
  for (int row = start + count + block; row < end; row += r.blocks) fill_row(r, row, 0, 0.0f);
  for (int row = used + block * kThreads + expert; row < r.rows; row += r.blocks * kThreads) {
    fill_row(r, row, 0, 0.0f);
  }
}

TWIN8_KERNEL(kThreads) route(Route r) {
  await_earlier_kernels();
  start_next_kernel();
  if constexpr (!COUNTING) return place_slots(r);
  const int count = count_own_slots(r);
  if (int(thread_index()) < r.experts) store(r.counts + block_index() * r.experts + thread_index(), count);
}

}  // namespace twin8
