// Comes before a user's kernel, and makes NVRTC, hipRTC and the host accept the same source.
#pragma once

#if defined(TWIN8_AMD) && !defined(TWIN8_HOST) && !defined(__HIPCC_RTC__)
#error "twin8.Kernel needs hipRTC, and the installed one is too old for this target. Update ROCm."
#endif

// The library's own headers go in another namespace, which leaves only public names in twin8.
#define twin8 twin8_internal
#include "small_floats.cuh"
#undef twin8
#undef block_barrier

#include "standard.cuh"

#if defined(TWIN8_HOST)
#include "../host/language.cuh"
#include "../host/maths.cuh"
#endif

namespace twin8_internal {

// Unlike from_lane_xor, this holds for blocks of any shape.
TWIN8_DEVICE u32 shuffle_word(u32 word, int mask) {
#if defined(TWIN8_HOST)
  return twin8_shuffle_xor(word, mask);
#elif defined(TWIN8_AMD)
  return __shfl_xor(word, mask);
#else
  return __shfl_xor_sync(kAllLanes, word, mask);
#endif
}

}  // namespace twin8_internal
