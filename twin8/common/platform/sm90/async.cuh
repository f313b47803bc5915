// Hopper's asynchronous instructions: mbarriers, TMA and clusters.
#pragma once

#include "../platform.cuh"

namespace twin8::sm90 {

TWIN8_DEVICE u32 shared_address(const void* object) { return __cvta_generic_to_shared(object); }

template <class T>
TWIN8_DEVICE T& dynamic_shared() {
  extern __shared__ __align__(1024) u8 bytes[];
  return *reinterpret_cast<T*>(bytes);
}

TWIN8_DEVICE int lane() { return thread_index() % kWave; }

TWIN8_DEVICE int wave_index() { return from_lane(thread_index() / kWave, 0); }

// True in one lane of the wave, always the same one. All lanes must call it.
TWIN8_DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// These change each thread's number of registers. A whole warpgroup must make the same call.
template <int kRegisters>
TWIN8_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
TWIN8_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Named barriers, numbered 1 to 15, for kWaves of a block's waves. Arriving does not block.
template <int kWaves>
TWIN8_DEVICE void named_barrier_sync(int number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(kWaves * kWave));
}
template <int kWaves>
TWIN8_DEVICE void named_barrier_arrive(int number) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(kWaves * kWave));
}

// Afterwards, every block of the cluster may use the mbarriers that the others have set up.
TWIN8_DEVICE void publish_barriers_to_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// Makes this thread's stores to shared memory visible to TMA and WGMMA (the async proxy).
TWIN8_DEVICE void fence_for_tma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// An mbarrier. A phase ends when enough threads have arrived and all the bytes that they expect
// have been written.
class Barrier {
 public:
  TWIN8_DEVICE void set_up(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  TWIN8_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Counts as one arrival for the whole wave.
  TWIN8_DEVICE void arrive_as_wave() {
    __syncwarp();
    if (is_elected()) arrive();
  }

  // Arrives at the same barrier in the cluster's block of that rank.
  TWIN8_DEVICE void arrive_in(u32 rank) {
    u32 remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address()), "r"(rank));
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote) : "memory");
  }

  TWIN8_DEVICE void arrive_and_expect(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's copy_async() calls so far have landed. It does not block.
  TWIN8_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Waits for an even or an odd phase to end. A new barrier counts as having ended an odd one.
  TWIN8_DEVICE void wait(u32 parity) {
    while (!try_wait(parity)) {
    }
  }

  TWIN8_DEVICE u32 address() const { return shared_address(&state_); }

 private:
  TWIN8_DEVICE bool try_wait(u32 parity) {
    u32 ended;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(ended) : "r"(address()), "r"(parity) : "memory");
    return ended;
  }

  u64 state_;
};

// How long L2 keeps what a copy reads. What is read only once goes first, and spares the rest.
struct CachePolicy {
  // This encodes no hint, as in CUTLASS. createpolicy's evict_normal slows large GEMMs by 4 to 18%.
  u64 bits = 0x1000000000000000;

  TWIN8_DEVICE explicit CachePolicy(bool is_read_once) {
    if (is_read_once) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(bits));
  }
};

// A TMA descriptor of a matrix, which is copied in boxes of one size. A box's rows are 128 bytes
// long and swizzled: 16-byte piece p of row r lies at piece p ^ r % 8 in shared memory. Out of
// bounds, loads give zeros and stores do nothing. Only one thread calls each method.
struct alignas(64) TensorMap {
  u8 opaque[128];

  TWIN8_DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  TWIN8_DEVICE void load(void* box, int row, int col, Barrier& landed,
                         CachePolicy policy = CachePolicy(false)) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;"
        ::"r"(shared_address(box)), "l"(this), "r"(col), "r"(row), "r"(landed.address()), "l"(policy.bits)
        : "memory");
  }

  // Loads to the same address, and signals the same barrier, in each block whose bit is set in
  // `ranks`.
  TWIN8_DEVICE void load_multicast(u16 ranks, void* box, int row, int col, Barrier& landed) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
        ::"r"(shared_address(box)), "l"(this), "r"(col), "r"(row), "r"(landed.address()), "h"(ranks)
        : "memory");
  }

  TWIN8_DEVICE void store(const void* box, int row, int col) const {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 ::"l"(this), "r"(col), "r"(row), "r"(shared_address(box)) : "memory");
  }
};

// Copies an object to shared memory by TMA. Its size and both addresses must be multiples of 16.
template <class T>
TWIN8_DEVICE void tma_load_bulk(T& to, const T& from, Barrier& landed,
                                CachePolicy policy = CachePolicy(false)) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      ::"r"(shared_address(&to)), "l"(&from), "n"(sizeof(T)), "r"(landed.address()), "l"(policy.bits)
      : "memory");
}

// Starts to copy one number to shared memory. Unlike TMA, it takes any stride and alignment.
TWIN8_DEVICE void copy_async(float& to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(&to)), "l"(from) : "memory");
}

// The same for 16 aligned bytes. Unless they exist, it writes zeros and reads nothing.
TWIN8_DEVICE void copy_piece_async(void* to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(shared_address(to)), "l"(from), "r"(exists ? 16 : 0) : "memory");
}

// Adds an object's floats in shared memory to those in global memory by TMA, each atomically.
template <class T>
TWIN8_DEVICE void tma_add_bulk(T& to, const T& from) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               ::"l"(&to), "r"(shared_address(&from)), "n"(sizeof(T)) : "memory");
}

TWIN8_DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Waits until this thread's TMA stores have finished reading shared memory.
TWIN8_DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Stores four 8x8 matrices of 16-bit elements. A lane holds two elements of each, in the
// accumulator's layout. Lane l gives the address of row l % 8 of matrix l / 8.
TWIN8_DEVICE void stmatrix_x4(void* row, const u32 (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(shared_address(row)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

}  // namespace twin8::sm90
