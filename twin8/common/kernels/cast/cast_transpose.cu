// Reads a matrix once and writes it in FP8 as q and, transposed, as qt. Either may be null.
#include "tile_routine.cuh"

namespace twin8 {

TWIN8_KERNEL(kThreads) cast_transpose(Tensors t, TileJob job) {
  cast_tile<SCALING>(t, job, block_index());
}

}  // namespace twin8
