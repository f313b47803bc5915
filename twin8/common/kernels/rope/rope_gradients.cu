// The backward pass of rope.cu: it joins the gradients of q, k and v. With NORM, a block goes through
// many heads, and leaves its sums of the two weights' gradients for sum_columns.cu.
#include "head.cuh"

namespace twin8 {

// A lane's sums for the weights of q and of k.
class WeightSums {
 public:
  TWIN8_DEVICE void add(const Place& place, int half, int i, float term) {
    at_[0][half][i] += place.is_query() ? term : 0.0f;
    at_[1][half][i] += place.is_query() || place.is_value() ? 0.0f : term;
  }

  // Adds those of the whole block, and writes them as one row [q's | k's].
  TWIN8_DEVICE void store_at(float* row) const {
    OfWaves& of_waves = shared<OfWaves>();
    TWIN8_UNROLL
    for (int n = 0; n < 4 * kOfHalf; ++n) {
      const int half = n / kOfHalf, i = n % kOfHalf;
      const float sum = across_lanes<Sum, kWave, LANES>(at_[half / 2][half % 2][i]);
      if (thread_index() % kWave >= LANES || !Head<F32>::exists(i)) continue;
      store(&of_waves.at[thread_index() / kWave][half * kHalf + Head<F32>::place(i)], sum);
    }
    block_barrier();
    for (int col = thread_index(); col < 2 * HEAD_DIM; col += kThreads) {
      float sum = 0.0f;
      TWIN8_UNROLL
      for (const auto& of_wave : of_waves.at) sum += load<float>(&of_wave[col]);
      store(row + col, sum);
    }
  }

 private:
  struct OfWaves {
    float at[WAVES][2 * HEAD_DIM];
  };

  float at_[2][2][kOfHalf] = {};
};

// `joined` is the forward pass's input, which only a norm needs. `weight_sums` may be null.
TWIN8_KERNEL(kThreads)
rope_gradients(const INPUT::Bits* joined, INPUT::Bits* grad_joined, float* weight_sums, Rope p,
               u32 blocks) {
  await_earlier_kernels();
  start_next_kernel();
  [[maybe_unused]] WeightSums sums;

  const u64 step = u64(blocks) * kHeadsABlock;
  for (u64 first = u64(block_index()) * kHeadsABlock; first < p.head_count; first += step) {
    const u64 index = first + thread_index() / LANES;
    const Place place = p.place(index);
    const Head<INPUT> grad(p.apart(place));
    const Head<ANGLE> cos(p.cos + p.angles(place)), sin(p.sin + p.angles(place));
    const auto of_normed = [&](int half, int i) {
      const float turned = grad(1 - half, i) * sin(1 - half, i);
      return multiply_add(grad(half, i), cos(half, i), half == 0 ? turned : -turned);
    };
#if NORM
    const Head<INPUT> x(joined + place.index * HEAD_DIM);
    const Head<WEIGHT> weight(p.weight(place));
    const float inverse = inverse_rms(x, p.eps);
    const auto unit = [&](int half, int i) { return x(half, i) * inverse; };
    const auto of_unit = [&](int half, int i) { return of_normed(half, i) * gain_of(weight(half, i)); };
    const float along_head = head_mean([&](int half, int i) { return of_unit(half, i) * unit(half, i); });
    const auto of_x = [&](int half, int i) {
      sums.add(place, half, i, of_normed(half, i) * unit(half, i));
      return (of_unit(half, i) - unit(half, i) * along_head) * inverse;
    };
#else
    const auto& of_x = of_normed;
#endif
    if (index != place.index) continue;
    Head<INPUT>::write(grad_joined + index * HEAD_DIM, [&](int half, int i) {
      const float of_rotated = of_x(half, i);
      return place.is_value() ? grad(half, i) : of_rotated;
    });
  }
  if (NORM && weight_sums) sums.store_at(weight_sums + i64(block_index()) * 2 * HEAD_DIM);
}

}  // namespace twin8
