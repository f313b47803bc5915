// The one header through which kernels reach the hardware. Each vendor's half defines the same
// names. Under the emulator that half is still the one that runs, over the models in host.cuh.
#pragma once

#include "base.cuh"

#if defined(TWIN8_HOST)
#include "host.cuh"
#else
#include "memory.cuh"
#endif

#if defined(TWIN8_AMD)
#include "hip.cuh"
#else
#include "cuda.cuh"
#endif

#if defined(TWIN8_HOST)
// Tells barriers apart by their place in the kernel: an optimizer may copy or merge the calls.
#define block_barrier() (::twin8::host::name_barrier(__FILE__, __LINE__), block_barrier())
#endif
