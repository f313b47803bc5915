// The shared GEMM with integer weights: one tile per block, with streamed weights and the
// platform's 16-bit MMA or MFMA. Parameters: TILE_ROWS and TILE_COLS.
#include "../gemm/streaming.cuh"
#include "int_gemm.cuh"

namespace twin8 {
namespace ints {

// Each wave has all of the tile's rows, and kAcross strips of its columns.
constexpr int kDown = TILE_ROWS / kSide, kAcross = TILE_COLS / kSide / WAVES;
static_assert(kStrips % kAcross == 0, "a wave's strips lie in one block");

using X = StreamedX<sizeof(INPUT::Bits)>;

TWIN8_DEVICE int own_block() { return thread_index() / kWave * kAcross / kStrips; }
TWIN8_DEVICE int own_strip(int across) { return thread_index() / kWave * kAcross % kStrips + across; }

// A lane's share of one K step.
struct Weights {
  Strip strips[kAcross];
};

class WeightLoader {
 public:
  TWIN8_DEVICE WeightLoader(const Gemm& p, const Work& work)
      : windows_(windows_of_rows<TILE_COLS / kChannels>(p.w, p.w_pitch, work.col / kChannels,
                                                        ceil_div(p.cols, kChannels), sizeof(Block), work)),
        block_(own_block() * p.w_pitch) {}

  // Blocks are whole even where K is ragged.
  TWIN8_DEVICE Weights next(int) {
    const OwnBlock block = {windows_.next(), block_};
    Weights w;
    TWIN8_UNROLL
    for (int across = 0; across < kAcross; ++across) w.strips[across].read(block, own_strip(across));
    return w;
  }

 private:
  struct OwnBlock {
    Window window;
    Offset start;

    template <class T>
    TWIN8_DEVICE T at(int offset) const {
      return window.at<T, kWeightReuse>(start + offset);
    }
  };

  StepWindows windows_;
  Offset block_;
};

// One slice of all the tile's rows of x.
struct Activations {
  matrix::Operand of_fragment[kDown];

  TWIN8_DEVICE void read(int slice, int copy) {
    TWIN8_UNROLL
    for (int down = 0; down < kDown; ++down) {
      of_fragment[down] = X::read<sizeof(INPUT::Bits)>(0, down, slice, copy);
    }
  }
};

// One wave's part of the output tile.
class Accumulator {
 public:
  TWIN8_DEVICE void add_step(const Weights& w, int copy) {
    constexpr int kOfGroup = X::kSlices / kGroups;
    Activations x[2];
    x[0].read(0, copy);
    TWIN8_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      Accumulator of_group;
      TWIN8_UNROLL
      for (int slice = group * kOfGroup; slice < (group + 1) * kOfGroup; ++slice) {
        if (slice + 1 < X::kSlices) x[(slice + 1) % 2].read(slice + 1, copy);
        keep_order();
        (GROUP ? of_group : *this).add_slice(w, slice, x[slice % 2]);
      }
      if constexpr (GROUP != 0) add_scaled(of_group, w, group);
    }
  }

  TWIN8_DEVICE void write(const Gemm& p, const Work& work) const {
    TWIN8_UNROLL
    for (int across = 0; across < kAcross; ++across) {
      const Columns columns(p, work.col + own_block() * kChannels + own_channel(own_strip(across)));
      TWIN8_UNROLL
      for (int i = 0; i < kDown * kLines * matrix::kRun; ++i) {
        const int down = i / matrix::kRun / kLines, run = i / matrix::kRun % kLines, r = i % matrix::kRun;
        columns.write(work.split, work.row + down * kSide + matrix::own_run(run) + r,
                      [&](int line) { return fragments_[across][down].at[line][run][r]; });
      }
    }
  }

 private:
  // A slice of x is two MMAs deep.
  TWIN8_DEVICE void add_slice(const Weights& w, int slice, const Activations& x) {
    TWIN8_UNROLL
    for (int i = 0; i < 2 * kAcross; ++i) {
      const int mma = i / kAcross, across = i % kAcross;
      const matrix::Pairs numbers = w.strips[across].unpack(2 * slice + mma);
      TWIN8_UNROLL
      for (int down = 0; down < kDown; ++down) {
        const matrix::Pairs of_x = x.of_fragment[down].pairs(mma);
        matrix::add_16_bit<INPUT::kIsBfloat>(fragments_[across][down], numbers, of_x);
      }
    }
  }

  TWIN8_DEVICE void add_scaled(const Accumulator& of_group, const Weights& w, int group) {
    TWIN8_UNROLL
    for (int fragment = 0; fragment < kAcross * kDown; ++fragment) {
      const int across = fragment / kDown, down = fragment % kDown;
      TWIN8_UNROLL
      for (int i = 0; i < kLines * kLines * matrix::kRun; ++i) {
        const int line = i / matrix::kRun / kLines, run = i / matrix::kRun % kLines, r = i % matrix::kRun;
        float& sum = fragments_[across][down].at[line][run][r];
        sum = matrix::unpaired(multiply_add(of_group.fragments_[across][down].at[line][run][r],
                                            w.strips[across].scale(group, line), sum));
      }
    }
  }

  matrix::Accumulator fragments_[kAcross][kDown] = {};
};

}  // namespace ints

TWIN8_DEVICE void multiply_tile(const Gemm& p, const Work& work) {
  ints::Accumulator acc;
  stream<ints::X>(p, work, ints::WeightLoader(p, work),
                  [&](const ints::Weights& w, int copy) { acc.add_step(w, copy); });
  acc.write(p, work);
}

TWIN8_KERNEL(kThreads) int_gemm(Gemm p) {
  with_own_tile(p, [](const Gemm& own, const Work& work) { multiply_tile(own, work); });
}

}  // namespace twin8
