// The product with integer weights on Hopper. One wave has the copy engine fill a ring of stages.
// Each group of four waves turns a block of codes into floats in its registers, and multiplies
// those by x.
//
// Parameters: TILE_ROWS and TILE_COLS; SLAB_COLS, the same as TILE_ROWS; STAGES; SHARED_BYTES;
// BLOCKS_A_UNIT; SERVING_WAVES, 1, or 4 if the groups need those waves' registers.
#include "../int_product.cuh"
#include "../../../platform/sm90/ring.cuh"
#include "../../../platform/sm90/wgmma.cuh"

namespace twin8 {
namespace sm90 {

constexpr int kWaveGroups = TILE_COLS / ints::kChannels, kWaves = kWaveGroups * kGroupWaves;
constexpr int kBoxDepth = kBoxBytes / 2, kBoxes = kStepDepth / kBoxDepth;
constexpr int kPrefetchedSteps = 4;  // more would compete with the kernel ahead
constexpr bool kIsShort = TILE_ROWS <= 16;  // then waits cost more than products
static_assert(SLAB_COLS == TILE_ROWS);
static_assert(STAGES >= 2, "a stage is awaited before the one before it is released");

struct Shared {
  alignas(1024) u8 x[STAGES][kBoxes][TILE_ROWS][kBoxBytes];
  ints::Block w[STAGES][kWaveGroups];
  Barrier full[STAGES], free[STAGES];

  TWIN8_DEVICE void set_up_barriers() {
    for (int stage = 0; stage < STAGES; ++stage) {
      full[stage].set_up(1);
      free[stage].set_up(kWaves * kWave);
    }
    publish_to_copy_engine();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

TWIN8_DEVICE Shared& memory() { return dynamic_shared<Shared>(); }

template <class Use>
TWIN8_DEVICE void for_each_tile(const Product& p, Use use) {
  for (u32 i = block_index(); i < p.work_count(); i += gridDim.x) use(p.work(i, TILE_ROWS, TILE_COLS));
}

// The kernel ahead may still be running, but a hint to the cache is safe. By one thread.
TWIN8_DEVICE void prefetch_weights(const Product& p) {
  const Work work = p.work(block_index(), TILE_ROWS, TILE_COLS);
  for (int group = 0; group < kWaveGroups; ++group) {
    prefetch_bytes(ints::blocks_of(p, work.col + group * ints::kChannels) + work.first_step,
                   smaller(work.steps, kPrefetchedSteps) * sizeof(ints::Block));
  }
}

// By one wave. A short x has a box of its own height, as in pipeline.cuh.
TWIN8_DEVICE void fetch_operands(const Product& p, const TensorMap& x) {
  const u32 bytes = kBoxes * smaller(p.rows, TILE_ROWS) * kBoxBytes + sizeof(memory().w[0]);
  Cursor cursor;
  for_each_tile(p, [&](const Work& work) {
    const ints::Block* blocks[kWaveGroups];
    TWIN8_UNROLL
    for (int g = 0; g < kWaveGroups; ++g) {
      blocks[g] = ints::blocks_of(p, work.col + g * ints::kChannels);
    }
    for (int step = work.first_step; step < work.first_step + work.steps; ++step, cursor.step()) {
      Barrier& full = memory().full[cursor.stage];
      memory().free[cursor.stage].wait(cursor.lap ^ 1);
      if (!is_elected()) continue;
      full.arrive_and_expect(bytes);
      TWIN8_UNROLL
      for (int g = 0; g < kWaveGroups; ++g) {
        load_object(memory().w[cursor.stage][g], blocks[g][step], full);
      }
      TWIN8_UNROLL
      for (int box = 0; box < kBoxes; ++box) {
        x.load(memory().x[cursor.stage][box], work.row, step * kStepDepth + box * kBoxDepth, full);
      }
    }
  });
}

// Converted codes: the slices that the matrix unit is given at once. They never span two groups.
class Batch {
 public:
  static constexpr int kSlices = kIsShort || ints::kGroupSlices == 2 ? 2 : 4;
  static constexpr int kInStep = ints::kSlices / kSlices, kInGroup = ints::kGroupSlices / kSlices;

  TWIN8_DEVICE void convert(const ints::Strip& w, int place) {
    TWIN8_UNROLL
    for (int i = 0; i < kSlices; ++i) {
      numbers_[i] = w.whole_numbers(place * kSlices + i);
      finish_writing(numbers_[i].at);
    }
  }

  // Starts to add its products to the sums or, unless it `keeps` them, to zero.
  TWIN8_DEVICE void start_adding(Slab& sums, u32 stage, int place, bool keeps) const {
    constexpr int kBoxSlices = kBoxDepth / matrix::kPairsDepth;
    open_batch();
    TWIN8_UNROLL
    for (int i = 0; i < kSlices; ++i) {
      const int slice = place * kSlices + i;
      const u64 x = operand_at(memory().x[stage]) + slice / kBoxSlices * sizeof(memory().x[0][0]) / 16;
      sums.start_adding_16_deep(numbers_[i].at, x + slice % kBoxSlices * 2, keeps || i > 0);
    }
    close_batch();
  }

 private:
  matrix::Pairs numbers_[kSlices];
};

// With scales by group, two groups of waves that have a unit to themselves take a step each in turn.
// Left alone, they would scale their sums at the same time, with the matrix unit idle.
class Turns {
 public:
  static constexpr bool kTaken = GROUP && kWaveGroups == 2 && BLOCKS_A_UNIT == 1;

  TWIN8_DEVICE explicit Turns(int wave) : own_(wave / kGroupWaves) {
    if (own_ == 1) pass();
  }
  TWIN8_DEVICE ~Turns() {
    if (own_ == 0) await();  // the other's last pass
  }

  TWIN8_DEVICE void await() const {
    if constexpr (kTaken) await_meeting<kWaves>(1 + own_);
  }
  TWIN8_DEVICE void pass() const {
    if constexpr (kTaken) arrive_at_meeting<kWaves>(2 - own_);
  }

 private:
  int own_;
};

// One wave's sums for one tile. It converts a batch while the one before is multiplied.
class WaveSums {
 public:
  TWIN8_DEVICE WaveSums(Cursor& cursor, const Turns& turns, int wave)
      : cursor_(cursor), turns_(turns), wave_(wave) {}

  TWIN8_DEVICE void multiply(int steps) {
    read_codes();
    batches_[0].convert(w_, 0);
    int left = steps;
    for (; left >= kStretch; left -= kStretch) add_stretch<kStretch>(left == steps, left == kStretch);
    for (; kStretch > 1 && left > 0; --left) add_stretch<1>(left == steps, left == 1);
    if constexpr (!GROUP) {
      await_batches<0>();
      sums_.settle();
      release_step_before();
    }
  }

  TWIN8_DEVICE void write(const ints::Columns& columns, const Work& work) const {
    TWIN8_UNROLL
    for (int i = 0; i < 2 * Slab::kRuns; ++i) {
      columns.write(work.split, work.row + Slab::own_run(i / 2) + i % 2,
                    [&](int line) { return sums_.at[i / 2][line][i % 2]; });
    }
  }

 private:
  // A stretch is the steps of one pass of the loop. A group is summed in a part, which must be complete
  // before it is scaled. With two parts the next group covers that wait, but only within a stretch:
  // ptxas makes every product wait if an unfinished part goes round a loop.
  static constexpr int kParts = GROUP && kIsShort ? 2 : 1, kStretch = kParts == 2 ? 4 : 1;
  static_assert(!Turns::kTaken || kStretch == 1, "a longer turn could outlast the ring of stages");
  static_assert(Batch::kInStep % 2 == 0, "each step starts with the first of two batches");

  struct Part {
    Slab sums;
    float scales[2];
  };

  // A stage is released once, after the wait that covers its last batch. The very last conversion is
  // of stale codes, and goes unused.
  template <int kSteps>
  TWIN8_DEVICE void add_stretch(bool is_first, bool is_last) {
    constexpr int kBatches = kSteps * Batch::kInStep;
    turns_.await();
    TWIN8_UNROLL
    for (int i = 0; i < kBatches; ++i) {
      const int place = i % Batch::kInStep, group = i / Batch::kInGroup;
      const bool starts_group = GROUP && i % Batch::kInGroup == 0;
      const bool ends_group = GROUP && (i + 1) % Batch::kInGroup == 0;
      const bool ends_step = place == Batch::kInStep - 1, ends_stretch = i == kBatches - 1;
      Part& part = parts_[group % kParts];
      TWIN8_UNROLL
      for (int line = 0; starts_group && line < 2; ++line) {
        part.scales[line] = w_.scale(group % ints::kGroups, line);
      }
      batches_[i % 2].start_adding(GROUP ? part.sums : sums_, cursor_.stage, place, !starts_group);
      if (ends_stretch) turns_.pass();
      if (ends_step) cursor_.step();
      if (ends_step && !(ends_stretch && is_last)) read_codes();

      const bool follows_unfinished = !starts_group || (kParts == 2 && i > 0);
      if (follows_unfinished) {
        await_batches<1>();
        if (place == 0 && (i > 0 || !is_first)) release_step_before();
        if (starts_group) add(parts_[(group + 1) % kParts]);
      }
      batches_[1 - i % 2].convert(w_, (place + 1) % Batch::kInStep);
      if (ends_group && (kParts == 1 || ends_stretch)) {
        await_batches<0>();
        if (ends_step) release_step_before();
        add(part);
      }
    }
  }

  TWIN8_DEVICE void add(Part& part) {
    part.sums.settle();
    TWIN8_UNROLL
    for (int i = 0; i < 4 * Slab::kRuns; ++i) {
      const int run = i / 4, line = i / 2 % 2;
      float& sum = sums_.at[run][line][i % 2];
      sum = multiply_add(part.sums.at[run][line][i % 2], part.scales[line], sum);
    }
    if constexpr (kParts == 2) sums_.settle();  // before the part is used again
  }

  TWIN8_DEVICE void read_codes() {
    memory().full[cursor_.stage].wait(cursor_.lap);
    w_.read(memory().w[cursor_.stage][wave_ / kGroupWaves], wave_ % kGroupWaves);
  }

  // By every lane, since each has read the stage.
  TWIN8_DEVICE void release_step_before() const { memory().free[cursor_.previous()].arrive(); }

  Cursor& cursor_;
  const Turns& turns_;
  int wave_;
  ints::Strip w_;
  Batch batches_[2];
  Part parts_[kParts];
  Slab sums_ = {};
};

TWIN8_DEVICE void multiply(const Product& p, int wave) {
  Cursor cursor;
  const Turns turns(wave);
  for_each_tile(p, [&](const Work& work) {
    const int left = work.col + wave / kGroupWaves * ints::kChannels;
    const ints::Columns columns(p, left + ints::own_channel(wave % kGroupWaves));
    WaveSums sums(cursor, turns, wave);
    sums.multiply(work.steps);
    sums.write(columns, work);
  });
}

}  // namespace sm90

TWIN8_KERNEL((sm90::kWaves + SERVING_WAVES) * kWave)
int_gemm_hopper(const __grid_constant__ sm90::TensorMap x, const __grid_constant__ Product p) {
  using namespace sm90;
  // Between them they have what the block was launched with: 168 a thread, or 96.
  constexpr int kServingRegisters = kWaveGroups == 2 ? 40 : 32;
  constexpr int kGroupRegisters = kWaveGroups == 2 ? 232 : 112;
  const int wave = wave_index();
  if (thread_index() == 0) {
    x.prefetch();
    memory().set_up_barriers();
  }
  if (thread_index() == kWave) prefetch_weights(p);
  block_barrier();
  await_earlier_kernels();
  start_next_kernel();

  if (wave >= kWaves) {
    if constexpr (SERVING_WAVES > 1) give_up_registers_beyond<kServingRegisters>();
    if (wave == kWaves) fetch_operands(p, x);
  } else {
    if constexpr (SERVING_WAVES > 1) take_registers_up_to<kGroupRegisters>();
    multiply(p, wave);
  }
}

}  // namespace twin8
