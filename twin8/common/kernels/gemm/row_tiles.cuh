// The table that tells a grouped GEMM which group each of its rows of tiles is in.
#pragma once

#include "../../platform/platform.cuh"

namespace twin8 {

// A group with at least one row. Its rows of tiles start at its own first row.
struct alignas(16) RowGroup {
  int number, first_row, end_row, first_tile;
};

// One RowGroup for each row of tiles, after one entry that holds their count.
struct RowTiles {
  const int* table;

  TWIN8_DEVICE u32 count() const { return uniform(load<int>(table)); }
  TWIN8_DEVICE RowGroup group_of(u32 tile) const { return load<RowGroup>(table + 4 * (1 + tile)); }
};

}  // namespace twin8
