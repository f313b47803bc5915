"""How kernels cut a matrix: into the tiles of tile.cuh, or the rows of row.cuh."""

from typing import NamedTuple

from twin8.common.target import Target
from twin8.common.tensor import ceil_div
from twin8.ops.views import View

SQUARE = 128  # the side of the blocks that are scaled within one tile
_MOST_THREADS = 1024


class TileConfig(NamedTuple):
    load_bytes: int  # of input, a thread and load
    store_bytes: int  # of transposed output, a thread and store; also the rows that a thread loads
    waves: int  # a tile
    tile_cols: int
    panel: int  # tiles that blocks go across before they move down; no part of the compile key

    def threads(self, target: Target) -> int:
        return self.waves * target.wave

    def tile_rows(self, element_bytes: int, target: Target) -> int:
        lanes_across = self.tile_cols * element_bytes // self.load_bytes
        return self.threads(target) // lanes_across * self.store_bytes

    def suits(self, view: View, qt_pitch: int) -> bool:
        """Whether the exact kernel can run: only its last row of tiles may be partial."""
        is_whole = view.cols % self.tile_cols == 0 and qt_pitch % self.store_bytes == 0
        return is_whole and view.is_aligned(self.load_bytes)

    def order(self, view: View, qt_pitch: int, target: Target) -> dict[str, int]:
        """`TileOrder` in order.cuh. The tiles cover the padding of qt too."""
        down = ceil_div(qt_pitch or view.rows, self.tile_rows(view.layout.element_bytes, target))
        across = ceil_div(view.cols, self.tile_cols)
        return {"down": down, "across": across, "panel": min(self.panel, across)}

    def fault(self, element_bytes: int, target: Target) -> str | None:
        """Why no kernel can be built from this, or None."""
        choices = {
            "load_bytes": (8, 16) if element_bytes == 2 else (16,),
            "store_bytes": (4, 8, 16),
            "waves": [n for n in (1, 2, 4, 8, 16, 32) if n * target.wave <= _MOST_THREADS],
            "tile_cols": (32, 64, 128, 256, 512),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                return f"{name} must be one of {list(allowed)}, got {getattr(self, name)}"
        if self.panel < 1:
            return f"panel must be at least 1, got {self.panel}"
        rows = self.tile_rows(element_bytes, target)
        if rows == 0:
            return f"{self.waves} waves are too few for a tile of {self.tile_cols} columns"
        shared_bytes = self.tile_cols * (rows + self.store_bytes) + 4 * self.waves
        if shared_bytes > target.static_shared_bytes:
            return (
                f"its {rows}x{self.tile_cols} tile needs {shared_bytes} bytes of shared memory, "
                f"and {target.arch} allows {target.static_shared_bytes}"
            )
        return None


def general_config(element_bytes: int, target: Target) -> TileConfig:
    """For any shape, stride and alignment.

    Neighbouring tiles share the memory sectors at their ragged edges. Long rows make few of those,
    and a narrow panel has both halves written at nearly the same time.
    """
    return TileConfig(16, 2 * element_bytes, 512 // target.wave, 256, 2)


def heuristic_config(element_bytes: int, target: Target) -> TileConfig:
    """For a target with no table."""
    return TileConfig(16, 8, 256 // target.wave, 256 // element_bytes, 1024)


def fixed_config(element_bytes: int, operands: int, scaling: str, target: Target) -> TileConfig:
    """For casts with a prologue or with many scales. A thread loads four elements at once."""
    rows_each, threads, cols = 8, 512, SQUARE
    if scaling == "ByBlock":  # its code is long for each element, so a thread takes few
        rows_each, threads, cols = 4, 256, 64
    elif scaling in ("ByTile", "ByTileLine"):  # the tile must be square
        if operands == 3 and target.is_amd:
            rows_each, threads = 4, 1024
    elif operands > 1:  # more and smaller blocks, so that some compute while others load
        rows_each, threads = (8, 256) if operands * element_bytes <= 4 else (4, 512)
    return TileConfig(4 * element_bytes, rows_each, threads // target.wave, cols, 1024)


def transpose_config(target: Target) -> TileConfig:
    return TileConfig(8, 8, 256 // target.wave, 128, 1024)


class RowConfig(NamedTuple):
    threads: int
    lanes: int  # a row
    chunks: int  # that a thread holds of each operand


def row_config(
    row_chunks: int, operands: int, is_norm: bool, least_lanes: int, target: Target
) -> RowConfig:
    """Holds the row in registers if it can, in few enough threads that blocks share an SM."""
    choices, most_lanes = [4, 8] if operands == 1 else [2, 4], 512
    if is_norm:  # its weight and bias need registers too
        choices, most_lanes = [4], 512 if target.is_amd else _MOST_THREADS
    for chunks in choices:
        lanes = max(ceil_div(row_chunks, chunks), least_lanes)
        if lanes <= target.wave:
            return RowConfig(256, 1 << (lanes - 1).bit_length(), chunks)
        if lanes <= most_lanes:
            threads = ceil_div(lanes, target.wave) * target.wave
            return RowConfig(threads, threads, chunks)
    return RowConfig(512, 512, 4)
