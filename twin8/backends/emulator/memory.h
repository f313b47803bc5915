// The memory that a launch may touch: its tensors, and the running block's shared objects.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "../../common/platform/host/machine.h"

namespace twin8::host {

using Range = std::pair<std::uintptr_t, std::uintptr_t>;  // first byte, and one past the last

inline bool holds(const Range& range, std::uintptr_t address, std::size_t bytes) {
  return range.first <= address && address < range.second && bytes <= range.second - address;
}

// The other threads that an access conflicts with, or -1.
struct Race {
  int thread = -1;
  int earlier_writer = -1;  // for a store, which is harmless if it stores the same value
};

class SharedObject {
 public:
  // A user's kernel brings its own memory.
  SharedObject(const void* key, unsigned bytes, void* memory = nullptr)
      : key(key), bytes(bytes), blocks_(memory ? 0 : bytes / sizeof(Aligned) + 2),
        data_(memory ? memory : blocks_.data()), uses_(bytes) {
    poison();
  }

  const void* key;
  unsigned bytes;

  void* data() { return data_; }

  Range range() const {
    const auto first = reinterpret_cast<std::uintptr_t>(data_);
    return {first, first + bytes};
  }

  // All ones are a NaN as a float, and win every maximum of magnitudes.
  void poison() { std::memset(data(), 0xFF, bytes); }

  // An epoch lasts from barrier to barrier.
  Race record(unsigned offset, unsigned count, int thread, std::uint64_t epoch, Access access) {
    Race race;
    for (unsigned at = offset; at < offset + count; ++at) {
      Use& use = uses_[at];
      if (use.epoch != epoch) use = {epoch};
      for (const Access earlier : {Access::kLoad, Access::kStore, Access::kAtomic}) {
        const int other = use.by[int(earlier)].other_than(thread);
        if (other < 0) continue;
        if (earlier != access) race.thread = other;
        else if (access == Access::kStore) race.earlier_writer = other;
      }
      use.by[int(access)].add(thread);
    }
    return race;
  }

 private:
  struct alignas(128) Aligned {
    char bytes[128];
  };
  // The first and the latest. Of two, at least one is not the thread that comes next.
  struct Threads {
    short first = -1, latest = -1;

    int other_than(int thread) const { return first != thread ? first : latest; }
    void add(int thread) {
      if (first != thread) (first < 0 ? first : latest) = thread;
    }
  };
  struct Use {
    std::uint64_t epoch = 0;
    Threads by[3];  // for each kind of access
  };

  std::vector<Aligned> blocks_;
  void* data_;
  std::vector<Use> uses_;
};

}  // namespace twin8::host
