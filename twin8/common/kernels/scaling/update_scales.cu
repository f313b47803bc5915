// One step of delayed scaling for many states, a block for each. Parameter: MOST_STATES.
#include "../block.cuh"
#include "../dtypes.cuh"

namespace twin8 {

struct States {
  struct Tensors {
    float* scale;
    float* amax;
    float* history;  // the newest first
  };
  struct Settings {
    u32 length;     // of the history
    float divisor;  // the format's largest value, less the margin
  };

  const float* agreed;  // null, or the amaxes that stand in for the states' own
  Tensors tensors[MOST_STATES];
  Settings settings[MOST_STATES];
};

TWIN8_KERNEL(kThreads) update_scales(States states) {
  const States::Tensors t = states.tensors[block_index()];
  const States::Settings settings = states.settings[block_index()];
  await_earlier_kernels();
  start_next_kernel();

  const float amax = load<float>(states.agreed ? states.agreed + block_index() : t.amax);
  block_barrier();
  if (thread_index() == 0) store(t.amax, 0.0f);
  if (!(amax > 0.0f && amax < from_bits(kInfBits))) return;

  // Shifts the oldest entries first, so that each is read before it is overwritten.
  float peak = 0x1p-100f;
  for (i64 end = settings.length; end > 0; end -= kThreads) {
    const i64 place = end - 1 - thread_index();
    const float entry = place > 0 ? load<float>(t.history + place - 1) : amax;
    peak = raise_peak(peak, entry);
    block_barrier();
    if (place >= 0) store(t.history + place, entry);
  }
  peak = across_block<Maximum, void>(peak);
  if (thread_index() == 0) store(t.scale, smaller(peak / settings.divisor, 0x1p125f));
}

}  // namespace twin8
