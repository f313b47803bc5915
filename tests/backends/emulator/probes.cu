// Small kernels, most of them wrong on purpose. PROBE selects one.
#include "../../../twin8/common/platform/platform.cuh"

namespace twin8 {

struct Slots {
  u32 of_thread[128];
};

struct TooLarge {
  u32 words[16 * 1024 + 1];
};

TWIN8_DEVICE void arrival_order(u32* out) {
  if (thread_index() % kWave == 0) store(out + 1 + load<u32>(out), thread_index());
  if (thread_index() % kWave == 0) store(out, load<u32>(out) + 1);
}

TWIN8_DEVICE void wave_maxima(u32* out) { store(out + thread_index(), wave_max(thread_index())); }

TWIN8_DEVICE void unwritten_shared(u32* out) {
  store(out + thread_index(), load<u32>(&shared<Slots>().of_thread[thread_index()]));
}

TWIN8_DEVICE void past_the_end(u32* out) { store(out + thread_index() + 1, 0u); }
TWIN8_DEVICE void before_the_start(u32* out) { store(out, load<u32>(out - 1)); }
TWIN8_DEVICE void past_shared(u32*) { store(shared<Slots>().of_thread + thread_index() + 1, 0u); }
TWIN8_DEVICE void misaligned(u32* out) { store(out + 1, Words<4>{}); }
TWIN8_DEVICE void too_much_shared(u32*) { shared<TooLarge>(); }

TWIN8_DEVICE void skipped_barrier(u32*) {
  if (thread_index() < 64) block_barrier();
}

TWIN8_DEVICE void two_barriers(u32*) {
  if (thread_index() < 64) {
    block_barrier();
  } else {
    block_barrier();
  }
}

TWIN8_DEVICE void partial_wave(u32*) {
  if (thread_index() % 2) wave_max(0);
}

TWIN8_KERNEL(128) probe(u32* out) { PROBE(out); }

}  // namespace twin8
