// Attention on Hopper. One wave has the copy engine fill a ring of stages. Two groups of four waves
// have 64 queries each, and one's softmax runs under the other's products.
// Parameters: STAGES and SHARED_BYTES.
#include "../attention.cuh"
#include "attention_products.cuh"
#include "../../../platform/sm90/ring.cuh"

namespace twin8 {
namespace sm90 {

constexpr int kWaves = kTokens / kSlabRows * kGroupWaves, kThreads = (kWaves + kGroupWaves) * kWave;

// What is multiplied at one time: a step's keys, and the values of the step before.
struct Stage {
  alignas(1024) tiles::Tile k;
  ValuesAndOnes values;
};

struct Shared {
  alignas(1024) tiles::Tile q;
  Stage stages[STAGES];
  Barrier full[STAGES], free[STAGES];

  // By every thread.
  TWIN8_DEVICE void set_up() {
    constexpr int kWords = sizeof(ValuesAndOnes::ones) / 4;
    for (int i = thread_index(); i < STAGES * kWords; i += kThreads) {
      stages[i / kWords].values.ones[i % kWords] = kFourOnes;
    }
    if (thread_index() < STAGES) {
      full[thread_index()].set_up(1);
      free[thread_index()].set_up(kWaves);
    }
    publish_to_copy_engine();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

TWIN8_DEVICE Shared& memory() { return dynamic_shared<Shared>(); }

// By one wave. The first stage has no values, and brings the queries; the last has no keys.
TWIN8_DEVICE void fetch_tiles(const Attention& a, const Queries& queries) {
  Cursor cursor;
  for (int step = 0; step <= queries.steps; ++step, cursor.step()) {
    Stage& stage = memory().stages[cursor.stage];
    Barrier& full = memory().full[cursor.stage];
    memory().free[cursor.stage].wait(cursor.lap ^ 1);
    if (!is_elected()) continue;
    const bool has_keys = step < queries.steps;
    full.arrive_and_expect((1 + has_keys) * sizeof(tiles::Tile));
    if (step == 0) load_object(memory().q, a.q[queries.q_tile], full);
    if (step > 0) load_object(stage.values.v, a.v[queries.first_kv_tile + step - 1], full);
    if (has_keys) load_object(stage.k, a.k[queries.first_kv_tile + step], full);
  }
}

// One wave's queries and their sums. The matrix unit would lose small terms of a long sum, so each
// step is summed apart.
class WaveSums {
 public:
  TWIN8_DEVICE WaveSums(const Attention& a, const Queries& queries, int wave)
      : softmax_(a, queries, wave * kSlabRows / kGroupWaves),
        q_(tokens_at(memory().q.codes + wave / kGroupWaves * kSlabRows * HEAD)) {}

  // A step's softmax starts under the product of the step before with its values.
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
      await_batches<1>();
      const Softmax::Conversion next = weigh(step);
      scores_.settle();
      finish_stage();
      add_values();
      conversion_ = next;
      round_weights();
    }

    await_stage();
    start_values();
    await_batches<0>();
    add_values();
  }

  TWIN8_DEVICE void write() const {
    softmax_.write([&](int line, int run) { return sums_[run][line]; },
                   [](int run) { return Slab::own_run(run); });
  }

 private:
  TWIN8_DEVICE void await_stage() const { memory().full[cursor_.stage].wait(cursor_.lap); }

  TWIN8_DEVICE void start_scores() {
    open_batch();
    scores_.start(q_, tokens_at(&memory().stages[cursor_.stage].k));
    close_batch();
  }

  TWIN8_DEVICE void start_values() {
    open_batch();
    of_step_.start(weights_, memory().stages[cursor_.stage].values);
    close_batch();
  }

  TWIN8_DEVICE void finish_stage() {
    await_batches<0>();
    if (lane() == 0) memory().free[cursor_.stage].arrive();
    cursor_.step();
  }

  TWIN8_DEVICE float& score(int line, int i) { return scores_.at[i / 2][line][i % 2]; }

  TWIN8_DEVICE Softmax::Conversion weigh(int step) {
    scores_.settle();
    return softmax_.weigh(step, [&](int line, int i) -> float& { return score(line, i); },
                          [](int i) { return Slab::own_run(i / 2) + i % 2; });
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
    for (auto& held : weights_.at) finish_writing(held);
  }

  TWIN8_DEVICE void add_values() {
    of_step_.settle();
    TWIN8_UNROLL
    for (int line = 0; line < kLines; ++line) {
      const float factor = softmax_.add_total(conversion_, line, of_step_.total(line));
      TWIN8_UNROLL
      for (int i = 0; i < 2 * WeightedValues::kRuns; ++i) {
        float& sum = sums_[i / 2][line][i % 2];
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
  float sums_[WeightedValues::kRuns][2][2] = {};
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
    give_up_registers_beyond<24>();
    if (wave == kWaves) fetch_tiles(a, queries);
  } else {
    take_registers_up_to<240>();
    WaveSums sums(a, queries, wave);
    sums.multiply(queries.steps);
    sums.write();
  }
}

}  // namespace twin8
