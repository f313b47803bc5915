// One head of one token, shared by LANES lanes of a wave. RoPE pairs each element of a head's first
// half with the same one of its second half, so a lane holds both.
//
// Parameters: the dtypes INPUT and ANGLE; HEAD_DIM; Q_HEADS, K_HEADS and V_HEADS; LANES; a lane's
// CHUNKS in each half, of VECTOR elements each; NORM, if q and k first get an RMSNorm, with its
// WEIGHT's dtype and ZERO_CENTRED, if its gain is 1 + weight.
#pragma once

#include "../block.cuh"
#include "../vector.cuh"

namespace twin8 {

constexpr int kHalf = HEAD_DIM / 2, kHeads = Q_HEADS + K_HEADS + V_HEADS;
constexpr int kHeadsABlock = kThreads / LANES, kOfHalf = CHUNKS * VECTOR;

// A lane's elements of a head. Those past the end of a half are zero.
template <class Dtype>
class Head {
 public:
  using Bits = typename Dtype::Bits;

  // Where the lane's i-th element of each half lies in that half.
  TWIN8_DEVICE static int place(int i) {
    return (i / VECTOR * LANES + thread_index() % LANES) * VECTOR + i % VECTOR;
  }
  TWIN8_DEVICE static bool exists(int i) { return LANES * kOfHalf == kHalf || place(i) < kHalf; }

  TWIN8_DEVICE explicit Head(const Bits* first) {
    TWIN8_UNROLL
    for (int n = 0; n < 2 * CHUNKS; ++n) {
      const int half = n / CHUNKS, i = n % CHUNKS * VECTOR;
      chunks_[n] = exists(i) ? Chunk::at(first + half * kHalf + place(i)) : Chunk{};
    }
  }

  TWIN8_DEVICE float operator()(int half, int i) const {
    return chunks_[half * CHUNKS + i / VECTOR][i % VECTOR];
  }

  // Rounds and writes what `real(half, i)` gives.
  template <class Real>
  TWIN8_DEVICE static void write(Bits* first, Real real) {
    TWIN8_UNROLL
    for (int n = 0; n < 2 * CHUNKS; ++n) {
      const int half = n / CHUNKS, i = n % CHUNKS * VECTOR;
      const Chunk chunk = Chunk::of([&](int j) { return real(half, i + j); });
      if (exists(i)) chunk.store_at(first + half * kHalf + place(i));
    }
  }

 private:
  using Chunk = Vector<Dtype, VECTOR>;

  Chunk chunks_[2 * CHUNKS];
};

// The head's mean of `term(half, i)`. The whole wave must call it.
template <class Term>
TWIN8_DEVICE float head_mean(Term term) {
  float sum = 0.0f;
  TWIN8_UNROLL
  for (int i = 0; i < 2 * kOfHalf; ++i) sum += term(i / kOfHalf, i % kOfHalf);
  return across_lanes<Sum, LANES>(sum) * (1.0f / HEAD_DIM);
}

TWIN8_DEVICE float inverse_rms(const Head<INPUT>& x, float eps) {
  const float squares = head_mean([&](int half, int i) { return x(half, i) * x(half, i); });
  return fast_reciprocal(square_root(squares + eps));
}

TWIN8_DEVICE float gain_of(float weight) { return ZERO_CENTRED ? 1.0f + weight : weight; }

// The heads of the joined projection [q | k | v] are numbered in the order of memory.
struct Place {
  u64 index;
  u32 batch, position, head;

  TWIN8_DEVICE bool is_query() const { return head < Q_HEADS; }
  TWIN8_DEVICE bool is_value() const { return head >= Q_HEADS + K_HEADS; }
};

// q, k or v, or its gradient, as [batch, heads, length, HEAD_DIM]. Strides count elements.
struct Heads {
  INPUT::Bits* data;
  i64 batch_stride, head_stride, token_stride;

  TWIN8_DEVICE INPUT::Bits* at(const Place& place, u32 first_head) const {
    const i64 head = i64(place.head) - first_head;
    return data + place.batch * batch_stride + head * head_stride + place.position * token_stride;
  }
};

struct Rope {
  Heads q, k, v;
  const ANGLE::Bits *cos, *sin;  // [batch or 1, length, HEAD_DIM]
  const WEIGHT::Bits *q_weight, *k_weight;
  i64 angle_batch_stride;
  u64 head_count;  // of all tokens
  u32 length;
  float eps;

  // Past the end it repeats the last head, so that whole waves reach every shuffle.
  TWIN8_DEVICE Place place(u64 index) const {
    index = smaller(index, head_count - 1);
    const u32 token = index / kHeads;
    return {index, token / length, token % length, u32(index % kHeads)};
  }

  TWIN8_DEVICE INPUT::Bits* apart(const Place& place) const {
    INPUT::Bits *in_q = q.at(place, 0), *in_k = k.at(place, Q_HEADS);
    INPUT::Bits* in_v = v.at(place, Q_HEADS + K_HEADS);
    return place.is_query() ? in_q : place.is_value() ? in_v : in_k;
  }

  TWIN8_DEVICE i64 angles(const Place& place) const {
    return place.batch * angle_batch_stride + i64(place.position) * HEAD_DIM;
  }

  TWIN8_DEVICE const WEIGHT::Bits* weight(const Place& place) const {
    const WEIGHT::Bits *of_q = q_weight, *of_k = k_weight;
    return place.is_query() ? of_q : of_k;
  }
};

}  // namespace twin8
