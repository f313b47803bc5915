// Memory access on a GPU. Kernels use nothing else, so that the emulator can check each access.
#pragma once

namespace twin8 {

// The block's one instance of T in shared memory, uninitialized.
template <class T>
TWIN8_DEVICE T& shared() {
  __attribute__((shared)) T storage;
  return storage;
}

template <class T>
TWIN8_DEVICE T load(const void* address) {
  return *static_cast<const T*>(address);
}

template <class T>
TWIN8_DEVICE void store(void* address, const T& value) {
  *static_cast<T*>(address) = value;
}

}  // namespace twin8
