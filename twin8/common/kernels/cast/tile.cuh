// One block's tile of a matrix, and how its FP8 bytes reach memory as rows and as columns.
//
// Each thread owns a patch of the tile: one load wide (LOAD_BYTES of input) and one transposed
// store high (STORE_BYTES rows). It transposes its patch in registers. Shared memory then
// transposes the grid of patches, so that neighbouring lanes write neighbouring bytes.
//
// Parameters: STORE_BYTES; TILE_COLS; and EXACT, if tiles divide the columns of an aligned matrix
// and stores divide the rows of qt. The last row of tiles may be partial either way, so that one
// kernel serves every token count.
#pragma once

#include "../block.cuh"
#include "input.cuh"
#include "../order.cuh"

namespace twin8 {

constexpr int kPatchRows = STORE_BYTES;
constexpr int kPatchCols = kChunkElements;
constexpr int kPatchesAcross = TILE_COLS / kPatchCols;
constexpr int kPatchesDown = kThreads / kPatchesAcross;
constexpr int kTileRows = kPatchesDown * kPatchRows;
constexpr int kTileCols = TILE_COLS;

using PatchRow = Words<kPatchCols / 4>;
using PatchCol = Words<kPatchRows / 4>;

TWIN8_DEVICE int patch_down() { return thread_index() / kPatchesAcross; }
TWIN8_DEVICE int patch_across() { return thread_index() % kPatchesAcross; }

struct Tile {
  i64 height, width;  // of the matrix
  i64 row, col;       // of the first element
  int rows, cols;     // that lie within the matrix; a tile in qt's padding has no rows, or fewer
  i64 qt_pitch;       // the height, and then any padding

  TWIN8_DEVICE bool is_first() const { return row == 0 && col == 0; }

  // Of this thread's patch. Past the edges of the matrix, a patch repeats its last row and column.
  TWIN8_DEVICE bool holds_row(int r) const { return patch_down() * kPatchRows + r < rows; }
  TWIN8_DEVICE int row_in_tile(int r) const {
    return smaller(patch_down() * kPatchRows + r, rows - 1);
  }
  TWIN8_DEVICE i64 patch_row(int r) const { return row + row_in_tile(r); }
  TWIN8_DEVICE i64 patch_col(int c) const {
    const int in_tile = patch_across() * kPatchCols + c;
    return col + (EXACT ? in_tile : smaller(in_tile, cols - 1));
  }
  TWIN8_DEVICE i64 patch_left() const { return col + patch_across() * kPatchCols; }
};

TWIN8_DEVICE Tile tile_at(u32 index, const View& view, i64 qt_pitch, const TileOrder& order) {
  const TileOrder::Place place = order.place(index);
  const i64 row = i64(place.down) * kTileRows, col = i64(place.across) * kTileCols;
  const int rows = smaller<i64>(view.rows - row, kTileRows);
  const int cols = EXACT ? kTileCols : smaller<i64>(view.cols() - col, kTileCols);
  return {view.rows, view.cols(), row, col, rows, cols, qt_pitch};
}

// With kAllRows, the tile must have all its rows.
template <bool kAllRows = false>
TWIN8_DEVICE void load_patch(Chunk (&patch)[kPatchRows], const Element* x, const View& view,
                             const Tile& tile) {
  i64 row[kPatchRows], col[kPatchRows];
  TWIN8_UNROLL
  for (int r = 0; r < kPatchRows; ++r) {
    row[r] = kAllRows ? tile.row + patch_down() * kPatchRows + r : tile.patch_row(r);
    col[r] = tile.patch_left();
  }
  if constexpr (EXACT) return view.load_aligned(patch, x, row, col);
  view.load_chunks(patch, x, row, col, (patch_across() + 1) * kPatchCols <= tile.cols);
}

TWIN8_DEVICE void transpose_4x4_bytes(u32 a, u32 b, u32 c, u32 d, u32 (&out)[4]) {
  const u32 ab_left = pick_bytes<0, 4, 1, 5>(a, b), ab_right = pick_bytes<2, 6, 3, 7>(a, b);
  const u32 cd_left = pick_bytes<0, 4, 1, 5>(c, d), cd_right = pick_bytes<2, 6, 3, 7>(c, d);
  out[0] = pick_bytes<0, 1, 4, 5>(ab_left, cd_left);
  out[1] = pick_bytes<2, 3, 6, 7>(ab_left, cd_left);
  out[2] = pick_bytes<0, 1, 4, 5>(ab_right, cd_right);
  out[3] = pick_bytes<2, 3, 6, 7>(ab_right, cd_right);
}

TWIN8_DEVICE void transpose_patch(const PatchRow (&rows)[kPatchRows], PatchCol (&cols)[kPatchCols]) {
  TWIN8_UNROLL
  for (int r = 0; r < kPatchRows; r += 4) {
    TWIN8_UNROLL
    for (int w = 0; w < kPatchCols / 4; ++w) {
      u32 out[4];
      transpose_4x4_bytes(rows[r].word[w], rows[r + 1].word[w], rows[r + 2].word[w],
                          rows[r + 3].word[w], out);
      TWIN8_UNROLL
      for (int c = 0; c < 4; ++c) cols[4 * w + c].word[r / 4] = out[c];
    }
  }
}

// A row or a column of the tile in shared memory, which kLanes lanes write out together.
template <class Vector, int kLanes>
struct StagedLine {
  static constexpr u32 kWidth = sizeof(Vector);
  static constexpr u32 kMostLooseBytes = 2 * (kWidth - 1);

  Vector of_lane[kLanes + 1];  // the spare one shifts each line to other banks

  TWIN8_DEVICE void put(int lane, const Vector& bytes) { store(&of_lane[lane], bytes); }

  TWIN8_DEVICE void write_aligned(u8* out, int lane) const {
    store_result(out + lane * kWidth, load<Vector>(&of_lane[lane]));
  }

  // To any address: whole vectors where they fit, and single bytes before and after them.
  TWIN8_DEVICE void write_ragged(u8* out, u32 length, u32 lane) const {
    const u32 head = smaller(u32(-u64(out)) % kWidth, length);
    const u32 body = (length - head) / kWidth * kWidth;
    const u32 start = head + lane * kWidth;
    if (lane * kWidth < body) store_result(out + start, vector_at(start));
    TWIN8_UNROLL
    for (u32 turn = 0; turn < kMostLooseBytes; turn += kLanes) {
      const u32 loose = turn + lane, at = loose < head ? loose : loose + body;
      if (at < length) store(out + at, load<u8>(reinterpret_cast<const u8*>(of_lane) + at));
    }
  }

 private:
  TWIN8_DEVICE Vector vector_at(u32 byte) const {
    const u32* words = reinterpret_cast<const u32*>(of_lane) + byte / 4;
    Vector vector;
    TWIN8_UNROLL
    for (u32 w = 0; w < kWidth / 4; ++w) {
      vector.word[w] = bytes_from(load<u32>(words + w), load<u32>(words + w + 1), byte % 4);
    }
    return vector;
  }
};

// The tile as rows of q. Call begin, pass a barrier, then call finish.
class RowWriter {
 public:
  TWIN8_DEVICE RowWriter(u8* q, const Tile& tile)
      : first_(q + (tile.row + patch_down() * kPatchRows) * tile.width + tile.col),
        pitch_(tile.width),
        rows_(tile.rows - patch_down() * kPatchRows),
        cols_(tile.cols),
        ragged_((tile.width | tile.col | tile.cols) % kPatchCols != 0) {}

  TWIN8_DEVICE void begin(const PatchRow (&patch)[kPatchRows]) const {
    const int col = patch_across() * kPatchCols;
    u8* place = first_ + col;
    TWIN8_UNROLL
    for (int r = 0; r < kPatchRows; ++r, place += pitch_) {
      if (needs_staging()) {
        line(r).put(patch_across(), patch[r]);
      } else if (r < rows_ && (EXACT || col < cols_)) {
        store_result(place, patch[r]);
      }
    }
  }

  TWIN8_DEVICE void finish() const {
    if (!needs_staging()) return;
    TWIN8_UNROLL
    for (int r = 0; r < kPatchRows; ++r) {
      if (r < rows_) line(r).write_ragged(first_ + r * pitch_, cols_, patch_across());
    }
  }

 private:
  using Line = StagedLine<PatchRow, kPatchesAcross>;
  struct Staging {
    Line lines[kPatchRows][kPatchesDown];
  };

  // Rows that start and end at aligned addresses go straight from registers.
  TWIN8_DEVICE bool needs_staging() const { return !EXACT && ragged_; }
  TWIN8_DEVICE static Line& line(int r) { return shared<Staging>().lines[r][patch_down()]; }

  u8* first_;
  i64 pitch_;
  int rows_, cols_;
  bool ragged_;
};

// The tile's columns as rows of qt, and zeros in their padding. Call begin, pass a barrier, then call finish.
class ColumnWriter {
 public:
  TWIN8_DEVICE ColumnWriter(u8* qt, const Tile& tile)
      : corner_(qt + tile.col * tile.qt_pitch + tile.row), tile_(tile) {}

  TWIN8_DEVICE void begin(const PatchRow (&patch)[kPatchRows]) const {
    PatchCol cols[kPatchCols];
    transpose_patch(patch, cols);
    begin_transposed(cols);
  }

  TWIN8_DEVICE void begin_transposed(PatchCol (&cols)[kPatchCols]) const {
    if (tile_.rows < kTileRows) clear_missing_rows(cols);
    TWIN8_UNROLL
    for (int c = 0; c < kPatchCols; ++c) line(c, patch_across()).put(patch_down(), cols[c]);
  }

  TWIN8_DEVICE void finish() const {
    // Threads change places: neighbours now hold patches that lie below one another.
    const int across = thread_index() / kPatchesDown, down = thread_index() % kPatchesDown;
    const int length = smaller<i64>(tile_.qt_pitch - tile_.row, kTileRows);
    if (EXACT && down * kPatchRows >= length) return;
    TWIN8_UNROLL
    for (int c = 0; c < kPatchCols; ++c) {
      const int col = across * kPatchCols + c;
      if constexpr (EXACT) {
        line(c, across).write_aligned(corner_ + col * tile_.qt_pitch, down);
      } else if (col < tile_.cols) {
        line(c, across).write_ragged(corner_ + col * tile_.qt_pitch, length, down);
      }
    }
  }

 private:
  using Line = StagedLine<PatchCol, kPatchesDown>;
  struct Staging {
    Line lines[kPatchCols][kPatchesAcross];
  };

  TWIN8_DEVICE static Line& line(int c, int across) { return shared<Staging>().lines[c][across]; }

  TWIN8_DEVICE void clear_missing_rows(PatchCol (&cols)[kPatchCols]) const {
    TWIN8_UNROLL
    for (int w = 0; w < kPatchRows / 4; ++w) {
      const int held = larger(tile_.rows - patch_down() * kPatchRows - 4 * w, 0);
      const u32 mask = held < 4 ? (1u << 8 * held) - 1 : ~0u;
      TWIN8_UNROLL
      for (PatchCol& col : cols) col.word[w] &= mask;
    }
  }

  u8* corner_;
  Tile tile_;
};

}  // namespace twin8
