// The one routine behind every tiled cast: a prologue, a scaling, and the two outputs.
// Parameter: COLUMN_SUMS, to also leave each tile's sums of the real values.
#pragma once

#include "tile_scaling.cuh"

namespace twin8 {

static_assert(SCALING::kFitsTile && (!COLUMN_SUMS || kTileCols <= kThreads));

template <class Scaling>
TWIN8_DEVICE void cast_tile(const Tensors& t, const TileJob& job, u32 index) {
  const PatchReader reader(t, job, index);
  const RunningAmax running_amax(t.amax);
  BlockPeak& block_peak = shared<BlockPeak>();
  float peak = 0.0f;
  TWIN8_UNROLL
  for (int part = 0; part < Prologue::kParts; ++part) {
    if (part > 0) block_barrier();  // the parts take turns in shared memory
    const Tile tile = reader.place(part);
    PatchRows rows(reader, part, t);
    const PatchWriter writer(t, tile);
    Scaling{{t, job, tile}}.cast(rows, writer);
    if constexpr (!Scaling::kWritesFp8) continue;
    peak = part == 0 ? rows.peak() : raise_peak(peak, rows.peak());

    if constexpr (COLUMN_SUMS) shared<ColumnTotals>().contribute<Sum>(rows.column_sums());
    if (part == Prologue::kParts - 1) block_peak.contribute(peak);
    block_barrier();
    writer.finish();
    if (COLUMN_SUMS && int(thread_index()) < tile.cols) {
      float* row_of_sums = t.column_sums + tile.row / kTileRows * tile.width;
      store(row_of_sums + tile.col + thread_index(), shared<ColumnTotals>().result<Sum>());
    }
  }
  running_amax.raise_to(block_peak);
}

// The first pass, for scales that span tiles. It runs backwards: the previous kernel left the end
// of the input in L2, and the cast will start at the beginning.
template <class Scaling>
TWIN8_DEVICE void measure_tile(const Tensors& t, const TileJob& job, u32 index) {
  if (job.rule.delayed) {
    await_earlier_kernels();
    if (delayed_scale(t.scale_source, job.rule) != 0.0f) return;
  }
  const PatchReader reader(t, job, job.order.count() - 1 - index);
  TWIN8_UNROLL
  for (int part = 0; part < Prologue::kParts; ++part) {
    if (part > 0) block_barrier();
    const Tile tile = reader.place(part);
    PatchRows rows(reader, part, t);
    Scaling{{t, job, tile}}.measure(rows);
  }
}

// Several matrices in one launch. Their blocks follow one another.
template <int kMostJobs>
struct Batch {
  Tensors tensors[kMostJobs];
  TileJob jobs[kMostJobs];
  u32 first_block[kMostJobs];  // rising; past the last job, beyond the grid

  TWIN8_DEVICE int job_of(u32 block) const {
    int job = 0;
    TWIN8_UNROLL
    for (int step = kMostJobs / 2; step > 0; step /= 2) {
      if (first_block[job + step] <= block) job += step;
    }
    return job;
  }
};

}  // namespace twin8
