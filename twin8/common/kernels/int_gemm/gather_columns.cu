// Puts the columns of x in the order of a weight's, for weights in activation order. A thread has
// kRun neighbouring columns of one row. Parameter: GROUPED, if each group of rows has its own order.
#include "../block.cuh"
#include "../dtypes.cuh"

namespace twin8 {

constexpr int kRun = 8;  // 16 bytes

// A block reads its row in wide loads and picks columns from shared memory, a stretch at a time.
// Picking them from L2 would read a whole sector for each, and only once the order had arrived.
struct Stretch {
  static constexpr int kColumns = 16384, kLoads = kColumns / kRun / kThreads;
  alignas(16) u16 x[kColumns];

  // The row is a whole number of runs.
  TWIN8_DEVICE void fill(const u16* row, u32 columns) {
    Words<kRun / 2> runs[kLoads];
    TWIN8_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      if (own_run(i) < columns) runs[i] = load<Words<kRun / 2>>(row + own_run(i));
    }
    TWIN8_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      if (own_run(i) < columns) *reinterpret_cast<Words<kRun / 2>*>(x + own_run(i)) = runs[i];
    }
  }

  TWIN8_DEVICE static u32 own_run(int i) { return (i * kThreads + thread_index()) * kRun; }
};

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
  start_next_kernel();
  await_earlier_kernels();
  const u32* order = g.order + u64(g.group_of(row)) * g.k;
  u32 cols[kRun];
  TWIN8_UNROLL
  for (int i = 0; i < kRun; ++i) cols[i] = load<u32>(order + smaller(first + i, g.k - 1));

  Words<kRun / 2> run = {};
  Stretch& stretch = shared<Stretch>();
  for (u32 start = 0; start < g.k; start += Stretch::kColumns) {
    const u32 columns = smaller(g.k - start, u32(Stretch::kColumns));
    if (start) block_barrier();
    stretch.fill(g.x + row * g.x_pitch + start, columns);
    block_barrier();
    TWIN8_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const u32 col = cols[i] - start;
      if (col < columns && first + i < g.k) run.word[i / 2] |= u32(stretch.x[col]) << i % 2 * 16;
    }
  }
  if (first < g.width) store(g.out + u64(row) * g.width + first, run);
}

}  // namespace twin8
