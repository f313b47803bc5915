// The product with integer weights on Hopper. One wave has the copy engine fill a ring of stages.
// Each group of four waves turns a block of codes into floats in its registers, and multiplies
// those by x. While it converts, another group has the matrix unit.
//
// Parameters: TILE_ROWS and TILE_COLS; SLAB_COLS, the same as TILE_ROWS; STAGES; SHARED_BYTES;
// SERVING_WAVES, 1, or 4 if the groups need those waves' registers.
#include "../int_product.cuh"
#include "ring.cuh"
#include "wgmma.cuh"

namespace twin8 {
namespace sm90 {

constexpr int kWaveGroups = TILE_COLS / ints::kChannels, kWaves = kWaveGroups * kGroupWaves;
constexpr int kBoxDepth = kBoxBytes / 2, kBoxes = kStepDepth / kBoxDepth;
constexpr int kPrefetchedSteps = 4;  // more would compete with the kernel ahead
static_assert(SLAB_COLS == TILE_ROWS);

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

// Adds the products of one group of codes to the sums or, unless it `keeps` them, to zero.
TWIN8_DEVICE void add_group(Slab& sums, const ints::Strip& w, u32 stage, int group, bool keeps) {
  constexpr int kBoxSlices = kBoxDepth / matrix::kPairsDepth;
  const int first = group * ints::kGroupSlices;
  matrix::Pairs numbers[ints::kGroupSlices];
  TWIN8_UNROLL
  for (int i = 0; i < ints::kGroupSlices; ++i) {
    numbers[i] = w.whole_numbers(first + i);
    finish_writing(numbers[i].at);
  }
  open_batch();
  TWIN8_UNROLL
  for (int i = 0; i < ints::kGroupSlices; ++i) {
    const int slice = first + i;
    const u64 x = operand_at(memory().x[stage]) + slice / kBoxSlices * sizeof(memory().x[0][0]) / 16;
    sums.start_adding_16_deep(numbers[i].at, x + slice % kBoxSlices * 2, keeps || i > 0);
  }
  close_batch();
  await_batches<0>();
  sums.settle();
}

TWIN8_DEVICE void add_step(Slab& sums, u32 stage, int wave) {
  ints::Strip w;
  w.read(memory().w[stage][wave / kGroupWaves], wave % kGroupWaves);
  Slab of_group;
  TWIN8_UNROLL
  for (int group = 0; group < ints::kGroups; ++group) {
    add_group(GROUP ? of_group : sums, w, stage, group, !GROUP);
    if (group == ints::kGroups - 1) memory().free[stage].arrive();  // each lane has read the stage
    TWIN8_UNROLL
    for (int i = 0; GROUP && i < 4 * Slab::kRuns; ++i) {
      const int run = i / 4, line = i / 2 % 2;
      float& sum = sums.at[run][line][i % 2];
      sum = multiply_add(of_group.at[run][line][i % 2], w.scale(group, line), sum);
    }
  }
}

TWIN8_DEVICE void multiply(const Product& p, int wave) {
  Cursor cursor;
  for_each_tile(p, [&](const Work& work) {
    const int left = work.col + wave / kGroupWaves * ints::kChannels;
    const ints::Columns columns(p, left + ints::own_channel(wave % kGroupWaves));
    Slab sums = {};
    for (int step = 0; step < work.steps; ++step, cursor.step()) {
      memory().full[cursor.stage].wait(cursor.lap);
      add_step(sums, cursor.stage, wave);
    }
    TWIN8_UNROLL
    for (int i = 0; i < 2 * Slab::kRuns; ++i) {
      columns.write(work.split, work.row + Slab::own_run(i / 2) + i % 2,
                    [&](int line) { return sums.at[i / 2][line][i % 2]; });
    }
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
