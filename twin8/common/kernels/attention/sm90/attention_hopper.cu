// Attention's forward pass on Hopper. Parameters: STAGES, QUERY_COPIES and SHARED_BYTES.
//
// Blocks are persistent. One producer wave takes work items and fills a ring of stages, whose notes
// tell the consumers what to do. Two consumer warpgroups have 64 queries each, and one computes its
// softmax while the other's WGMMAs run. The pipeline runs on from one item into the next.
#include "../attention_totals.cuh"
#include "attention_wgmma.cuh"
#include "../../../platform/sm90/ring.cuh"

namespace twin8 {
namespace sm90 {

// A step passes through three iterations: for its scores, for their product with the values, and to
// be added to the output. A stage has one step's keys, and the previous step's values.
struct Stage {
  alignas(1024) tiles::Keys keys;
  ValuePart values;
  u32 ones[8 * kTokens / 4];
};

struct Note {
  enum Flag : u32 { kEndsItem = 16, kWritesItem = 32, kIsLast = 64 };  // among the step's own

  Step step;
  u32 written_item;  // which ends with the step that this iteration adds
};

struct Shared {
  static constexpr int kItems = 8;  // more than can be under way

  alignas(1024) tiles::Keys q[QUERY_COPIES];
  Stage stages[STAGES];
  Note notes[STAGES];
  Destination destinations[kItems];
  Barrier full[STAGES], free[STAGES], q_full[QUERY_COPIES], q_free[QUERY_COPIES];

  // Every thread calls it.
  TWIN8_DEVICE void set_up() {
    constexpr int kWords = sizeof(Stage::ones) / 4;
    const int thread = thread_index();
    for (int i = thread; i < STAGES * kWords; i += kThreads) stages[i / kWords].ones[i % kWords] = kFourOnes;
    if (thread < STAGES) full[thread].set_up(1), free[thread].set_up(kWaves * kWave);
    if (thread < QUERY_COPIES) q_full[thread].set_up(kWave), q_free[thread].set_up(kWaves);
    fence_for_tma();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

TWIN8_DEVICE Shared& memory() { return dynamic_shared<Shared>(); }

// Run by one wave. An empty item before the first fills the pipeline, and one after the last drains it.
class Producer {
 public:
  // A block's first item is its own number. `taken` counts those that have been taken since.
  TWIN8_DEVICE void run(const Attention& a, u32* taken) {
    const Problem& p = a.problem;
    if (is_elected()) memory().destinations[0] = {};
    for (u32 item = block_index(); item < a.items; item = from_lane(item, 0)) {
      Steps steps(a, item);
      if (steps.queries.count) start_item(a, steps.queries);
      for (bool is_last = !steps.queries.count; !is_last; steps.advance(p)) {
        is_last = steps.is_last();
        fill(steps.current(p), is_last ? Note::kEndsItem : 0, p.tiles.keys + steps.tile());
        values_ = reinterpret_cast<const ValuePart*>(p.tiles.values + steps.tile()) + steps.queries.part;
      }
      if (lane() == 0) item = gridDim.x + atomicAdd(taken, 1);
    }
    start_item(a, {});
    fill({}, 0, nullptr);
    fill({}, Note::kIsLast, nullptr);
    await_copies();
  }

 private:
  TWIN8_DEVICE void start_item(const Attention& a, const Queries& queries) {
    const int copy = items_ % QUERY_COPIES;
    memory().q_free[copy].wait(items_ / QUERY_COPIES % 2 ^ 1);
    copy_rows<kWave>(memory().q[copy], a.problem.q, queries.head, queries.token, queries.count, 0);
    memory().q_full[copy].arrive_after_copies();
    ++items_;
    if (is_elected()) memory().destinations[items_ % Shared::kItems] = Destination::of(a, queries);
  }

  TWIN8_DEVICE void fill(Step step, u32 flags, const tiles::Keys* keys) {
    Stage& stage = memory().stages[cursor_.stage];
    Barrier& full = memory().full[cursor_.stage];
    const bool writes = item_ends_ & 2;
    step.flags |= flags | (writes ? Note::kWritesItem : 0);
    memory().free[cursor_.stage].wait(cursor_.phase ^ 1);
    if (is_elected()) {
      memory().notes[cursor_.stage] = {step, items_written_ % Shared::kItems};
      full.arrive_and_expect((keys ? sizeof(*keys) : 0) + (values_ ? sizeof(*values_) : 0));
      if (keys) tma_load_bulk(stage.keys, *keys, full);
      if (values_) tma_load_bulk(stage.values, *values_, full);
    }
    cursor_.step();
    items_written_ += writes, item_ends_ = item_ends_ << 1 | bool(flags & Note::kEndsItem);
  }

  Cursor cursor_;
  u32 items_ = 0, items_written_ = 0;
  const ValuePart* values_ = nullptr;
  u32 item_ends_ = 1;  // a bit for each step so far, the latest in the lowest
};

// One wave's queries and their output accumulator. The tensor cores would lose the small terms of a
// long FP8 sum, so each step is accumulated separately and added in fp32.
class Consumer {
 public:
  TWIN8_DEVICE Consumer(const Attention& a, int wave) : a_(a), wave_(wave) { totals_.start_item(); }

  // An iteration adds one step to the output, multiplies the next one's probabilities and values, and
  // meanwhile finds the probabilities of a third.
  TWIN8_DEVICE void run() {
    const auto score = [&](int line, int i) -> float& { return scores_(line, i); };
    const auto key = [](int i) { return Fragment::own_run(i / 2) + i % 2; };
    const auto acc = [&](int line, int i) -> float& { return acc_[line][i]; };
    Units of_weights = {};
    float factors[kLines] = {};
    u32 flags = Note::kEndsItem;
    if (warpgroup() == 1) pass_turn(1);
    do {
      const bool scales_differ = flags & Step::kScalesDiffer;
      if (flags & Note::kEndsItem) start_item();
      memory_.full[cursor_.stage].wait(cursor_.phase);
      const Note& note = memory_.notes[cursor_.stage];
      flags = note.step.flags;
      await_turn(warpgroup());
      add_product(factors);
      start_scores();
      start_product();
      pass_turn(warpgroup());
      flags = from_lane(flags, 0);
      wgmma_wait<1>();
      scores_.fence_registers();
      if (flags & Note::kEndsItem) memory_.q_free[copy()].arrive_as_wave();
      softmax_.mask(a_.problem, note.step, flags, top(), score, key);
      Units of_product = of_weights;
      of_weights = softmax_.find_units(a_.problem, note.step, flags, score, key);

      wgmma_wait<0>();
      if (flags & Note::kWritesItem || scales_differ) {
        if (flags & Note::kWritesItem) write_item(note.written_item, acc);
        if (scales_differ) totals_.limit(of_product, acc);
      }
      product_.fence_registers();
      memory_.free[cursor_.stage].arrive();  // every lane, since each has read the note
      cursor_.step();
      TWIN8_UNROLL
      for (int line = 0; line < kLines; ++line) factors[line] = totals_.convert(line, of_product);
      make_weights(score);
    } while (!(flags & Note::kIsLast));
    if (warpgroup() == 0) await_turn(0);
  }

 private:
  static constexpr int kWords = Softmax::kScores / 4, kSums = kChannels / 4;  // of each line

  TWIN8_DEVICE int warpgroup() const { return wave_ / kWarpgroupWaves; }
  TWIN8_DEVICE int top() const { return wave_ * kWgmmaRows / kWarpgroupWaves; }
  TWIN8_DEVICE int copy() const { return (items_ - 1) % QUERY_COPIES; }

  TWIN8_DEVICE void start_item() {
    memory_.q_full[items_ % QUERY_COPIES].wait(items_ / QUERY_COPIES % 2);
    fence_for_tma();
    softmax_.start_item();
    ++items_;
  }

  TWIN8_DEVICE void start_scores() {
    wgmma_fence();
    scores_.start_product<false>(memory_.q[copy()], warpgroup() * kWgmmaRows, memory_.stages[cursor_.stage].keys);
    wgmma_commit();
  }

  TWIN8_DEVICE void start_product() {
    const u64 values = smem_descriptor(&memory_.stages[cursor_.stage].values);
    wgmma_fence();
    TWIN8_UNROLL
    for (int i = 0; i < kTokens / kWgmmaBytes; ++i) {
      product_.add_fp8(weights_[i], advanced(values, i * kWgmmaBytes), i > 0);
    }
    wgmma_commit();
  }

  template <class Score>
  TWIN8_DEVICE void make_weights(Score score) {
    TWIN8_UNROLL
    for (int n = 0; n < kLines * kWords; ++n) {
      const int line = n % kLines, word = n / kLines;
      weights_[word / 2][word % 2][line] = softmax_.codes(a_.problem, line, 4 * word, score);
    }
    TWIN8_UNROLL
    for (Held& each : weights_) fence_operand(each);
  }

  TWIN8_DEVICE void add_product(const float (&factors)[kLines]) {
    TWIN8_UNROLL
    for (int line = 0; line < kLines; ++line) {
      totals_.add(line, product_(line, kSums));
      TWIN8_UNROLL
      for (int i = 0; i < kSums; ++i) {
        acc_[line][i] = multiply_add(acc_[line][i], factors[line], product_(line, i));
      }
    }
  }

  template <class Acc>
  TWIN8_DEVICE void write_item(u32 item, Acc acc) {
    const Destination to = memory_.destinations[item];
    totals_.write(a_, to, top(), acc);
    totals_.start_item();
    TWIN8_UNROLL
    for (int i = 0; i < kLines * kSums; ++i) acc_[i % kLines][i / kLines] = 0.0f;
  }

  const Attention& a_;
  int wave_;
  Shared& memory_ = held_in_a_register(memory());
  u32 items_ = 0;  // that have started
  Cursor cursor_;
  Softmax softmax_;
  Totals totals_;
  Sums<kTokens> scores_;
  Held weights_[kTokens / kWgmmaBytes] = {};
  Sums<kChannels + 8> product_ = {};
  float acc_[kLines][kSums] = {};
};

}  // namespace sm90

TWIN8_KERNEL(sm90::kThreads) attention_hopper(const __grid_constant__ Attention a, u32* taken) {
  using namespace sm90;
  const int wave = wave_index();
  memory().set_up();
  block_barrier();
  await_earlier_kernels();
  start_next_kernel();

  if (wave >= kWaves) {
    setmaxnreg_dec<24>();
    if (wave == kWaves) Producer().run(a, taken);
  } else {
    setmaxnreg_inc<240>();
    Consumer(a, wave).run();
  }
}

}  // namespace twin8
