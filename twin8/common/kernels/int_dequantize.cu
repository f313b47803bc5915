// The real values of integer weights, one block of them a block of threads. Parameter: OUTPUT.
#include "block.cuh"
#include "int_weights.cuh"

namespace twin8 {

static_assert(WAVES == ints::kStrips);

TWIN8_KERNEL(kThreads)
int_dequantize(const ints::Block* blocks, const float* scales, OUTPUT::Bits* out, i64 channels,
               i64 depth) {
  using namespace ints;
  const u32 steps = ceil_div(depth, kDepth), strip = thread_index() / kWave;
  const i64 first_channel = i64(block_index() / steps) * kChannels + own_channel(strip);
  const i64 first_col = i64(block_index() % steps) * kDepth + 2 * matrix::own_piece();
  await_earlier_kernels();
  start_next_kernel();

  Strip w;
  w.read(blocks[block_index()], strip);
  TWIN8_UNROLL
  for (int line = 0; line < kLines; ++line) {
    const i64 channel = first_channel + line;
    if (channel >= channels) return;
    const float of_channel = GROUP ? 1.0f : load<float>(scales + channel);
    TWIN8_UNROLL
    for (int i = 0; i < 2 * kSlices; ++i) {
      const u32 pair = w.whole_numbers(i / 2).at[i % 2][line];
      const float scale = GROUP ? w.scale(i / 2 / kGroupSlices, line) : of_channel;
      const auto real = packed<OUTPUT, 2>([&](int half) { return INPUT::value(pair, half) * scale; });
      const i64 col = first_col + i * matrix::kPairsDepth / 2;
      store_first(out + channel * depth + col, real, depth - col);
    }
  }
}

}  // namespace twin8
