// Attention on Hopper. One producer wave fills a ring of stages by TMA. Two consumer warpgroups
// have 64 queries each, and one computes its softmax while the other's WGMMAs run.
// Parameters: STAGES and SHARED_BYTES.
#include "../attention.cuh"
#include "attention_wgmma.cuh"
#include "../../../platform/sm90/ring.cuh"

namespace twin8 {
namespace sm90 {

constexpr int kWaves = kTokens / kWgmmaRows * kWarpgroupWaves;
constexpr int kThreads = (kWaves + kWarpgroupWaves) * kWave;

// The operands of one iteration: a step's keys, and the previous step's values.
struct Stage {
  alignas(1024) tiles::Tile k;
  ValuesAndOnes values;
};

struct Shared {
  alignas(1024) tiles::Tile q;
  Stage stages[STAGES];
  Barrier full[STAGES], free[STAGES];

  // Every thread calls it.
  TWIN8_DEVICE void set_up() {
    constexpr int kWords = sizeof(ValuesAndOnes::ones) / 4;
    for (int i = thread_index(); i < STAGES * kWords; i += kThreads) {
      stages[i / kWords].values.ones[i % kWords] = kFourOnes;
    }
    if (thread_index() < STAGES) {
      full[thread_index()].set_up(1);
      free[thread_index()].set_up(kWaves);
    }
    fence_for_tma();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

TWIN8_DEVICE Shared& memory() { return dynamic_shared<Shared>(); }

// Run by one wave. The first stage has the queries instead of values, and the last has no keys.
TWIN8_DEVICE void fetch_tiles(const Attention& a, const Queries& queries) {
  Cursor cursor;
  for (int step = 0; step <= queries.steps; ++step, cursor.step()) {
    Stage& stage = memory().stages[cursor.stage];
    Barrier& full = memory().full[cursor.stage];
    memory().free[cursor.stage].wait(cursor.phase ^ 1);
    if (!is_elected()) continue;
    const bool has_keys = step < queries.steps;
    full.arrive_and_expect((1 + has_keys) * sizeof(tiles::Tile));
    if (step == 0) tma_load_bulk(memory().q, a.q[queries.q_tile], full);
    if (step > 0) tma_load_bulk(stage.values.v, a.v[queries.first_kv_tile + step - 1], full);
    if (has_keys) tma_load_bulk(stage.k, a.k[queries.first_kv_tile + step], full);
  }
}

// One wave's queries and their output accumulator. The tensor cores would lose the small terms of a
// long sum, so each step is accumulated separately and added in fp32.
class Accumulator {
 public:
  TWIN8_DEVICE Accumulator(const Attention& a, const Queries& queries, int wave)
      : softmax_(a, queries, wave * kWgmmaRows / kWarpgroupWaves),
        q_(token_descriptor(memory().q.codes + wave / kWarpgroupWaves * kWgmmaRows * HEAD)) {}

  // A step's softmax overlaps with the GEMM of the previous step's probabilities and values.
  TWIN8_DEVICE void multiply(int steps) {
    softmax_.fetch_scales(0);
    await_stage();
    start_scores();
    finish_stage();
    conversion_ = weigh(0);
    round_weights();

    for (int step = 1; step < steps; ++step) {
      softmax_.fetch_scales(step);
      await_stage();
      start_scores();
      start_values();
      wgmma_wait<1>();
      const Softmax::Conversion next = weigh(step);
      scores_.fence_registers();
      finish_stage();
      add_values();
      conversion_ = next;
      round_weights();
    }

    await_stage();
    start_values();
    wgmma_wait<0>();
    add_values();
  }

  TWIN8_DEVICE void write() const {
    softmax_.write([&](int line, int run) { return acc_[run][line]; },
                   [](int run) { return Fragment::own_run(run); });
  }

 private:
  TWIN8_DEVICE void await_stage() const { memory().full[cursor_.stage].wait(cursor_.phase); }

  TWIN8_DEVICE void start_scores() {
    wgmma_fence();
    scores_.start(q_, token_descriptor(&memory().stages[cursor_.stage].k));
    wgmma_commit();
  }

  TWIN8_DEVICE void start_values() {
    wgmma_fence();
    of_step_.start(weights_, memory().stages[cursor_.stage].values);
    wgmma_commit();
  }

  TWIN8_DEVICE void finish_stage() {
    wgmma_wait<0>();
    if (lane() == 0) memory().free[cursor_.stage].arrive();
    cursor_.step();
  }

  TWIN8_DEVICE float& score(int line, int i) { return scores_.at[i / 2][line][i % 2]; }

  TWIN8_DEVICE Softmax::Conversion weigh(int step) {
    scores_.fence_registers();
    return softmax_.weigh(step, [&](int line, int i) -> float& { return score(line, i); },
                          [](int i) { return Fragment::own_run(i / 2) + i % 2; });
  }

  TWIN8_DEVICE void round_weights() {
    TWIN8_UNROLL
    for (int word = 0; word < kTokens / 16; ++word) {
      TWIN8_UNROLL
      for (int line = 0; line < kLines; ++line) {
        const auto codes = encode<4>([&](int byte) { return score(line, 4 * word + byte); });
        weights_.at[word / 2][word % 2][line] = codes.word[0];
      }
    }
    TWIN8_UNROLL
    for (auto& held : weights_.at) fence_operand(held);
  }

  TWIN8_DEVICE void add_values() {
    of_step_.fence_registers();
    TWIN8_UNROLL
    for (int line = 0; line < kLines; ++line) {
      const float factor = softmax_.add_total(conversion_, line, of_step_.total(line));
      TWIN8_UNROLL
      for (int i = 0; i < 2 * WeightedValues::kRuns; ++i) {
        float& sum = acc_[i / 2][line][i % 2];
        sum = multiply_add(sum, factor, of_step_.at[i / 2][line][i % 2]);
      }
    }
  }

  Softmax softmax_;
  u64 q_;
  Cursor cursor_;
  Scores scores_;
  Weights weights_;
  Softmax::Conversion conversion_;
  WeightedValues of_step_;
  float acc_[WeightedValues::kRuns][2][2] = {};
};

}  // namespace sm90

TWIN8_KERNEL(sm90::kThreads) attention_hopper(const __grid_constant__ Attention a) {
  using namespace sm90;
  const int wave = wave_index();
  const Queries queries(a);
  memory().set_up();
  block_barrier();
  await_earlier_kernels();
  start_next_kernel();

  if (wave >= kWaves) {
    setmaxnreg_dec<24>();
    if (wave == kWaves) fetch_tiles(a, queries);
  } else {
    setmaxnreg_inc<240>();
    Accumulator acc(a, queries, wave);
    acc.multiply(queries.steps);
    acc.write();
  }
}

}  // namespace twin8
