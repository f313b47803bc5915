// Splits the joined projection into q, k and v, and gives q and k their QK-norm and RoPE.
#include "head.cuh"

namespace twin8 {

TWIN8_KERNEL(kThreads) rope(const INPUT::Bits* joined, Rope p) {
  const u64 index = u64(block_index()) * kHeadsABlock + thread_index() / LANES;
  const Place place = p.place(index);
  await_earlier_kernels();
  start_next_kernel();

  const Head<INPUT> x(joined + place.index * HEAD_DIM);
  const Head<ANGLE> cos(p.cos + p.angles(place)), sin(p.sin + p.angles(place));
#if NORM
  const Head<WEIGHT> weight(p.weight(place));
  const float inverse = inverse_rms(x, p.eps);
  const auto normed = [&](int half, int i) { return x(half, i) * inverse * gain_of(weight(half, i)); };
#else
  const auto& normed = x;
#endif
  if (index != place.index) return;
  Head<INPUT>::write(p.apart(place), [&](int half, int i) {
    const float turned = half == 0 ? -normed(1, i) : normed(0, i);
    const float rotated = multiply_add(normed(half, i), cos(half, i), turned * sin(half, i));
    return place.is_value() ? x(half, i) : rotated;
  });
}

}  // namespace twin8
