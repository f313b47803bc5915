// Runs a kernel's threads as fibers, one block at a time.
#pragma once

#include "fiber.h"

#include <stdexcept>
#include <vector>

#include "../../common/platform/host/machine.h"
#include "memory.h"

namespace twin8::host {

struct Launch {
  const Kernel* kernel;
  const char* arguments;
  unsigned argument_bytes;
  unsigned blocks, threads, wave;
  unsigned shared_limit;
  bool reverse;  // run lanes, waves and blocks from the last to the first
  std::vector<Range> buffers;
};

// Throws std::runtime_error at the first thing that a GPU would get wrong or refuse.
void execute(const Launch& launch);

}  // namespace twin8::host
