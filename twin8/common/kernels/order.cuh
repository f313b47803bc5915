// The order in which blocks take the tiles of a matrix (rasterization).
#pragma once

#include "../platform/platform.cuh"

namespace twin8 {

// Blocks work down a panel that is `panel` tiles wide, row by row, before they start the next
// panel. The width sets the shape of the area that the tiles in flight cover, and so their reuse of
// L2.
struct TileOrder {
  struct Place {
    u32 down, across;
  };

  u32 down;
  u32 across;
  u32 panel;

  TWIN8_DEVICE u32 count() const { return down * across; }

  TWIN8_DEVICE Place place(u32 index) const {
    const u32 panel_tiles = panel * down;
    const u32 panel_left = index / panel_tiles * panel;
    const u32 in_panel = index % panel_tiles;
    const u32 width = smaller(panel, across - panel_left);
    return {in_panel / width, panel_left + in_panel % width};
  }
};

}  // namespace twin8
