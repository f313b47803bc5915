// A loop whose counts are known. Each step has one streaming load, two MFMAs and one barrier.
#include "../../twin8/common/platform/platform.cuh"

namespace twin8 {

typedef float Quad __attribute__((vector_size(16)));
typedef i64 Pair __attribute__((vector_size(16)));

TWIN8_KERNEL(256) counted(Pair* data, int steps) {
  Quad sum = {};
  _Pragma("nounroll") for (int first = 0; first < steps; first += RING) {
    TWIN8_UNROLL
    for (int step = first; step < first + RING; ++step) {
      const Pair pair = __builtin_nontemporal_load(data + step * 256 + thread_index());
      sum = __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(pair[0], pair[1], sum, 0, 0, 0);
      sum = __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(pair[1], pair[0], sum, 0, 0, 0);
      block_barrier();
    }
  }
  store(data + thread_index(), sum);
}

}  // namespace twin8
