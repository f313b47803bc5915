// The one header through which kernels reach the hardware. Each vendor's half defines the same
// names; docs/architecture.md lists them.
#pragma once

#include "base.cuh"

#if defined(TWIN8_AMD)
#include "hip.cuh"
#else
#include "cuda.cuh"
#endif
