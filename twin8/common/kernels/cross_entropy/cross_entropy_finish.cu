// The sum or the mean of the rows' losses. One block adds them, so their order is always the same.
#include "../block.cuh"

namespace twin8 {

struct OfCounts;

TWIN8_KERNEL(kThreads) cross_entropy_finish(const float* losses, const int* targets, float* loss,
                                            float* divisor, bool mean, i64 rows) {
  await_earlier_kernels();
  start_next_kernel();

  float sum = 0.0f, count = 0.0f;
  for (i64 row = thread_index(); row < rows; row += kThreads) {
    sum += load<float>(losses + row);
    count += load<int>(targets + row) >= 0;
  }
  sum = across_block<Sum, void>(sum);
  count = mean ? across_block<Sum, OfCounts>(count) : 1.0f;
  if (thread_index() == 0) {
    store(loss, sum / count);
    store(divisor, count);
  }
}

}  // namespace twin8
