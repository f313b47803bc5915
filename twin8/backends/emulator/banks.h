// Counts the cycles that a launch's accesses to shared memory would take, bank conflicts included.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

namespace twin8::host {

// Of reads and then of writes: the cycles, and those that it would take without a conflict.
using BankCycles = std::array<std::uint64_t, 4>;

// Stands for the place of a call, and of each call that led to it since the frame `outermost`.
// The nearest alone will not do, because the compiler need not inline `load` or a lambda.
inline std::uint64_t call_site(const void* frame, const void* outermost) {
  struct Frame {
    const Frame* caller;
    std::uintptr_t return_address;
  };
  std::uint64_t site = 0;
  for (auto* at = static_cast<const Frame*>(frame); at < outermost; at = at->caller) {
    site = (site ^ at->return_address) * 0x9E3779B97F4A7C15;
    if (at->caller <= at) break;
  }
  return site;
}

// Lanes run one after another. A wave's instruction is made of each lane's nth access from one
// call site since the wave last met, so a lane that skips an access does not shift its later ones.
class BankCounter {
 public:
  explicit BankCounter(bool pairs_lanes) : pairs_lanes_(pairs_lanes) {}

  void record(std::uint64_t site, unsigned lane, std::uintptr_t address, unsigned bytes, bool is_write) {
    for (unsigned at = 0; at < bytes; at += kWidest) {
      const unsigned width = std::min(bytes - at, kWidest);
      Site& calls = sites_[{site, width, is_write}];
      const unsigned nth = calls.made_by[lane]++;
      if (nth == calls.instructions.size()) calls.instructions.emplace_back();
      const unsigned phase = phase_of(lane, width, is_write);
      const std::uintptr_t first = address + at;
      for (auto word = first / kBankBytes; word * kBankBytes < first + width; ++word) {
        calls.instructions[nth].push_back({phase, word % kBanks, word});
      }
    }
  }

  // The running wave has met, at a barrier, a wave operation or its end.
  void end_of_run() {
    for (auto& [key, calls] : sites_) {
      for (Instruction& words : calls.instructions) add(words, std::get<bool>(key));
    }
    sites_.clear();
  }

  BankCycles cycles() const { return cycles_; }

 private:
  static constexpr unsigned kBanks = 32, kBankBytes = 4, kWidest = 16, kMostLanes = 64, kMostPhases = 8;

  using Instruction = std::vector<std::tuple<unsigned, unsigned, std::uintptr_t>>;  // phase, bank, word
  struct Site {
    unsigned made_by[kMostLanes] = {};
    std::vector<Instruction> instructions;
  };

  // A phase moves 128 bytes for consecutive lanes. Only gfx942's 16-byte reads differ: they pair
  // lanes 0-3 with 20-23, 4-7 with 16-19, 8-11 with 28-31 and 12-15 with 24-27, and again at +32.
  unsigned phase_of(unsigned lane, unsigned bytes, bool is_write) const {
    if (bytes <= 4) return lane / 32;
    if (bytes <= 8) return lane / 16;
    if (is_write || !pairs_lanes_) return lane / 8;
    return lane / 32 * 4 + ((lane / 4 % 4) ^ (lane / 16 % 2));
  }

  // A phase takes a cycle for each different word in its busiest bank.
  void add(Instruction& words, bool is_write) {
    std::sort(words.begin(), words.end());
    words.erase(std::unique(words.begin(), words.end()), words.end());
    unsigned in_bank[kMostPhases][kBanks] = {}, busiest[kMostPhases] = {};
    for (const auto& [phase, bank, word] : words) {
      busiest[phase] = std::max(busiest[phase], ++in_bank[phase][bank]);
    }
    for (const unsigned cycles : busiest) {
      cycles_[2 * is_write] += cycles;
      cycles_[2 * is_write + 1] += cycles > 0;
    }
  }

  bool pairs_lanes_;
  std::map<std::tuple<std::uint64_t, unsigned, bool>, Site> sites_;  // by site, bytes and direction
  BankCycles cycles_ = {};
};

}  // namespace twin8::host
