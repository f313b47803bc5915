// Finds the maxima that cast_transpose needs for scales that span its tiles.
#include "tile_routine.cuh"

namespace twin8 {

TWIN8_KERNEL(kThreads) measure(Tensors t, TileJob job) {
  measure_tile<SCALING>(t, job, block_index());
}

}  // namespace twin8
