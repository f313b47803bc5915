// Runs a kernel's threads as fibers, one block at a time.
#pragma once

#include "fiber.h"

#include <stdexcept>
#include <vector>

#include "../../common/platform/host/machine.h"
#include "banks.h"
#include "memory.h"

namespace twin8::host {

using SharedArray = std::pair<long, unsigned>;  // an offset from what `attach` gives, and bytes

struct Launch {
  const Kernel* kernel;
  const char* arguments;
  unsigned argument_bytes;
  Dim3 grid, block;
  unsigned wave, shared_limit;
  bool reverse;  // run lanes, waves and blocks from the last to the first
  std::vector<Range> buffers;
  Attach attach;  // null unless the kernel is a user's
  std::vector<SharedArray> shared_arrays;
  bool count_banks;
  bool pairs_lanes;  // in 16-byte reads of shared memory, as gfx942 does
};

// Throws std::runtime_error at the first thing that a GPU would get wrong or refuse.
// The cycles are zero unless they were asked for.
BankCycles execute(const Launch& launch);

}  // namespace twin8::host
