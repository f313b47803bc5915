// A tile's real values, one patch per thread: computing, reducing and writing them.
#pragma once

#include "prologue.cuh"
#include "scale.cuh"
#include "tile.cuh"

namespace twin8 {

// Everything about one tiled cast but its tensors.
struct TileJob {
  View views[Prologue::kViews];
  i64 block_rows, block_cols;  // that share a scale, in q and in qt
  i64 qt_peaks;                // where qt's maxima start, after q's
  i64 qt_pitch;
  ScaleRule rule;
  TileOrder order;
};

// Each thread has a value for each of its patch's columns. After a barrier, thread c may take the
// total of the tile's column c.
class ColumnTotals {
 public:
  template <class Total>
  TWIN8_DEVICE void contribute(const Values& values) {
    TWIN8_UNROLL
    for (int first = 0; first < kPatchCols; first += 4) {
      Words<4> totals;
      TWIN8_UNROLL
      for (int c = 0; c < 4; ++c) {
        totals.word[c] = to_bits(across_lanes<Total, kWave, kPatchesAcross>(values.at[first + c]));
      }
      if (thread_index() % kLayerThreads < kPatchesAcross) {
        store(&layers_[thread_index() / kLayerThreads][patch_across() * kPatchCols + first], totals);
      }
    }
  }

  template <class Total>
  TWIN8_DEVICE float result() const {
    float total = 0.0f;
    TWIN8_UNROLL
    for (const auto& layer : layers_) total = Total::of(total, load<float>(&layer[thread_index()]));
    return total;
  }

 private:
  static constexpr int kLayerThreads = kPatchesAcross > kWave ? kPatchesAcross : kWave;

  alignas(16) float layers_[kThreads / kLayerThreads][kTileCols];
};

struct Patch {
  Values rows[kPatchRows];

  // Of the tile's whole row, which must lie within a wave.
  TWIN8_DEVICE float row_peak(int r) const {
    return across_lanes<Maximum, kPatchesAcross>(raise_peak(0.0f, rows[r]));
  }

  TWIN8_DEVICE Values column_peaks() const {
    Values peaks = {};
    TWIN8_UNROLL
    for (const Values& row : rows) {
      TWIN8_UNROLL
      for (int c = 0; c < kPatchCols; ++c) peaks.at[c] = raise_peak(peaks.at[c], row.at[c]);
    }
    return peaks;
  }
};

// Loads a patch of each operand, and does the PDL wait before or after that (see await_input).
class PatchReader {
 public:
  TWIN8_DEVICE PatchReader(const Tensors& t, const TileJob& job, u32 tile_index)
      : tile_(tile_at(tile_index, job.views[0], job.qt_pitch, job.order)) {
    // Clamping each row would double the instructions before the first load.
    if (EXACT && tile_.rows == kTileRows) {
      load_operands<true>(t, job);
    } else {
      load_operands<false>(t, job);
    }
    await_scale(job.rule);
  }

  // Where a part lands in the output.
  TWIN8_DEVICE Tile place(int part) const {
    Tile tile = tile_;
    tile.col += part * tile.width;
    tile.width *= Prologue::kParts;
    return tile;
  }

 private:
  friend class PatchRows;

  template <bool kAllRows>
  TWIN8_DEVICE void load_operands(const Tensors& t, const TileJob& job) {
    await_input(job.rule);
    TWIN8_UNROLL
    for (int i = 0; i < Prologue::kOperands; ++i) {
      const Operand operand = Prologue::operand(i, t, job.views);
      load_patch<kAllRows>(chunks_.of[i], operand.data, operand.view, tile_);
    }
  }

  Tile tile_;
  OperandChunks<kPatchRows> chunks_;
};

// Computes one part's values, and keeps their maximum and column sums. Take each row exactly once.
// Where the scale is known, taking one row at a time needs far fewer registers than take_all().
class PatchRows {
 public:
  TWIN8_DEVICE PatchRows(const PatchReader& reader, int part, const Tensors& t)
      : reader_(reader),
        part_(part),
        statistics_(t.statistics),
        factors_(t.factors),
        columns_(t, reader.tile_.patch_left(), reader.tile_.width) {}

  TWIN8_DEVICE Values take(int r) {
    const Values values = reader_.chunks_.values(r, part_, statistics(r), columns_);
    peak_ = raise_peak(peak_, values);
    TWIN8_UNROLL
    for (int c = 0; c < kPatchCols; ++c) sums_.at[c] += reader_.tile_.holds_row(r) ? values.at[c] : 0;
    return values;
  }

  TWIN8_DEVICE Patch take_all() {
    Patch patch;
    TWIN8_UNROLL
    for (int r = 0; r < kPatchRows; ++r) patch.rows[r] = take(r);
    return patch;
  }

  TWIN8_DEVICE float peak() const { return peak_; }
  TWIN8_DEVICE const Values& column_sums() const { return sums_; }

 private:
  TWIN8_DEVICE RowStatistics statistics(int r) const {
    if constexpr (Prologue::kHasFactors) return {0.0f, 0.0f, load<float>(factors_ + reader_.tile_.patch_row(r))};
    if constexpr (!Prologue::kIsNorm) return {};
    const float* of_tile = statistics_ + 2 * reader_.tile_.row;
    const Words<2> both = load_words<2>(of_tile + 2 * reader_.tile_.row_in_tile(r));
    return {from_bits(both.word[0]), from_bits(both.word[1])};
  }

  const PatchReader& reader_;
  int part_;
  const float *statistics_, *factors_;
  Prologue::ColumnTerms columns_;
  float peak_ = 0.0f;
  Values sums_ = {};
};

// Writes a tile to q and qt, where they exist. Begin both, pass a barrier, then finish.
class PatchWriter {
 public:
  TWIN8_DEVICE PatchWriter(const Tensors& t, const Tile& tile)
      : rows_(t.q, tile), columns_(t.qt, tile), has_q_(t.q), has_qt_(t.qt) {}

  // At one scale the two outputs have the same bytes. `codes_of(r)` gives a row of the patch.
  template <class CodesOf>
  TWIN8_DEVICE void begin_both(CodesOf codes_of) const {
    PatchRow codes[kPatchRows];
    TWIN8_UNROLL
    for (int r = 0; r < kPatchRows; ++r) codes[r] = codes_of(r);
    if (has_q_) rows_.begin(codes);
    if (has_qt_) columns_.begin(codes);
  }

  template <class CodesOf>
  TWIN8_DEVICE void begin_q(CodesOf codes_of) const {
    if (!has_q_) return;
    PatchRow codes[kPatchRows];
    TWIN8_UNROLL
    for (int r = 0; r < kPatchRows; ++r) codes[r] = codes_of(r);
    rows_.begin(codes);
  }

  // `codes_of(c)` gives a column of the patch.
  template <class CodesOf>
  TWIN8_DEVICE void begin_qt(CodesOf codes_of) const {
    if (!has_qt_) return;
    PatchCol codes[kPatchCols];
    TWIN8_UNROLL
    for (int c = 0; c < kPatchCols; ++c) codes[c] = codes_of(c);
    columns_.begin_transposed(codes);
  }

  TWIN8_DEVICE void finish() const {
    if (has_q_) rows_.finish();
    if (has_qt_) columns_.finish();
  }

 private:
  RowWriter rows_;
  ColumnWriter columns_;
  bool has_q_, has_qt_;
};

}  // namespace twin8
