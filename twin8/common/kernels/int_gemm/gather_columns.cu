// Puts the columns of x in the order of a weight's, for weights in activation order. A thread has
// kRun neighbouring columns of one row. Parameter: GROUPED, if each group of rows has its own order.
#include "../block.cuh"
#include "../dtypes.cuh"

namespace twin8 {

constexpr int kRun = 4;

struct Gather {
  const u16* x;
  const u32* order;    // [groups, k]
  const int* offsets;  // where each group's rows end
  u16* out;            // its rows are padded with zeros to `width`
  i64 x_pitch;         // in elements
  u32 width, k, groups;

  // The first that ends past the row. Offsets may fall, so the wave looks at them all.
  TWIN8_DEVICE u32 group_of(int row) const {
    if constexpr (!GROUPED) return 0;
    u32 group = groups - 1;
    for (u32 each = thread_index() % kWave; each < group; each += kWave) {
      if (load<int>(offsets + each) > row) group = each;
    }
    TWIN8_UNROLL
    for (int lanes = 1; lanes < kWave; lanes *= 2) group = smaller(group, from_lane_xor(group, lanes));
    return group;
  }
};

TWIN8_KERNEL(kThreads) gather_columns(Gather g) {
  const u32 across = ceil_div(g.width, kThreads * kRun), row = block_index() / across;
  const u32 first = (block_index() % across * kThreads + thread_index()) * kRun;
  if (!GROUPED && block_index() == 0 && thread_index() == 0 && g.k >= 4) prefetch_bytes(g.order, g.k / 4 * 16);
  await_earlier_kernels();
  start_next_kernel();
  const u32* order = g.order + u64(g.group_of(row)) * g.k;
  if (first >= g.width) return;

  Words<kRun / 2> run = {};
  TWIN8_UNROLL
  for (int i = 0; i < kRun; ++i) {
    const u32 col = smaller(load<u32>(order + smaller(first + i, g.k - 1)), g.k - 1);
    const u32 value = load<u16>(g.x + row * g.x_pitch + col);
    run.word[i / 2] |= first + i < g.k ? value << i % 2 * 16 : 0;
  }
  store(g.out + u64(row) * g.width + first, run);
}

}  // namespace twin8
