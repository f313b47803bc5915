// Lets a host C++ compiler build a kernel for the emulator: checked memory, models of one vendor's
// instructions, and an entry point.
#pragma once

#include "host/machine.h"

namespace twin8::host {

inline thread_local Machine* machine;

inline void name_barrier(const char* file, int line) {
  machine->barrier_file = file;
  machine->barrier_line = line;
}

template <class T>
const T* from_every_lane(const T& value) {
  return static_cast<const T*>(machine->exchange(&value, sizeof(T)));
}

}  // namespace twin8::host

namespace twin8 {

template <class T>
T& shared() {
  static char key;
  return *static_cast<T*>(host::machine->shared(&key, sizeof(T)));
}

template <class T>
T load(const void* address) {
  host::machine->check_access(address, sizeof(T), false);
  T value;
  __builtin_memcpy(&value, address, sizeof(T));
  return value;
}

template <class T>
void store(void* address, const T& value) {
  host::machine->check_access(address, sizeof(T), true);
  __builtin_memcpy(address, &value, sizeof(T));
}

}  // namespace twin8

#include "host/entry.cuh"
#include "host/numbers.cuh"

#if defined(TWIN8_AMD)
#include "host/amd.cuh"
#else
#include "host/nvidia.cuh"
#endif
