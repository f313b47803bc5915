// Dequantizes integer weights, one `Block` of them per thread block. The values pass through shared
// memory, so that the stores are coalesced. Parameter: OUTPUT.
#include "../block.cuh"
#include "int_weights.cuh"

namespace twin8 {
namespace ints {

static_assert(WAVES == kStrips);
constexpr int kPieceElements = sizeof(Words<4>) / sizeof(OUTPUT::Bits);
constexpr int kRowPieces = kBlockK / kPieceElements;

struct Real {
  alignas(16) OUTPUT::Bits rows[kChannels][kBlockK + kPieceElements];  // padded, against bank conflicts
};

TWIN8_DEVICE void share_line(const Strip& w, int line, int channel, float of_channel) {
  TWIN8_UNROLL
  for (int i = 0; i < 2 * kSlices; ++i) {
    const int col = i / 4 * 2 * matrix::kMma16BitK + matrix::own_pair(i % 4);
    store(&shared<Real>().rows[channel][col],
          packed<OUTPUT, 2>([&](int element) { return w.real(i / 2, i % 2, line, element, of_channel); }));
  }
}

}  // namespace ints

TWIN8_KERNEL(kThreads)
int_dequantize(const ints::Block* blocks, const float* scales, OUTPUT::Bits* out, i64 channels,
               i64 k) {
  using namespace ints;
  const u32 steps = ceil_div(k, kBlockK), strip = thread_index() / kWave;
  const i64 top = i64(block_index() / steps) * kChannels, left = i64(block_index() % steps) * kBlockK;
  await_earlier_kernels();
  start_next_kernel();

  Strip w;
  w.read(blocks[block_index()], strip);
  TWIN8_UNROLL
  for (int line = 0; line < kLines; ++line) {
    const int channel = own_channel(strip) + line;
    const float of_channel = GROUP ? 1.0f : load<float>(scales + smaller(top + channel, channels - 1));
    share_line(w, line, channel, of_channel);
  }
  block_barrier();

  const int col = thread_index() % kRowPieces * kPieceElements;
  const int rows = smaller<i64>(kChannels, channels - top);
  for (int row = thread_index() / kRowPieces; row < rows; row += kThreads / kRowPieces) {
    const Words<4> real = load_words<4>(&shared<Real>().rows[row][col]);
    store_first(out + (top + row) * k + left + col, real, k - left - col);
  }
}

}  // namespace twin8
