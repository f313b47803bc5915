// The GEMM with integer weights on Hopper. One producer wave fills a ring of stages by TMA. Each
// consumer warpgroup converts a block of codes to 16-bit floats in its registers, and multiplies
// those by x.
//
// Parameters: TILE_ROWS and TILE_COLS; WGMMA_N, the WGMMA's N, which equals TILE_ROWS; STAGES;
// SHARED_BYTES; BLOCKS_PER_SM; PRODUCER_WAVES, which is 1, or 4 so
// that the consumers can take their registers.
#include "../int_gemm.cuh"
#include "../../../platform/sm90/ring.cuh"
#include "../../../platform/sm90/wgmma.cuh"

namespace twin8 {
namespace sm90 {

constexpr int kWarpgroups = TILE_COLS / ints::kChannels, kWaves = kWarpgroups * kWarpgroupWaves;
constexpr int kBoxK = kBoxBytes / 2, kBoxes = kTileK / kBoxK;
constexpr int kPrefetchedSteps = 4;  // more would compete with the previous kernel
constexpr bool kIsShort = TILE_ROWS <= 16;  // then waits cost more than the WGMMAs
static_assert(WGMMA_N == TILE_ROWS);
static_assert(STAGES >= 2, "a stage is awaited before the one before it is released");

struct Shared {
  alignas(1024) u8 x[STAGES][kBoxes][TILE_ROWS][kBoxBytes];
  ints::Block w[STAGES][kWarpgroups];
  Barrier full[STAGES], free[STAGES];

  TWIN8_DEVICE void set_up_barriers() {
    for (int stage = 0; stage < STAGES; ++stage) {
      full[stage].set_up(1);
      free[stage].set_up(kWaves * kWave);
    }
    fence_for_tma();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

TWIN8_DEVICE Shared& memory() { return dynamic_shared<Shared>(); }

// Calls `use(p, work)` for each of this block's tiles.
template <class Use>
TWIN8_DEVICE void for_each_tile(const Gemm& whole, Use use) {
  for (u32 i = block_index(); i < whole.scheduler.count(); i += gridDim.x) {
    const Work work = whole.scheduler.work(i, TILE_ROWS, TILE_COLS);
    use(whole.of(work), work);
  }
}

// Run by one thread, before the PDL wait. An L2 prefetch is safe while the previous kernel runs.
TWIN8_DEVICE void prefetch_weights(const Gemm& p) {
  const Work work = p.scheduler.work(block_index(), TILE_ROWS, TILE_COLS);
  for (int group = 0; group < kWarpgroups; ++group) {
    prefetch_bytes(ints::blocks_of(p, work.col + group * ints::kChannels) + work.first_step,
                   smaller(work.steps, kPrefetchedSteps) * sizeof(ints::Block));
  }
}

// Run by one wave. If M is less than the tile's height, so is x's TMA box, as in pipeline.cuh.
TWIN8_DEVICE void fetch_operands(const Gemm& p, const TensorMap& x) {
  const u32 bytes = kBoxes * smaller(p.rows, TILE_ROWS) * kBoxBytes + sizeof(memory().w[0]);
  const CachePolicy of_w(p.rows <= TILE_ROWS);
  Cursor cursor;
  for_each_tile(p, [&](const Gemm& own, const Work& work) {
    const ints::Block* blocks[kWarpgroups];
    TWIN8_UNROLL
    for (int g = 0; g < kWarpgroups; ++g) {
      blocks[g] = ints::blocks_of(own, work.col + g * ints::kChannels);
    }
    for (int step = work.first_step; step < work.first_step + work.steps; ++step, cursor.step()) {
      Barrier& full = memory().full[cursor.stage];
      memory().free[cursor.stage].wait(cursor.phase ^ 1);
      if (!is_elected()) continue;
      full.arrive_and_expect(bytes);
      TWIN8_UNROLL
      for (int g = 0; g < kWarpgroups; ++g) {
        tma_load_bulk(memory().w[cursor.stage][g], blocks[g][step], full, of_w);
      }
      TWIN8_UNROLL
      for (int box = 0; box < kBoxes; ++box) {
        x.load(memory().x[cursor.stage][box], work.row, step * kTileK + box * kBoxK, full);
      }
    }
  });
}

// The converted codes for one batch of WGMMAs. A batch never spans two scale groups.
class Batch {
 public:
  static constexpr int kSlices = kIsShort || ints::kGroupSlices == 2 ? 2 : 4;
  static constexpr int kInStep = ints::kSlices / kSlices, kInGroup = ints::kGroupSlices / kSlices;

  TWIN8_DEVICE void convert(const ints::Strip& w, int place) {
    TWIN8_UNROLL
    for (int i = 0; i < kSlices; ++i) {
      numbers_[i] = w.unpack(place * kSlices + i);
      fence_operand(numbers_[i].at);
    }
  }

  // Issues the batch's WGMMAs. Unless `accumulate` is set, they overwrite the accumulator.
  TWIN8_DEVICE void start_wgmma(Fragment& acc, u32 stage, int place, bool accumulate) const {
    constexpr int kBoxSlices = kBoxK / matrix::kMma16BitK;
    wgmma_fence();
    TWIN8_UNROLL
    for (int i = 0; i < kSlices; ++i) {
      const int slice = place * kSlices + i;
      const u64 x =
          smem_descriptor(memory().x[stage]) + slice / kBoxSlices * sizeof(memory().x[0][0]) / 16;
      acc.start_wgmma_k16(numbers_[i].at, x + slice % kBoxSlices * 2, accumulate || i > 0);
    }
    wgmma_commit();
  }

 private:
  matrix::Pairs numbers_[kSlices];
};

// With group scales, two warpgroups that have an SM to themselves take turns, one K step each.
// Otherwise both would scale their accumulators at the same time, with the tensor cores idle.
class Turns {
 public:
  static constexpr bool kTaken = GROUP && kWarpgroups == 2 && BLOCKS_PER_SM == 1;

  TWIN8_DEVICE explicit Turns(int wave) : own_(wave / kWarpgroupWaves) {
    if (own_ == 1) pass();
  }
  TWIN8_DEVICE ~Turns() {
    if (own_ == 0) await();  // the other's last pass
  }

  TWIN8_DEVICE void await() const {
    if constexpr (kTaken) named_barrier_sync<kWaves>(1 + own_);
  }
  TWIN8_DEVICE void pass() const {
    if constexpr (kTaken) named_barrier_arrive<kWaves>(2 - own_);
  }

 private:
  int own_;
};

// One wave's accumulator for one tile. It converts a batch while the previous batch's WGMMAs run.
class Accumulator {
 public:
  TWIN8_DEVICE Accumulator(Cursor& cursor, const Turns& turns, int wave)
      : cursor_(cursor), turns_(turns), wave_(wave) {}

  TWIN8_DEVICE void multiply(int steps) {
    read_codes();
    batches_[0].convert(w_, 0);
    int left = steps;
    for (; left >= kStretch; left -= kStretch) add_stretch<kStretch>(left == steps, left == kStretch);
    for (; kStretch > 1 && left > 0; --left) add_stretch<1>(left == steps, left == 1);
    if constexpr (!GROUP) {
      wgmma_wait<0>();
      acc_.fence_registers();
      release_step_before();
    }
  }

  TWIN8_DEVICE void write(const ints::Columns& columns, const Work& work) const {
    TWIN8_UNROLL
    for (int i = 0; i < 2 * Fragment::kRuns; ++i) {
      columns.write(work.split, work.row + Fragment::own_run(i / 2) + i % 2,
                    [&](int line) { return acc_.at[i / 2][line][i % 2]; });
    }
  }

 private:
  // A stretch is the K steps of one loop iteration. Each scale group is accumulated in a `Part`,
  // whose WGMMAs must finish before it is scaled. With two parts, the next group's WGMMAs hide that
  // wait, but only within a stretch: ptxas serializes all WGMMAs if a part is still unfinished at
  // the end of an iteration.
  static constexpr int kParts = GROUP && kIsShort ? 2 : 1, kStretch = kParts == 2 ? 4 : 1;
  static_assert(!Turns::kTaken || kStretch == 1, "a longer turn could outlast the ring of stages");
  static_assert(Batch::kInStep % 2 == 0, "each step starts with the first of two batches");

  struct Part {
    Fragment acc;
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
      batches_[i % 2].start_wgmma(GROUP ? part.acc : acc_, cursor_.stage, place, !starts_group);
      if (ends_stretch) turns_.pass();
      if (ends_step) cursor_.step();
      if (ends_step && !(ends_stretch && is_last)) read_codes();

      const bool follows_unfinished = !starts_group || (kParts == 2 && i > 0);
      if (follows_unfinished) {
        wgmma_wait<1>();
        if (place == 0 && (i > 0 || !is_first)) release_step_before();
        if (starts_group) add(parts_[(group + 1) % kParts]);
      }
      batches_[1 - i % 2].convert(w_, (place + 1) % Batch::kInStep);
      if (ends_group && (kParts == 1 || ends_stretch)) {
        wgmma_wait<0>();
        if (ends_step) release_step_before();
        add(part);
      }
    }
  }

  TWIN8_DEVICE void add(Part& part) {
    part.acc.fence_registers();
    TWIN8_UNROLL
    for (int i = 0; i < 4 * Fragment::kRuns; ++i) {
      const int run = i / 4, line = i / 2 % 2;
      float& sum = acc_.at[run][line][i % 2];
      sum = multiply_add(part.acc.at[run][line][i % 2], part.scales[line], sum);
    }
    if constexpr (kParts == 2) acc_.fence_registers();  // before the part is used again
  }

  TWIN8_DEVICE void read_codes() {
    memory().full[cursor_.stage].wait(cursor_.phase);
    w_.read(memory().w[cursor_.stage][wave_ / kWarpgroupWaves], wave_ % kWarpgroupWaves);
  }

  // Every lane arrives, since each has read its own codes from the stage.
  TWIN8_DEVICE void release_step_before() const { memory().free[cursor_.previous()].arrive(); }

  Cursor& cursor_;
  const Turns& turns_;
  int wave_;
  ints::Strip w_;
  Batch batches_[2];
  Part parts_[kParts];
  Fragment acc_ = {};
};

TWIN8_DEVICE void multiply(const Gemm& p, int wave) {
  Cursor cursor;
  const Turns turns(wave);
  for_each_tile(p, [&](const Gemm& own, const Work& work) {
    const int left = work.col + wave / kWarpgroupWaves * ints::kChannels;
    const ints::Columns columns(own, left + ints::own_channel(wave % kWarpgroupWaves));
    Accumulator acc(cursor, turns, wave);
    acc.multiply(work.steps);
    acc.write(columns, work);
  });
}

}  // namespace sm90

TWIN8_KERNEL((sm90::kWaves + PRODUCER_WAVES) * kWave)
int_gemm_hopper(const __grid_constant__ sm90::TensorMap x, const __grid_constant__ Gemm p) {
  using namespace sm90;
  // In total they have what the block was launched with: 168 registers per thread, or 96.
  constexpr int kProducerRegisters = kWarpgroups == 2 ? 40 : 32;
  constexpr int kConsumerRegisters = kWarpgroups == 2 ? 232 : 112;
  const int wave = wave_index();
  if (thread_index() == 0) {
    x.prefetch();
    memory().set_up_barriers();
  }
  if (GROUPING == kDense && thread_index() == kWave) prefetch_weights(p);
  block_barrier();
  await_earlier_kernels();
  start_next_kernel();

  if (wave >= kWaves) {
    if constexpr (PRODUCER_WAVES > 1) setmaxnreg_dec<kProducerRegisters>();
    if (wave == kWaves) fetch_operands(p, x);
  } else {
    if constexpr (PRODUCER_WAVES > 1) setmaxnreg_inc<kConsumerRegisters>();
    multiply(p, wave);
  }
}

}  // namespace twin8
