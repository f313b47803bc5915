// Zeroes the maxima that a first pass will update. Unlike a memset, it lets that pass use PDL.
//
// With a history, the last cell gets the delayed scale, or zero until the history holds a maximum.
// The host cannot decide this: it would have to synchronize, and a CUDA graph would freeze its
// answer.
#include "../block.cuh"

namespace twin8 {

TWIN8_KERNEL(kThreads) clear(float* peaks, const float* scale, const float* history, i64 count) {
  const i64 index = i64(block_index()) * kThreads + thread_index();
  await_earlier_kernels();
  start_next_kernel();
  if (index >= count) return;
  const bool holds_scale = history && index == count - 1 && load<float>(history) > 0.0f;
  store(peaks + index, holds_scale ? load<float>(scale) : 0.0f);
}

}  // namespace twin8
