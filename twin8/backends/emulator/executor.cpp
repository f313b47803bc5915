#include "executor.h"

#include <algorithm>
#include <cstdio>
#include <deque>
#include <string>

namespace twin8::host {
namespace {

using std::to_string;

enum class State { kReady, kAtExchange, kAtBarrier, kDone };

// So many accesses in a row to one address are a wait for a thread that cannot run meanwhile.
constexpr unsigned kLongestSpin = 1 << 25;

std::uint64_t volume(Dim3 size) { return std::uint64_t(size.x) * size.y * size.z; }

Dim3 index_in(Dim3 size, std::uint64_t number) {
  return {unsigned(number % size.x), unsigned(number / size.x % size.y),
          unsigned(number / size.x / size.y)};
}

std::string name_of(Dim3 index, Dim3 size) {
  if (size.y == 1 && size.z == 1) return to_string(index.x);
  return "(" + to_string(index.x) + ", " + to_string(index.y) + ", " + to_string(index.z) + ")";
}

std::string name_of(Access access, std::size_t bytes) {
  const char* const names[] = {"-byte load", "-byte store", "-byte atomic"};
  return to_string(bytes) + names[int(access)];
}

struct Thread {
  explicit Thread(std::function<void()> body) : fiber(std::move(body)) {}

  Fiber fiber;
  State state = State::kReady;
  const char* barrier_file = "";
  int barrier_line = 0, barrier_number = 0;
  Dim3 index;
  const void* outermost_frame = nullptr;
  const void* offered = nullptr;
  unsigned offered_bytes = 0;

  bool waits_with(const Thread& other) const {
    if (state != other.state) return false;
    if (state == State::kAtExchange) return offered_bytes == other.offered_bytes;
    return state != State::kAtBarrier || (barrier_line == other.barrier_line &&
                                          barrier_number == other.barrier_number &&
                                          std::strcmp(barrier_file, other.barrier_file) == 0);
  }

  std::string whereabouts() const {
    if (state == State::kDone) return "has returned";
    if (state == State::kAtExchange) return "waits for its wave";
    return std::string("waits at ") + barrier_file + ":" + to_string(barrier_line);
  }
};

class Executor final : public Machine {
 public:
  explicit Executor(const Launch& launch) : launch_(launch), banks_(launch.pairs_lanes) {
    block_size = launch.block;
    grid_size = launch.grid;
    if (launch.attach) {
      char* const origin = launch.attach(this);
      for (auto [offset, bytes] : launch.shared_arrays) {
        shared_.emplace_back(nullptr, bytes, origin + offset);
      }
    }
    for (unsigned i = 0; i < volume(block_size); ++i) {
      threads_.emplace_back([this] {
        threads_[thread].outermost_frame = __builtin_frame_address(0);
        for (;;) {
          launch_.kernel->run(this, launch_.arguments);
          wait(State::kDone);
        }
      });
      threads_.back().index = index_in(block_size, i);
    }
  }

  BankCycles run() {
    for (std::uint64_t i = 0; i < volume(grid_size); ++i) {
      block_index = index_in(grid_size, in_order(i, volume(grid_size)));
      for (SharedObject& object : shared_) object.poison();
      do run_to_barrier();
      while (threads_[0].state != State::kDone);
    }
    return banks_.cycles();
  }

  void barrier() override {
    threads_[thread].barrier_file = barrier_file;
    threads_[thread].barrier_line = barrier_line;
    threads_[thread].barrier_number = barrier_number;
    wait(State::kAtBarrier);
  }

  const void* exchange(const void* value, unsigned bytes) override {
    if (const unsigned lanes = lanes_from(thread - thread % launch_.wave); lanes < launch_.wave) {
      fail("a wave operation needs all " + to_string(launch_.wave) +
           " lanes, but the block leaves this wave " + to_string(lanes));
    }
    threads_[thread].offered = value;
    threads_[thread].offered_bytes = bytes;
    wait(State::kAtExchange);
    return exchanged_.data();
  }

  void* shared(const void* key, unsigned bytes) override {
    unsigned total = bytes;
    for (SharedObject& object : shared_) {
      if (object.key == key) return object.data();
      total += object.bytes;
    }
    if (total > launch_.shared_limit) fail("needs " + to_string(total) + " bytes of shared memory");
    return shared_.emplace_back(key, bytes).data();
  }

  void check_access(const void* pointer, unsigned bytes, bool is_write) override {
    const auto address = reinterpret_cast<std::uintptr_t>(pointer);
    const Access access = is_write ? Access::kStore : Access::kLoad;
    if (address % bytes != 0) fail("misaligned " + name_of(access, bytes));
    if (const int other = check(address, bytes, access); other >= 0) fail_race(access, bytes, other);
    if (launch_.count_banks && is_shared(address, bytes)) {
      const auto place = call_site(__builtin_frame_address(0), threads_[thread].outermost_frame);
      banks_.record(place, thread % launch_.wave, address, bytes, is_write);
    }
  }

  void check_plain_access(const void* pointer, unsigned long bytes, Access access) override {
    const auto address = reinterpret_cast<std::uintptr_t>(pointer);
    const auto stack = reinterpret_cast<std::uintptr_t>(threads_[thread].fiber.stack());
    if (holds({stack, stack + Fiber::kStackBytes}, address, bytes)) return;
    check_overwrite();
    repeats_ = address == last_address_ ? repeats_ + 1 : 0;
    last_address_ = address;
    if (repeats_ > kLongestSpin) fail("spins on one address, but the emulator runs one thread at a time");
    if (const int other = check(address, bytes, access); other >= 0) {
      const char* const first = static_cast<const char*>(pointer);
      overwrite_ = {first, {first, first + bytes}, other, site};
    }
  }

  void check_stack() override {
    const char* const frame = static_cast<const char*>(__builtin_frame_address(0));
    if (frame < threads_[thread].fiber.stack() + Fiber::kStackBytes / 2) fail("stack overflow");
  }

  void stop(const char* what) override { fail(what); }

 private:
  // A store over another thread's store. Whether it changes the value shows only afterwards.
  struct Overwrite {
    const char* address = nullptr;
    std::vector<char> before;
    int earlier_writer;
    unsigned long site;
  };

  // Gives a thread that has stored where this one is about to, or -1.
  int check(std::uintptr_t address, std::size_t bytes, Access access) {
    for (SharedObject& object : shared_) {
      if (!holds(object.range(), address, bytes)) continue;
      const Race race = object.record(address - object.range().first, bytes, thread, epoch_, access);
      if (race.thread >= 0) fail_race(access, bytes, race.thread);
      return race.earlier_writer;
    }
    for (const Range& buffer : launch_.buffers) {
      if (holds(buffer, address, bytes)) return -1;
    }
    fail("out-of-bounds " + name_of(access, bytes));
    return -1;
  }

  bool is_shared(std::uintptr_t address, std::size_t bytes) const {
    return std::any_of(shared_.begin(), shared_.end(),
                       [&](const SharedObject& object) { return holds(object.range(), address, bytes); });
  }

  void check_overwrite() {
    const char* const address = std::exchange(overwrite_.address, nullptr);
    if (!address || std::equal(overwrite_.before.begin(), overwrite_.before.end(), address)) return;
    site = overwrite_.site;
    fail_race(Access::kStore, overwrite_.before.size(), overwrite_.earlier_writer);
  }

  std::uint64_t in_order(std::uint64_t i, std::uint64_t count) const {
    return launch_.reverse ? count - 1 - i : i;
  }

  unsigned lanes_from(unsigned first) const {
    return std::min<unsigned>(launch_.wave, threads_.size() - first);
  }

  std::string block_name() const { return "block " + name_of(block_index, grid_size); }

  std::string thread_name(unsigned number) const {
    return "thread " + name_of(threads_[number].index, block_size);
  }

  void wait(State state) {
    check_overwrite();
    repeats_ = 0;
    threads_[thread].state = state;
    threads_[thread].fiber.pause();
  }

  // An exception cannot cross from a fiber's stack, so the fiber stops for good and run_wave throws.
  void fail(const std::string& what) {
    char place[24] = "";  // runtime.py turns it into a file and a line
    if (site) std::snprintf(place, sizeof(place), " @%lx", site);
    error_ = block_name() + ", " + thread_name(thread) + ": " + what + place;
    threads_[thread].fiber.pause();
  }

  void fail_race(Access access, std::size_t bytes, int other) {
    fail(name_of(access, bytes) + " in shared memory races with " + thread_name(other));
  }

  // Each wave runs as far ahead as it may: the order that hides a missing barrier least.
  void run_to_barrier() {
    ++epoch_;
    const unsigned waves = (threads_.size() + launch_.wave - 1) / launch_.wave;
    for (unsigned i = 0; i < waves; ++i) run_wave(in_order(i, waves) * launch_.wave);
    require_agreement(0, threads_.size());
  }

  void run_wave(unsigned first) {
    const unsigned lanes = lanes_from(first);
    for (;;) {
      for (unsigned i = 0; i < lanes; ++i) {
        thread = first + in_order(i, lanes);
        thread_index = threads_[thread].index;
        threads_[thread].fiber.resume();
        if (!error_.empty()) throw std::runtime_error(error_);
      }
      require_agreement(first, lanes);
      if (launch_.count_banks) banks_.end_of_run();
      if (threads_[first].state != State::kAtExchange) return;
      const unsigned bytes = threads_[first].offered_bytes;
      exchanged_.resize(bytes * lanes);
      for (unsigned lane = 0; lane < lanes; ++lane) {
        std::memcpy(&exchanged_[lane * bytes], threads_[first + lane].offered, bytes);
      }
    }
  }

  void require_agreement(unsigned first, unsigned count) const {
    for (unsigned other = first + 1; other < first + count; ++other) {
      if (threads_[other].waits_with(threads_[first])) continue;
      throw std::runtime_error(block_name() + ": divergent barrier: " + thread_name(first) + " " +
                               threads_[first].whereabouts() + ", but " + thread_name(other) + " " +
                               threads_[other].whereabouts());
    }
  }

  const Launch& launch_;
  BankCounter banks_;
  std::deque<Thread> threads_;  // a deque never moves them
  std::deque<SharedObject> shared_;
  std::vector<char> exchanged_;
  std::uint64_t epoch_ = 0;
  Overwrite overwrite_;
  std::uintptr_t last_address_ = 0;
  unsigned repeats_ = 0;
  std::string error_;
};

}  // namespace

BankCycles execute(const Launch& launch) {
  if (launch.argument_bytes != launch.kernel->argument_bytes) {
    throw std::runtime_error("the kernel takes " + to_string(launch.kernel->argument_bytes) +
                             " bytes of arguments, but got " + to_string(launch.argument_bytes));
  }
  if (volume(launch.block) == 0 || volume(launch.block) > 1024) {
    throw std::runtime_error("a block must have 1 to 1024 threads");
  }
  return Executor(launch).run();
}

}  // namespace twin8::host
