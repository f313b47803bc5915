// Attention of one new token over a KV cache, split along the keys (split-KV).
//
// A block takes one split of one KV head, for ROWS of the query heads that share it, so that GQA
// reads each key once. Its waves take turns of kSide keys, and meet only at the end.
// Parameters: ROWS, at most kSide; SOFTCAP.
#include "cache.cuh"
#include "partials.cuh"

namespace twin8 {

constexpr int kUsedLines = (ROWS * kLines + kSide - 1) / kSide;

// With FP8, a weight includes its value's scale, and needs bf16's range.
template <bool kIsFp8>
struct WeightDtype : INPUT {};
template <>
struct WeightDtype<true> : BF16 {};
using Weight = WeightDtype<IS_FP8>;

struct Decode {
  const INPUT::Bits* q;            // [batch, heads, HEAD]
  const u8 *k, *v;                 // [batch, kv_heads, capacity, HEAD]
  const float *k_scale, *v_scale;  // [batch, kv_heads, capacity]
  const int *starts, *length;      // a sequence's keys are those from its start to the common length
  void* partials;                  // [batch, heads, splits] of StoredPartial
  int capacity, window;            // at most the last `window` keys are seen
  u32 kv_heads, gqa_group, splits;
  float scale, softcap;
};

// One block's work. It is found on the device, so that a graph serves any length.
struct Share {
  u32 split, rows, kv_head;  // the head counts across the batch
  i64 first_query;
  int first, end;  // keys

  TWIN8_DEVICE explicit Share(const Decode& d) {
    const u32 passes = ceil_div(d.gqa_group, ROWS), pass = block_index() % passes;
    split = block_index() / passes % d.splits;
    kv_head = block_index() / passes / d.splits;
    rows = smaller<u32>(d.gqa_group - pass * ROWS, ROWS);
    first_query = i64(kv_head) * d.gqa_group + pass * ROWS;

    const int length = larger(smaller(load<int>(d.length), d.capacity), 0);
    const int given_start = d.starts ? load<int>(d.starts + kv_head / d.kv_heads) : 0;
    const int start = smaller(larger(larger(given_start, length - d.window), 0), length);
    const int each = ceil_div(length - start, d.splits * kSide) * kSide;
    first = start + split * each;
    end = smaller(first + each, length);
  }
};

// The rows of a cache from a key to the end of a share. Past the end it is empty.
TWIN8_DEVICE Window rows_from(const void* cache, int row_bytes, const Decode& d, const Share& share,
                              int key) {
  const i64 row = i64(share.kv_head) * d.capacity + smaller(key, share.end - 1);
  return {static_cast<const u8*>(cache) + row * row_bytes,
          Offset(larger(smaller(share.end - key, kSide), 0) * row_bytes)};
}

// One wave's online softmax and output accumulator. Scores are in base 2.
class Accumulator {
 public:
  TWIN8_DEVICE Accumulator(const Decode& d, const Share& share) : d_(d) {
    TWIN8_UNROLL
    for (int i = 0; i < kMmas * kUsedLines; ++i) {
      const int mma = i / kUsedLines, line = i % kUsedLines;
      const i64 query = share.first_query + smaller<u32>(matrix::own_line(line), share.rows - 1);
      const Words<2> four = load_words<2>(d.q + query * HEAD + Keys::own_channel(mma));
      q_[mma].at[0][line] = four.word[0];
      q_[mma].at[1][line] = four.word[1];
    }
    TWIN8_UNROLL
    for (Weighting& weighting : weightings_) weighting = {kLowest, 0.0f};
  }

  // Of the keys, the first `count` exist.
  TWIN8_DEVICE void weigh(const Keys& keys, const Scales& of_keys, const Scales& of_values, int count) {
    matrix::Accumulator products = {};
    TWIN8_UNROLL
    for (int mma = 0; mma < kMmas; ++mma) {
      matrix::add_16_bit<INPUT::kIsBfloat>(products, q_[mma], keys.operand(mma));
    }
    float key_scales[kOwnKeys], value_scales[kOwnKeys];
    TWIN8_UNROLL
    for (int i = 0; i < kOwnKeys; ++i) {
      key_scales[i] = of_keys.of_key(i) * d_.scale;
      value_scales[i] = of_values.of_key(i);
    }
    TWIN8_UNROLL
    for (int line = 0; line < kUsedLines; ++line) {
      float scores[kOwnKeys];
      TWIN8_UNROLL
      for (int i = 0; i < kOwnKeys; ++i) {
        const float score = capped(products.at[line][i / kRun][i % kRun] * key_scales[i]) * kLog2E;
        scores[i] = own_key(i) < count ? score : minus_infinity();
      }
      weigh_line(line, scores, value_scales);
    }
  }

  TWIN8_DEVICE void add(const Values& values) {
    TWIN8_UNROLL
    for (int mma = 0; mma < kMmas; ++mma) {
      matrix::Accumulator of_step = {};
      matrix::add_16_bit<Weight::kIsBfloat>(of_step, weights_, values.operand<Weight>(mma));
      TWIN8_UNROLL
      for (int i = 0; i < kUsedLines * kOwnKeys; ++i) {
        const int line = i / kOwnKeys, place = i % kOwnKeys;
        float& sum = sums_[line][place][mma];
        sum = multiply_add(sum, decay_[line], of_step.at[line][place / kRun][place % kRun]);
      }
    }
  }

  TWIN8_DEVICE void write(StoredPartial (&rows)[ROWS]) const {
    TWIN8_UNROLL
    for (int line = 0; line < kUsedLines; ++line) {
      const float total =
          across_lanes<Sum, 4 * kLanesBetweenPieces, kLanesBetweenPieces>(weightings_[line].total);
      const Weighting weighting = {weightings_[line].peak, total};
      if (matrix::own_line(line) >= ROWS) continue;
      StoredPartial& row = rows[matrix::own_line(line)];
      if (matrix::own_piece() == 0) store(&row.weighting, weighting);
      TWIN8_UNROLL
      for (int i = 0; i < kOwnKeys * kMmas; i += 4) {
        const float* four = sums_[line][i / kMmas] + i % kMmas;
        const int channel = own_key(i / kMmas) * kMmas + i % kMmas;
        store(row.sums + channel, packed<F32, 4>([&](int c) { return four[c]; }));
      }
    }
  }

 private:
  // softcap * tanh(score / softcap)
  TWIN8_DEVICE float capped(float score) const {
    if constexpr (!SOFTCAP) return score;
    const float grown = fast_exp2(score * (2.0f * kLog2E * fast_reciprocal(d_.softcap)));
    return multiply_add(fast_reciprocal(grown + 1.0f), -2.0f * d_.softcap, d_.softcap);
  }

  // A lane's total is of its own keys alone.
  TWIN8_DEVICE void weigh_line(int line, float (&scores)[kOwnKeys], const float (&value_scales)[kOwnKeys]) {
    Weighting& so_far = weightings_[line];
    float peak = so_far.peak;
    TWIN8_UNROLL
    for (const float score : scores) peak = larger_number(peak, score);
    peak = largest_in_line(peak);
    decay_[line] = fast_exp2(so_far.peak - peak);
    so_far = {peak, so_far.total * decay_[line]};
    TWIN8_UNROLL
    for (int i = 0; i < kOwnKeys; i += 2) {
      const float low = fast_exp2(scores[i] - peak), high = fast_exp2(scores[i + 1] - peak);
      so_far.total += low + high;
      weights_.at[i / 2][line] = Weight::pair(low * value_scales[i], high * value_scales[i + 1]);
    }
  }

  const Decode& d_;
  Pairs q_[kMmas] = {}, weights_ = {};
  Weighting weightings_[kUsedLines];
  float decay_[kUsedLines];
  float sums_[kUsedLines][kOwnKeys][kMmas] = {};  // each holds the channels of one of Values' lines
};

struct OfWaves {
  StoredPartial at[WAVES][ROWS];
};

// Keys are loaded again as soon as they have been multiplied, and so are values.
TWIN8_DEVICE void attend(Accumulator& acc, const Decode& d, const Share& share, int key) {
  Keys keys;
  Values values;
  Scales of_keys, of_values;
  const auto load_keys = [&](int first) {
    keys.load_from(rows_from(d.k, kRowBytes, d, share, first));
    of_keys.load_from(rows_from(d.k_scale, sizeof(float), d, share, first));
    of_values.load_from(rows_from(d.v_scale, sizeof(float), d, share, first));
    start_loads();
  };
  const auto load_values = [&](int first) {
    values.load_from(rows_from(d.v, kRowBytes, d, share, first));
    start_loads();
  };

  load_keys(key);
  load_values(key);
  TWIN8_ROLLED
  for (; key < share.end; key += WAVES * kSide) {
    acc.weigh(keys, of_keys, of_values, share.end - key);
    load_keys(key + WAVES * kSide);
    acc.add(values);
    load_values(key + WAVES * kSide);
  }
}

TWIN8_KERNEL(kThreads) decode_attention(Decode d) {
  start_next_kernel();
  await_earlier_kernels();
  const Share share(d);
  const int wave = uniform(thread_index() / kWave), first_key = share.first + wave * kSide;

  Accumulator acc(d, share);
  if (first_key < share.end) attend(acc, d, share, first_key);
  acc.write(shared<OfWaves>().at[wave]);
  block_barrier();

  for (u32 i = thread_index(); i < share.rows * kQuads; i += kThreads) {
    const int row = i / kQuads, quad = i % kQuads;
    Partial partial;
    TWIN8_UNROLL
    for (const auto& of_wave : shared<OfWaves>().at) partial.merge(of_wave[row].read(quad));
    const i64 place = (share.first_query + row) * d.splits + share.split;
    static_cast<StoredPartial*>(d.partials)[place].write(partial, quad);
  }
}

}  // namespace twin8
