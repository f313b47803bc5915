// The ways in which a tile finds its scales. Parameter: SCALING, one of these classes.
//
// `cast` writes the scales that this tile owns and begins its FP8 outputs. Scales that span tiles
// take a first pass, in which `measure` raises maxima that start at zero.
#pragma once

#include "patch.cuh"

namespace twin8 {

// With SCALES_BY_COLUMN, block scales are column-major, so that a GEMM's K step reads them together.
#if defined(SCALES_BY_COLUMN)
constexpr bool kScalesByColumn = true;
#else
constexpr bool kScalesByColumn = false;
#endif

// Among the threads whose patches share rows, thread r handles the scale of the r-th row. A wave
// then divides and stores once for all those rows, instead of once for each.
TWIN8_DEVICE int own_row() { return patch_across() % kPatchRows; }
TWIN8_DEVICE bool writes_own_row(const Tile& tile) {
  return patch_across() < kPatchRows && tile.holds_row(own_row());
}

TWIN8_DEVICE float own_row_peak(const Patch& patch) {
  float own = 0.0f;
  TWIN8_UNROLL
  for (int r = 0; r < kPatchRows; ++r) {
    const float peak = patch.row_peak(r);
    own = own_row() == r ? peak : own;
  }
  return own;
}

// One over the scale of each of the tile's columns. It lives in shared memory.
struct ColumnReciprocals {
  alignas(16) float at[kTileCols];
};

// Calls `use(column, peak)` once for each of the tile's columns. It contains a block barrier.
template <class Use>
TWIN8_DEVICE void with_column_peaks(const Patch& patch, const Tile& tile, Use use) {
  ColumnTotals& totals = shared<ColumnTotals>();
  totals.contribute<Maximum>(patch.column_peaks());
  block_barrier();
  if (int(thread_index()) < tile.cols) use(tile.col + thread_index(), totals.result<Maximum>());
}

struct TileScaling {
  static constexpr bool kFitsTile = true, kWritesFp8 = true;

  const Tensors& t;
  const TileJob& job;
  const Tile& tile;

  // Of a block in a matrix of `height` by `width` blocks.
  TWIN8_DEVICE static i64 scale_index(i64 down, i64 across, i64 height, i64 width) {
    return kScalesByColumn ? across * height + down : down * width + across;
  }

  TWIN8_DEVICE float scale_for(float peak) const { return measured_scale(peak, job.rule); }
  TWIN8_DEVICE Scaler scaler(float scale) const { return {scale, job.rule.max}; }
};

// A scale for each of the tile's rows in q, and for each of its columns in qt.
struct LineScaling : TileScaling {
  static constexpr bool kFitsTile =
      kPatchRows <= kPatchesAcross && kPatchesAcross <= kWave && kTileCols <= kThreads;

  TWIN8_DEVICE void begin_q(const Patch& patch, const PatchWriter& writer, float own_scale) const {
    const u32 own_reciprocal = to_bits(1.0f / own_scale);
    writer.begin_q([&](int r) {
      const float reciprocal = from_bits(from_lane_xor(own_reciprocal, own_row() ^ r));
      return encode(patch.rows[r], Scaler::of_reciprocal(reciprocal, job.rule.max));
    });
  }

  // Thread c gives the scale of the tile's column c. After a barrier, qt can begin.
  TWIN8_DEVICE static void offer_column(float scale) {
    store(&shared<ColumnReciprocals>().at[thread_index()], 1.0f / scale);
  }

  TWIN8_DEVICE void begin_qt(const Patch& patch, const PatchWriter& writer) const {
    const ColumnReciprocals& reciprocals = shared<ColumnReciprocals>();
    writer.begin_qt([&](int c) {
      const float reciprocal = load<float>(&reciprocals.at[tile.patch_col(c) - tile.col]);
      const Scaler scaler = Scaler::of_reciprocal(reciprocal, job.rule.max);
      return encode<kPatchRows>([&](int r) { return scaler(patch.rows[r].at[c]); });
    });
  }
};

// No scale and no FP8: q gets the prologue's values in a wider dtype.
template <class Dtype>
struct Unscaled : TileScaling {
  static constexpr bool kWritesFp8 = false;

  TWIN8_DEVICE void cast(PatchRows& rows, const PatchWriter&) const {
    auto* left = reinterpret_cast<typename Dtype::Bits*>(t.q) + tile.patch_left();
    const int cols = EXACT ? kPatchCols : tile.cols - patch_across() * kPatchCols;
    TWIN8_UNROLL
    for (int r = 0; r < kPatchRows; ++r) {
      const Values values = rows.take(r);
      const auto words = packed<Dtype, kPatchCols>([&](int c) { return values.at[c]; });
      if (tile.holds_row(r)) store_first(left + tile.patch_row(r) * tile.width, words, cols);
    }
  }
};

// One scale for the tensor.
struct ByTensor : TileScaling {
  TWIN8_DEVICE void measure(PatchRows& rows) const {
    rows.take_all();
    raise_partial(t.scale_source, rows.peak(), job.rule);
  }

  TWIN8_DEVICE void cast(PatchRows& rows, const PatchWriter& writer) const {
    const float scale = tensor_scale(t.scale_source, job.rule);
    const Scaler of_tensor = scaler(scale);
    writer.begin_both([&](int r) { return encode(rows.take(r), of_tensor); });
    if (tile.is_first() && thread_index() == 0) store(t.q_scale, scale);
  }
};

// Square blocks that are the tiles themselves.
struct ByTile : TileScaling {
  TWIN8_DEVICE void cast(PatchRows& rows, const PatchWriter& writer) const {
    const Patch patch = rows.take_all();
    const float scale = scale_for(across_block<Maximum, ByTile>(rows.peak()));
    const Scaler of_tile = scaler(scale);
    writer.begin_both([&](int r) { return encode(patch.rows[r], of_tile); });
    if (thread_index() != 0) return;
    const i64 down = tile.row / kTileRows, across = tile.col / kTileCols;
    if (t.q) store(t.q_scale + down * ceil_div(tile.width, kTileCols) + across, scale);
    if (t.qt) store(t.qt_scale + across * ceil_div(tile.height, kTileRows) + down, scale);
  }
};

// Blocks of one row by the tile's width in q, and so the tile's columns in qt.
struct ByTileLine : LineScaling {
  TWIN8_DEVICE void cast(PatchRows& rows, const PatchWriter& writer) const {
    const Patch patch = rows.take_all();
    const i64 down = tile.row / kTileRows, across = tile.col / kTileCols;
    const float row_scale = scale_for(own_row_peak(patch));
    begin_q(patch, writer, row_scale);
    if (t.q && writes_own_row(tile)) {
      const i64 row = tile.patch_row(own_row()), steps = ceil_div(tile.width, kTileCols);
      store(t.q_scale + scale_index(row, across, tile.height, steps), row_scale);
    }
    if (!t.qt) return;

    with_column_peaks(patch, tile, [&](i64 col, float peak) {
      const float scale = scale_for(peak);
      offer_column(scale);
      float* at = t.qt_scale + scale_index(col, down, tile.width, ceil_div(tile.height, kTileRows));
      kScalesByColumn ? store(at, scale) : store_and_keep(at, scale);
    });
    block_barrier();
    begin_qt(patch, writer);
  }
};

// A scale for each whole row of q, and for each whole row of qt.
struct ByRow : LineScaling {
  TWIN8_DEVICE void measure(PatchRows& rows) const {
    const Patch patch = rows.take_all();
    if (t.q) {
      const float peak = own_row_peak(patch);
      if (writes_own_row(tile)) raise_in_memory(t.scale_source + tile.patch_row(own_row()), peak);
    }
    if (!t.qt) return;
    float* peaks = t.scale_source + job.qt_peaks;
    with_column_peaks(patch, tile, [&](i64 col, float p) { raise_in_memory(peaks + col, p); });
  }

  TWIN8_DEVICE void cast(PatchRows& rows, const PatchWriter& writer) const {
    const i64 row = tile.patch_row(own_row()), col = tile.col + thread_index();
    const float row_peak = t.q ? load<float>(t.scale_source + row) : 0.0f;
    if (t.qt && int(thread_index()) < tile.cols) {
      const float scale = scale_for(load<float>(t.scale_source + job.qt_peaks + col));
      offer_column(scale);
      if (tile.row == 0) store(t.qt_scale + col, scale);
    }
    const float row_scale = scale_for(row_peak);
    if (t.q && tile.col == 0 && writes_own_row(tile)) store(t.q_scale + row, row_scale);
    block_barrier();
    const Patch patch = rows.take_all();
    begin_q(patch, writer, row_scale);
    begin_qt(patch, writer);
  }
};

// Blocks of any size. Each element looks up its own scale, which is slow.
struct ByBlock : TileScaling {
  struct Cell {
    i64 index;
    bool starts_here;
  };

  TWIN8_DEVICE Cell cell(u64 row, u64 col, u64 height, u64 width) const {
    const u64 down = row / job.block_rows, across = col / job.block_cols;
    return {scale_index(down, across, ceil_div(height, job.block_rows), ceil_div(width, job.block_cols)),
            down * job.block_rows == row && across * job.block_cols == col};
  }
  TWIN8_DEVICE Cell in_q(int r, int c) const {
    return cell(tile.patch_row(r), tile.patch_col(c), tile.height, tile.width);
  }
  TWIN8_DEVICE Cell in_qt(int r, int c) const {
    return cell(tile.patch_col(c), tile.patch_row(r), tile.width, tile.height);
  }

  TWIN8_DEVICE void measure(PatchRows& rows) const {
    const Patch patch = rows.take_all();
    TWIN8_UNROLL
    for (int i = 0; i < kPatchRows * kPatchCols; ++i) {
      const int r = i / kPatchCols, c = i % kPatchCols;
      const float peak = raise_peak(0.0f, patch.rows[r].at[c]);
      if (t.q) raise(t.scale_source + in_q(r, c).index, peak);
      if (t.qt) raise(t.scale_source + job.qt_peaks + in_qt(r, c).index, peak);
    }
  }

  // Most elements do not change the maximum, and a load is much cheaper than an atomic.
  TWIN8_DEVICE static void raise(float* address, float peak) {
    if (to_bits(peak) > load<u32>(address)) raise_in_memory(address, peak);
  }

  TWIN8_DEVICE void cast(PatchRows& rows, const PatchWriter& writer) const {
    const Patch patch = rows.take_all();
    const auto scaled = [&](int r, int c, Cell cell, const float* peaks, float* scales) {
      const float scale = scale_for(load<float>(peaks + cell.index));
      if (cell.starts_here) store(scales + cell.index, scale);
      return scaler(scale)(patch.rows[r].at[c]);
    };
    writer.begin_q([&](int r) {
      return encode<kPatchCols>(
          [&](int c) { return scaled(r, c, in_q(r, c), t.scale_source, t.q_scale); });
    });
    writer.begin_qt([&](int c) {
      return encode<kPatchRows>([&](int r) {
        return scaled(r, c, in_qt(r, c), t.scale_source + job.qt_peaks, t.qt_scale);
      });
    });
  }
};

}  // namespace twin8
