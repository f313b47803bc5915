// out = x + factor * y
#include "../../twin8/common/kernels/block.cuh"

namespace twin8 {

struct Terms {
  float factor;
  i64 counts[1];
};

TWIN8_KERNEL(kThreads) add_scaled(const float* x, const float* y, float* out, Terms terms) {
  const i64 i = i64(block_index()) * kThreads + thread_index();
  await_earlier_kernels();
  if (i < terms.counts[0]) store(out + i, load<float>(x + i) + terms.factor * load<float>(y + i));
}

}  // namespace twin8
