// Splits the joined projection into q, k and v, and gives q and k their QK-norm and RoPE.
#include "rotation.cuh"

namespace twin8 {

TWIN8_KERNEL(kThreads) rope(const INPUT::Bits* joined, Rope p) {
  const u64 index = u64(block_index()) * kHeadsABlock + thread_index() / LANES;
  const Place place = p.place(index);
  await_earlier_kernels();
  start_next_kernel();

  const Rotated head(joined, p, place);
  if (index == place.index) Head<INPUT>::write(p.apart(place), head);
}

}  // namespace twin8
