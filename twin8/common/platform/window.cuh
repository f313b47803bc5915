// A range of global memory, outside which a load touches nothing new and gives some useless value. A
// mainloop then needs no branch for a tile's missing rows, or for steps prefetched past its end.
//
// On AMD these are buffer loads: the hardware checks the range, and moving the window costs only
// scalar instructions. Their offsets have 32 bits, so FAR_ROWS selects plain pointers instead.
#pragma once

#include "platform.cuh"

namespace twin8 {

#if FAR_ROWS
using Offset = u64;
#else
using Offset = u32;
#endif

// No window is larger, so this offset lies outside them all.
constexpr Offset kOutside = Offset(1) << (8 * sizeof(Offset) - 1);

enum class Reuse { kLikely, kNone };  // with kNone, a 16-byte load is non-temporal

#if defined(TWIN8_AMD) && !FAR_ROWS

typedef int BufferWords __attribute__((vector_size(16)));

#if !defined(TWIN8_HOST)
// LLVM's intrinsics, by their names: the clang of ROCm 6 has no builtins for them.
#define TWIN8_BUFFER_LOAD(Type, name, suffix)                                         \
  __attribute__((device)) Type name(BufferWords descriptor, int offset, int, int policy) \
      __asm("llvm.amdgcn.raw.buffer.load." suffix)
TWIN8_BUFFER_LOAD(u8, buffer_load_ubyte, "i8");
TWIN8_BUFFER_LOAD(u32, buffer_load_dword, "i32");
TWIN8_BUFFER_LOAD(Native<2>::Vector, buffer_load_dwordx2, "v2i32");
TWIN8_BUFFER_LOAD(BufferWords, buffer_load_dwordx4, "v4i32");
#undef TWIN8_BUFFER_LOAD
#endif

class Window {
 public:
  // All lanes must give the same range. Its first bytes must be readable even if it is empty.
  TWIN8_DEVICE Window(const void* first, Offset bytes)
      : descriptor_{scalar(u64(first)), scalar(u64(first) >> 32), scalar(bytes), kRawBuffer} {}

  template <class T, Reuse kReuse = Reuse::kLikely>
  TWIN8_DEVICE T at(Offset offset) const {
    if constexpr (sizeof(T) == 1) {
      return __builtin_bit_cast(T, buffer_load_ubyte(descriptor_, offset, 0, 0));
    } else if constexpr (sizeof(T) == 4) {
      return __builtin_bit_cast(T, buffer_load_dword(descriptor_, offset, 0, 0));
    } else if constexpr (sizeof(T) == 8) {
      return __builtin_bit_cast(T, buffer_load_dwordx2(descriptor_, offset, 0, 0));
    } else {
      constexpr int kPolicy = kReuse == Reuse::kNone ? kNonTemporal : 0;
      return __builtin_bit_cast(T, buffer_load_dwordx4(descriptor_, offset, 0, kPolicy));
    }
  }

  // For the edge of K, where what is missing must be zero.
  template <Reuse kReuse = Reuse::kLikely>
  TWIN8_DEVICE Words<4> piece_or_zero(bool exists, Offset offset) const {
    return at<Words<4>, kReuse>(exists ? offset : kOutside);
  }

 private:
  static constexpr int kRawBuffer = 4 << 15;  // DATA_FORMAT is 32 bits; with 0, nothing is bound
  static constexpr int kNonTemporal = 2;

  // Were a word in a vector register, the compiler would wrap each load in a loop over the lanes.
  TWIN8_DEVICE static int scalar(u32 word) { return uniform(word); }

  BufferWords descriptor_;
};

#else

class Window {
 public:
  TWIN8_DEVICE Window(const void* first, Offset bytes)
      : first_(static_cast<const u8*>(first)), bytes_(bytes) {}

  template <class T, Reuse kReuse = Reuse::kLikely>
  TWIN8_DEVICE T at(Offset offset) const {
    // A predicated load may be followed by a move, which waits for it.
    const u8* address = first_ + (offset < bytes_ ? offset : 0);
    if constexpr (sizeof(T) == 16) {
      return __builtin_bit_cast(T, load_ahead<kReuse == Reuse::kNone>(address));
    } else {
      return load<T>(address);
    }
  }

  template <Reuse kReuse = Reuse::kLikely>
  TWIN8_DEVICE Words<4> piece_or_zero(bool exists, Offset offset) const {
    return exists ? at<Words<4>, kReuse>(offset) : Words<4>{};
  }

 private:
  const u8* first_;
  Offset bytes_;
};

#endif

}  // namespace twin8
