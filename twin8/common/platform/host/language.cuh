// CUDA's keywords, indices, barrier, atomics and vector types, for a user's kernel on the host.
// The functions named twin8_* are in backends/emulator/hooks.cpp.
#pragma once

// The models of twin8's own kernels have narrower forms of these.
#undef __global__
#undef __launch_bounds__
#undef threadIdx
#undef blockIdx

#define __global__
#define __device__
#define __host__
#define __constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
// The host's optimizer would move such accesses across a barrier.
#define __restrict__
#define __restrict
// A block's fibers share one host thread. `thread_local` alone may follow `extern` or `static` or
// neither, and it marks the arrays in the symbol table. The alignment leaves a gap after each.
#define __shared__ __attribute__((aligned(1 << 17), used)) thread_local

#define TWIN8_VECTORS(name, T)                                                         \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                   \
  struct name##3 { T x, y, z; };                                                       \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };        \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                           \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }                   \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
TWIN8_VECTORS(char, signed char)
TWIN8_VECTORS(uchar, unsigned char)
TWIN8_VECTORS(short, short)
TWIN8_VECTORS(ushort, unsigned short)
TWIN8_VECTORS(int, int)
TWIN8_VECTORS(uint, unsigned)
TWIN8_VECTORS(float, float)
TWIN8_VECTORS(double, double)
using dim3 = uint3;

extern "C" {
__attribute__((pure)) uint3 twin8_thread_index(), twin8_block_index();
__attribute__((pure)) uint3 twin8_block_size(), twin8_grid_size();
void twin8_barrier(const char* file, int line, int number);
unsigned twin8_shuffle_xor(unsigned word, int mask);
void twin8_check_atomic(void* address, unsigned bytes);
void* memcpy(void* to, const void* from, size_t bytes);
void* memset(void* to, int byte, size_t bytes);
int printf(const char* format, ...);
}

#define threadIdx (twin8_thread_index())
#define blockIdx (twin8_block_index())
#define blockDim (twin8_block_size())
#define gridDim (twin8_grid_size())
#define __syncthreads() twin8_barrier(__FILE__, __LINE__, __COUNTER__)
constexpr int warpSize = twin8_internal::kWave;

// One thread runs at a time, so memory is always in order.
inline void __threadfence() {}
inline void __threadfence_block() {}

template <class T>
T __ldg(const T* address) {
  return *address;
}

namespace twin8_internal::host {

// Out of the instrumentation's sight, which would take it for a plain load and a plain store.
template <class T, class Update>
__attribute__((no_sanitize("thread"), noinline)) T replace(T* address, Update update) {
  const T old = *address;
  *address = update(old);
  return old;
}

template <class T, class Update>
__attribute__((always_inline)) inline T atomically(T* address, Update update) {
  twin8_check_atomic(address, sizeof(T));
  return replace(address, update);
}

}  // namespace twin8_internal::host

// Only for the types that both vendors have, so that the emulator accepts no more than they do.
#define TWIN8_ATOMIC(name, T, result)                                           \
  __attribute__((always_inline)) inline T name(T* address, T value) {           \
    return twin8_internal::host::atomically(address, [=](T old) { return T(result); }); \
  }
#define TWIN8_INTEGER_ATOMICS(T)                                                \
  TWIN8_ATOMIC(atomicAdd, T, 0ull + old + value)                                \
  TWIN8_ATOMIC(atomicMax, T, old > value ? old : value)                         \
  TWIN8_ATOMIC(atomicMin, T, old < value ? old : value)                         \
  TWIN8_ATOMIC(atomicAnd, T, old & value)                                       \
  TWIN8_ATOMIC(atomicOr, T, old | value)                                        \
  TWIN8_ATOMIC(atomicXor, T, old ^ value)                                       \
  TWIN8_ATOMIC(atomicExch, T, value)                                            \
  __attribute__((always_inline)) inline T atomicCAS(T* address, T expected, T value) { \
    return twin8_internal::host::atomically(address, [=](T old) { return old == expected ? value : old; }); \
  }
TWIN8_INTEGER_ATOMICS(int)
TWIN8_INTEGER_ATOMICS(unsigned)
TWIN8_INTEGER_ATOMICS(uint64_t)
TWIN8_ATOMIC(atomicSub, int, 0u + old - value)
TWIN8_ATOMIC(atomicSub, unsigned, old - value)
TWIN8_ATOMIC(atomicMax, int64_t, old > value ? old : value)
TWIN8_ATOMIC(atomicMin, int64_t, old < value ? old : value)
TWIN8_ATOMIC(atomicAdd, float, old + value)
TWIN8_ATOMIC(atomicAdd, double, old + value)
TWIN8_ATOMIC(atomicExch, float, value)
