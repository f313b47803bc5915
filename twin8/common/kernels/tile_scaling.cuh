// The ways in which a tile finds its scales. Parameter: SCALING, one of these classes.
//
// `cast` writes the scales that this tile owns and begins its FP8 outputs. Scales that span tiles
// take a first pass, in which `measure` raises maxima that start at zero.
#pragma once

#include "patch.cuh"

namespace twin8 {

TWIN8_DEVICE PatchCol encode_column(const Patch& patch, int c, const Scaler& scaler) {
  return encode<kPatchRows>([&](int r) { return scaler(patch.rows[r].at[c]); });
}

// Every thread of a tile's row knows a value for each row of its patch. Thread r keeps the r-th,
// so that all of them reach memory in one instruction.
class OneRowEach {
 public:
  TWIN8_DEVICE void offer(int r, float value) { value_ = patch_across() == r ? value : value_; }

  // Calls `use(row, value)` once for each of the tile's rows.
  template <class Use>
  TWIN8_DEVICE void hand_to(const Tile& tile, Use use) const {
    const int r = patch_across();
    if (r < kPatchRows && tile.holds_row(r)) use(tile.patch_row(r), value_);
  }

 private:
  float value_ = 0.0f;
};

// Calls `use(column, peak)` once for each of the tile's columns. It passes a barrier.
template <class Use>
TWIN8_DEVICE void with_column_peaks(const Patch& patch, const Tile& tile, Use use) {
  ColumnTotals& totals = shared<ColumnTotals>();
  totals.contribute<Maximum>(patch.column_peaks());
  block_barrier();
  if (int(thread_index()) < tile.cols) use(tile.col + thread_index(), totals.result<Maximum>());
}

constexpr bool kTileHasLines =
    kPatchRows <= kPatchesAcross && kPatchesAcross <= kWave && kTileCols <= kThreads;

struct TileScaling {
  static constexpr bool kFitsTile = true;

  const Tensors& t;
  const TileJob& job;
  const Tile& tile;

  TWIN8_DEVICE float scale_for(float peak) const { return measured_scale(peak, job.rule); }
  TWIN8_DEVICE Scaler scaler(float scale) const { return {scale, job.rule.max}; }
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
struct ByTileLine : TileScaling {
  static constexpr bool kFitsTile = kTileHasLines;

  struct ColumnScales {
    float at[kTileCols];
  };

  TWIN8_DEVICE void cast(PatchRows& rows, const PatchWriter& writer) const {
    const Patch patch = rows.take_all();
    OneRowEach row_scale;
    writer.begin_q([&](int r) {
      const float scale = scale_for(patch.row_peak(r));
      row_scale.offer(r, scale);
      return encode(patch.rows[r], scaler(scale));
    });
    const i64 down = tile.row / kTileRows, across = tile.col / kTileCols;
    row_scale.hand_to(tile, [&](i64 row, float scale) {
      if (t.q) store(t.q_scale + row * ceil_div(tile.width, kTileCols) + across, scale);
    });
    if (!t.qt) return;

    ColumnScales& scales = shared<ColumnScales>();
    with_column_peaks(patch, tile, [&](i64 col, float of_column) {
      const float scale = scale_for(of_column);
      store(&scales.at[thread_index()], scale);
      store(t.qt_scale + col * ceil_div(tile.height, kTileRows) + down, scale);
    });
    block_barrier();
    writer.begin_qt([&](int c) {
      const float scale = load<float>(&scales.at[tile.patch_col(c) - tile.col]);
      return encode_column(patch, c, scaler(scale));
    });
  }
};

// A scale for each whole row of q, and for each whole row of qt.
struct ByRow : TileScaling {
  static constexpr bool kFitsTile = kTileHasLines;

  TWIN8_DEVICE void measure(PatchRows& rows) const {
    const Patch patch = rows.take_all();
    if (t.q) {
      OneRowEach row_peak;
      TWIN8_UNROLL
      for (int r = 0; r < kPatchRows; ++r) row_peak.offer(r, patch.row_peak(r));
      row_peak.hand_to(tile, [&](i64 row, float p) { raise_in_memory(t.scale_source + row, p); });
    }
    if (!t.qt) return;
    float* peaks = t.scale_source + job.qt_peaks;
    with_column_peaks(patch, tile, [&](i64 col, float p) { raise_in_memory(peaks + col, p); });
  }

  TWIN8_DEVICE void cast(PatchRows& rows, const PatchWriter& writer) const {
    const Patch patch = rows.take_all();
    writer.begin_q([&](int r) {
      const i64 row = tile.patch_row(r);
      return encode(patch.rows[r], scaler(scale_for(load<float>(t.scale_source + row))));
    });
    const float* column_peaks = t.scale_source + job.qt_peaks;
    writer.begin_qt([&](int c) {
      const float peak = load<float>(column_peaks + tile.patch_col(c));
      return encode_column(patch, c, scaler(scale_for(peak)));
    });
    if (t.q && tile.col == 0) publish(t.q_scale, t.scale_source, tile.row, tile.rows);
    if (t.qt && tile.row == 0) publish(t.qt_scale, column_peaks, tile.col, tile.cols);
  }

  TWIN8_DEVICE void publish(float* scales, const float* peaks, i64 first, int count) const {
    for (i64 i = first + thread_index(); i < first + count; i += kThreads) {
      store(scales + i, scale_for(load<float>(peaks + i)));
    }
  }
};

// Blocks of any size. Each element looks up its own scale, which is slow.
struct ByBlock : TileScaling {
  struct Cell {
    i64 index;
    bool starts_here;
  };

  TWIN8_DEVICE Cell cell(u64 row, u64 col, u64 width) const {
    const u64 down = row / job.block_rows, across = col / job.block_cols;
    return {i64(down * ceil_div(width, job.block_cols) + across),
            down * job.block_rows == row && across * job.block_cols == col};
  }
  TWIN8_DEVICE Cell in_q(int r, int c) const {
    return cell(tile.patch_row(r), tile.patch_col(c), tile.width);
  }
  TWIN8_DEVICE Cell in_qt(int r, int c) const {
    return cell(tile.patch_col(c), tile.patch_row(r), tile.height);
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

  // Most elements raise nothing, and a load is much cheaper than an atomic.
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
