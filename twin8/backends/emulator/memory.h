// The memory that a launch may touch: its tensors, and the running block's shared objects.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

namespace twin8::host {

using Range = std::pair<std::uintptr_t, std::uintptr_t>;  // first byte, and one past the last

inline bool holds(const Range& range, std::uintptr_t address, unsigned bytes) {
  return range.first <= address && address < range.second && bytes <= range.second - address;
}

class SharedObject {
 public:
  SharedObject(const void* key, unsigned bytes)
      : key(key), bytes(bytes), blocks_(bytes / sizeof(Aligned) + 2), uses_(bytes) {
    poison();
  }

  const void* key;
  unsigned bytes;

  void* data() { return blocks_.data(); }

  Range range() const {
    const auto first = reinterpret_cast<std::uintptr_t>(blocks_.data());
    return {first, first + bytes};
  }

  // All ones are a NaN as a float, and win every maximum of magnitudes.
  void poison() { std::memset(data(), 0xFF, bytes); }

  // Returns a thread that this access races with, or -1. An epoch lasts from barrier to barrier.
  int record(unsigned offset, unsigned count, int thread, std::uint64_t epoch, bool is_write) {
    for (unsigned at = offset; at < offset + count; ++at) {
      Use& use = uses_[at];
      if (use.epoch != epoch) use = {epoch};
      if (use.writer >= 0 && use.writer != thread) return use.writer;
      if (is_write) {
        for (int reader : use.readers) {
          if (reader >= 0 && reader != thread) return reader;
        }
        use.writer = thread;
      } else if (use.readers[0] != thread) {
        use.readers[use.readers[0] < 0 ? 0 : 1] = thread;
      }
    }
    return -1;
  }

 private:
  struct alignas(128) Aligned {
    char bytes[128];
  };
  struct Use {
    std::uint64_t epoch = 0;
    int writer = -1;
    int readers[2] = {-1, -1};  // of two, at least one is not the next writer
  };

  std::vector<Aligned> blocks_;
  std::vector<Use> uses_;
};

}  // namespace twin8::host
