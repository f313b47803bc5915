// Zeroes the maxima that a first pass will raise. Unlike a memset, it lets that pass start early.
#include "block.cuh"

namespace twin8 {

TWIN8_KERNEL(kThreads) clear(float* peaks, i64 count) {
  const i64 index = i64(block_index()) * kThreads + thread_index();
  await_earlier_kernels();
  start_next_kernel();
  if (index < count) store(peaks + index, 0.0f);
}

}  // namespace twin8
