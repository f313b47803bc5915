// The ring of shared memory stages between TMA and the consumer waves. Parameter: STAGES.
#pragma once

#include "async.cuh"

namespace twin8::sm90 {

// A position in the ring.
struct Cursor {
  u32 stage = 0, phase = 0;  // the phase flips each time round the ring

  TWIN8_DEVICE u32 previous() const { return (stage == 0 ? STAGES : stage) - 1; }

  TWIN8_DEVICE void step() {
    const bool wraps = stage == STAGES - 1;
    stage = wraps ? 0 : stage + 1;
    phase ^= wraps;
  }

  TWIN8_DEVICE void skip(u32 steps) {
    phase ^= (stage + steps) / STAGES % 2;
    stage = (stage + steps) % STAGES;
  }
};

}  // namespace twin8::sm90
