// The shared FP8 GEMM for few rows, as in decoding: one tile per block, with streamed weights.
#include "accumulator.cuh"
#include "streaming.cuh"

namespace twin8 {

static_assert(WAVES_DOWN == 1);
using X = StreamedX<1>;

// A lane's share of one K step.
struct Weights {
  StepOperand of_fragment[kAcross];
  LoadedScales scales;
};

class WeightLoader {
 public:
  TWIN8_DEVICE WeightLoader(const Gemm& p, const Work& work)
      : windows_(windows_of_rows<TILE_COLS>(p.w, p.w_pitch, work.col, p.cols, kTileK, work)),
        pitch_(p.w_pitch), scales_(p, work) {}

  // Elements from `k` on are zero.
  TWIN8_DEVICE Weights next(int k) {
    const Window window = windows_.next();
    Weights w;
    w.scales = scales_.next();
    TWIN8_UNROLL
    for (int i = 0; i < kAcross * kLines * StepOperand::kSlices; ++i) {
      const int slice = i % StepOperand::kSlices, row = i / StepOperand::kSlices;
      const int byte = slice * matrix::kSliceBytes + matrix::own_piece() * sizeof(matrix::Piece);
      const int col = wave_left() + row / kLines * kSide + matrix::own_line(row % kLines);
      w.of_fragment[row / kLines].of_slice[slice].of_line[row % kLines] =
          window.piece_or_zero<kWeightReuse>(byte < k, col * pitch_ + byte);
    }
    return w;
  }

 private:
  StepWindows windows_;
  Offset pitch_;
  StepScalesLoader scales_;
};

TWIN8_DEVICE void multiply_tile(const Gemm& p, const Work& work) {
  Accumulator acc;
  stream<X>(p, work, WeightLoader(p, work), [&](const Weights& w, int copy) {
    const StepScales scales = w.scales.arrived();
    StepOperand x[kDown];
    TWIN8_UNROLL
    for (int down = 0; down < kDown; ++down) x[down].read<X>(wave_top(), down, copy);
    TWIN8_UNROLL
    for (int i = 0; i < kDown * kAcross; ++i) {
      const int down = i / kAcross, across = i % kAcross;
      acc.finish(down, across, acc.start(down, across, x[down], w.of_fragment[across]), scales);
    }
  });
  acc.write(p, work);
}

TWIN8_KERNEL(kThreads) gemm_skinny(Gemm p) {
  with_own_tile(p, [](const Gemm& own, const Work& work) { multiply_tile(own, work); });
}

}  // namespace twin8
