// Hopper's asynchronous machinery: barriers in shared memory, the copy engine (TMA) and clusters.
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

// The lane's number wraps round. The compiler knows that all lanes then agree.
TWIN8_DEVICE int from_lane(int value, u32 lane) { return __shfl_sync(kAllLanes, value, lane); }
TWIN8_DEVICE int wave_index() { return from_lane(thread_index() / kWave, 0); }

// True in one lane of the wave, always the same. All must ask.
TWIN8_DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Four waves that start at a multiple of four all call the same one.
template <int kRegisters>
TWIN8_DEVICE void give_up_registers_beyond() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
TWIN8_DEVICE void take_registers_up_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// A barrier for some of a block's waves, by its number from 1 to 15. Only those that await it stop.
template <int kWaves>
TWIN8_DEVICE void await_meeting(int number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(kWaves * kWave));
}
template <int kWaves>
TWIN8_DEVICE void arrive_at_meeting(int number) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(kWaves * kWave));
}

// Every block of the cluster may then use the barriers that the others have set up.
TWIN8_DEVICE void publish_barriers_to_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// Lets the copy engine see what this thread has stored in shared memory.
TWIN8_DEVICE void publish_to_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A phase ends when enough threads have arrived and the bytes that they announced have landed.
class Barrier {
 public:
  TWIN8_DEVICE void set_up(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  TWIN8_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Once for the whole wave.
  TWIN8_DEVICE void arrive_as_wave() {
    __syncwarp();
    if (is_elected()) arrive();
  }

  // At its counterpart in one of the cluster's blocks.
  TWIN8_DEVICE void arrive_in(u32 rank) {
    u32 remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address()), "r"(rank));
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote) : "memory");
  }

  TWIN8_DEVICE void arrive_and_expect(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // For the end of an even or an odd phase. A new barrier counts as having ended an odd one.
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

// A matrix as the copy engine sees it, which moves boxes of one size. A box's rows are 128 bytes
// long, and piece p of row r lies in shared memory at piece p ^ r % 8. Outside the matrix, loads
// give zeros and stores do nothing. One thread calls each method.
struct alignas(64) TensorMap {
  u8 opaque[128];

  TWIN8_DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  TWIN8_DEVICE void load(void* box, int row, int col, Barrier& landed) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3}], [%4];"
        ::"r"(shared_address(box)), "l"(this), "r"(col), "r"(row), "r"(landed.address()) : "memory");
  }

  // To the same place, and the same barrier, in each block whose rank is a bit of `ranks`.
  TWIN8_DEVICE void load_to_all(u16 ranks, void* box, int row, int col, Barrier& landed) const {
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

// The copy engine brings it to shared memory. Its size and both addresses are multiples of 16.
template <class T>
TWIN8_DEVICE void load_object(T& to, const T& from, Barrier& landed) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(&to)), "l"(&from), "n"(sizeof(T)), "r"(landed.address()) : "memory");
}

// Until this thread's stores have read their boxes.
TWIN8_DEVICE void await_stored_boxes() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Four 8x8 matrices of 16-bit elements, of which a lane holds two as a matrix instruction leaves
// them. Lane l says where row l % 8 of matrix l / 8 goes.
TWIN8_DEVICE void store_matrices(void* row, const u32 (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(shared_address(row)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

}  // namespace twin8::sm90
