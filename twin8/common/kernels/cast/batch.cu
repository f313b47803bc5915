// Runs either pass of tile_routine.cuh on many matrices in one launch.
// Parameters: ROUTINE, and MOST_JOBS, a power of two.
#include "tile_routine.cuh"

namespace twin8 {

TWIN8_KERNEL(kThreads) batch(Batch<MOST_JOBS> all) {
  const int which = all.job_of(block_index());
  const Tensors t = all.tensors[which];
  const TileJob job = all.jobs[which];
  ROUTINE<SCALING>(t, job, block_index() - all.first_block[which]);
}

}  // namespace twin8
