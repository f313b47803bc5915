// Linked into each user's kernel. Such a kernel uses plain pointers, so the compiler's sanitizers
// instrument it, and these functions take the place of the sanitizers' own libraries.
#include "../../common/platform/host/machine.h"

using namespace twin8::host;
using Size = unsigned long;

extern "C" {
// The linker's bounds of this library.
__attribute__((visibility("hidden"))) extern const char __ehdr_start[], _end[];
void* __real_memmove(void* to, const void* from, Size bytes);
void* __real_memset(void* to, int byte, Size bytes);

// instrumented.py makes every `extern __shared__` array an alias of this.
alignas(1 << 17) __thread char twin8_dynamic_shared[1 << 18];
}

namespace twin8::host {
__thread Machine* machine;
}

namespace {

Machine* at(const void* caller) {
  machine->site = static_cast<const char*>(caller) - 1 - __ehdr_start;
  return machine;
}

void check(const void* caller, const void* address, Size bytes, Access access) {
  // Constants, and variables that are __device__ or __constant__.
  const char* first = static_cast<const char*>(address);
  const bool is_static = __ehdr_start <= first && first < _end && bytes <= Size(_end - first);
  if (machine && bytes && !is_static) at(caller)->check_plain_access(address, bytes, access);
}

}  // namespace

#define CALLER __builtin_return_address(0)
#define HOOK(name, bytes, access) \
  void __tsan_##name(void* address) { check(CALLER, address, bytes, Access::access); }
#define HOOKS(bytes)                                                           \
  HOOK(read##bytes, bytes, kLoad) HOOK(unaligned_read##bytes, bytes, kLoad)    \
  HOOK(write##bytes, bytes, kStore) HOOK(unaligned_write##bytes, bytes, kStore)
#define FAULT(name, what) \
  void __ubsan_handle_##name() { at(CALLER)->stop(what); }

extern "C" {

__attribute__((visibility("default"))) char* twin8_attach(Machine* running) {
  machine = running;
  return twin8_dynamic_shared;
}

Dim3 twin8_thread_index() { return machine->thread_index; }
Dim3 twin8_block_index() { return machine->block_index; }
Dim3 twin8_block_size() { return machine->block_size; }
Dim3 twin8_grid_size() { return machine->grid_size; }

void twin8_barrier(const char* file, int line, int number) {
  machine->barrier_file = file;
  machine->barrier_line = line;
  machine->barrier_number = number;
  machine->barrier();
}

unsigned twin8_shuffle_xor(unsigned word, int mask) {
  const auto* of_lane = static_cast<const unsigned*>(at(CALLER)->exchange(&word, sizeof(word)));
  return of_lane[(machine->thread ^ mask) % TWIN8_WAVE];
}

void twin8_check_atomic(void* address, unsigned bytes) {
  if (Size(address) % bytes != 0) at(CALLER)->stop("misaligned atomic");
  check(CALLER, address, bytes, Access::kAtomic);
}

HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
HOOK(vptr_read, 8, kLoad) HOOK(vptr_update, 8, kStore)
void __tsan_read_range(void* address, Size bytes) { check(CALLER, address, bytes, Access::kLoad); }
void __tsan_write_range(void* address, Size bytes) { check(CALLER, address, bytes, Access::kStore); }
void __tsan_init() {}
void __tsan_func_exit() {}
void __tsan_func_entry(void*) {
  if (machine) at(CALLER)->check_stack();
}

void* __wrap_memmove(void* to, const void* from, Size bytes) {
  check(CALLER, from, bytes, Access::kLoad);
  check(CALLER, to, bytes, Access::kStore);
  return __real_memmove(to, from, bytes);
}

void* __wrap_memset(void* to, int byte, Size bytes) {
  check(CALLER, to, bytes, Access::kStore);
  return __real_memset(to, byte, bytes);
}

void* __wrap_memcpy(void*, const void*, Size) __attribute__((alias("__wrap_memmove")));
void* __tsan_memcpy(void*, const void*, Size) __attribute__((alias("__wrap_memmove")));
void* __tsan_memmove(void*, const void*, Size) __attribute__((alias("__wrap_memmove")));
void* __tsan_memset(void*, int, Size) __attribute__((alias("__wrap_memset")));

FAULT(out_of_bounds, "out-of-bounds index into an array")
FAULT(type_mismatch_v1, "misaligned access")
FAULT(divrem_overflow, "integer division by zero, or one that overflows")
FAULT(missing_return, "a function ends without returning its value")
FAULT(builtin_unreachable, "reached __builtin_unreachable()")

}  // extern "C"
