// The ring of stages between the copy engine and the waves that multiply. Parameter: STAGES.
#pragma once

#include "async.cuh"

namespace twin8::sm90 {

// A place in the ring of stages.
struct Cursor {
  u32 stage = 0, lap = 0;  // only the lap's parity is kept

  TWIN8_DEVICE u32 previous() const { return (stage == 0 ? STAGES : stage) - 1; }

  TWIN8_DEVICE void step() {
    const bool wraps = stage == STAGES - 1;
    stage = wraps ? 0 : stage + 1;
    lap ^= wraps;
  }

  TWIN8_DEVICE void skip(u32 steps) {
    lap ^= (stage + steps) / STAGES % 2;
    stage = (stage + steps) % STAGES;
  }
};

}  // namespace twin8::sm90
