// As rope.cu for one new token of each sequence, but k and v go straight into a KV cache.
//
// Parameter: IS_FP8, if the cache holds codes of ENCODING with a scale for each key and each value.
#include "../fp8.cuh"
#include "rotation.cuh"

namespace twin8 {

struct Cache {
  u8 *k, *v;                 // [batch, K_HEADS, capacity, HEAD_DIM]
  float *k_scale, *v_scale;  // [batch, K_HEADS, capacity]
  const int* length;         // with the new token, which is the last
  u32 capacity;
  float largest_code;
};

TWIN8_DEVICE float peak_of_head(const Rotated& real) {
  float peak = 0.0f;
  TWIN8_UNROLL
  for (int i = 0; i < 2 * kOfHalf; ++i) peak = raise_peak(peak, real(i / kOfHalf, i % kOfHalf));
  return across_lanes<Maximum, LANES>(peak);
}

TWIN8_DEVICE void write_codes(u8* head, const Scaler& scaler, const Rotated& real) {
  TWIN8_UNROLL
  for (int n = 0; n < 2 * CHUNKS; ++n) {
    const int half = n / CHUNKS, i = n % CHUNKS * VECTOR;
    store(head + half * kHalf + Head<INPUT>::place(i),
          encode<VECTOR>([&](int j) { return scaler(real(half, i + j)); }));
  }
}

TWIN8_KERNEL(kThreads) rope_into_cache(const INPUT::Bits* joined, Rope p, Cache cache) {
  static_assert(LANES * kOfHalf == kHalf && K_HEADS == V_HEADS);
  const u64 index = u64(block_index()) * kHeadsABlock + thread_index() / LANES;
  const Place place = p.place(index);
  start_next_kernel();
  await_earlier_kernels();
  const u32 slot = load<int>(cache.length) - 1;

  const Rotated real(joined, p, place);
  const float peak = IS_FP8 ? peak_of_head(real) : 0.0f;
  if (index != place.index) return;
  if (place.is_query()) return Head<INPUT>::write(p.q.at(place, 0), real);
  if (slot >= cache.capacity) return;

  const u32 kv_head = (place.head - Q_HEADS) % K_HEADS;
  const i64 row = (i64(place.batch) * K_HEADS + kv_head) * cache.capacity + slot;
  u8 *k = cache.k, *v = cache.v, *rows = place.is_value() ? v : k;
  if constexpr (!IS_FP8) {
    return Head<INPUT>::write(reinterpret_cast<INPUT::Bits*>(rows) + row * HEAD_DIM, real);
  }
  float *k_scale = cache.k_scale, *v_scale = cache.v_scale;
  const float scale = scale_of_peak(peak, cache.largest_code);
  if (thread_index() % LANES == 0) store((place.is_value() ? v_scale : k_scale) + row, scale);
  write_codes(rows + row * HEAD_DIM, Scaler(scale, cache.largest_code), real);
}

}  // namespace twin8
