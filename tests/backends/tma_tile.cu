// Uses all that the launcher must carry for Hopper: a TMA descriptor by value, a 64-bit argument
// after it, a cluster, and more than 48 KiB of shared memory.
#include "../../twin8/common/platform/platform.cuh"

namespace twin8 {

struct alignas(64) TensorMap {
  char opaque[128];
};

constexpr int kRows = 256, kCols = 128, kSkipped = 64 * 1024;

extern "C" __global__ void tma_tile(u8* out, long long* tags,
                                    const __grid_constant__ TensorMap map, long long tag) {
  extern __shared__ __align__(1024) u8 room[];
  u8* tile = room + kSkipped;
  __shared__ unsigned long long arrived;
  const unsigned barrier = __cvta_generic_to_shared(&arrived);

  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier));
    asm volatile("fence.proxy.async;");
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier),
                 "r"(kRows * kCols));
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3}], [%4];" ::"r"(unsigned(__cvta_generic_to_shared(tile))),
        "l"(&map), "r"(0), "r"(blockIdx.x * kRows), "r"(barrier)
        : "memory");
    unsigned rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    tags[blockIdx.x] = tag + rank;
  }
  __syncthreads();

  unsigned done = 0;
  for (int tries = 0; !done && tries < 1 << 16; ++tries) {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(barrier)
        : "memory");
  }
  for (int i = threadIdx.x; i < kRows * kCols; i += blockDim.x) {
    out[blockIdx.x * kRows * kCols + i] = tile[i ^ (i >> 7 & 7) << 4];  // the 128-byte swizzle
  }
}

}  // namespace twin8
