#include "executor.h"

#include <deque>
#include <string>

namespace twin8::host {
namespace {

using std::to_string;

enum class State { kReady, kAtExchange, kAtBarrier, kDone };

struct Thread {
  explicit Thread(std::function<void()> body) : fiber(std::move(body)) {}

  Fiber fiber;
  State state = State::kReady;
  const char* barrier_file = "";
  int barrier_line = 0;
  const void* offered = nullptr;
  unsigned offered_bytes = 0;

  bool waits_with(const Thread& other) const {
    if (state != other.state) return false;
    if (state == State::kAtExchange) return offered_bytes == other.offered_bytes;
    return state != State::kAtBarrier || (barrier_line == other.barrier_line &&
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
  explicit Executor(const Launch& launch) : launch_(launch) {
    for (unsigned i = 0; i < launch.threads; ++i) {
      threads_.emplace_back([this] {
        for (;;) {
          launch_.kernel->run(this, launch_.arguments);
          wait(State::kDone);
        }
      });
    }
  }

  void run() {
    for (unsigned i = 0; i < launch_.blocks; ++i) {
      block = in_order(i, launch_.blocks);
      for (SharedObject& object : shared_) object.poison();
      do run_to_barrier();
      while (threads_[0].state != State::kDone);
    }
  }

  void barrier() override {
    threads_[thread].barrier_file = barrier_file;
    threads_[thread].barrier_line = barrier_line;
    wait(State::kAtBarrier);
  }

  const void* exchange(const void* value, unsigned bytes) override {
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
    const auto access = [&] { return to_string(bytes) + (is_write ? "-byte store" : "-byte load"); };
    if (address % bytes != 0) fail("misaligned " + access());
    for (SharedObject& object : shared_) {
      if (!holds(object.range(), address, bytes)) continue;
      const int other = object.record(address - object.range().first, bytes, thread, epoch_, is_write);
      if (other >= 0) fail(access() + " in shared memory races with thread " + to_string(other));
      return;
    }
    for (const Range& buffer : launch_.buffers) {
      if (holds(buffer, address, bytes)) return;
    }
    fail("out-of-bounds " + access());
  }

 private:
  unsigned in_order(unsigned i, unsigned count) const { return launch_.reverse ? count - 1 - i : i; }

  void wait(State state) {
    threads_[thread].state = state;
    threads_[thread].fiber.pause();
  }

  // An exception cannot cross from a fiber's stack, so the fiber stops for good and run_wave throws.
  void fail(const std::string& what) {
    error_ = "block " + to_string(block) + ", thread " + to_string(thread) + ": " + what;
    wait(State::kDone);
  }

  // Each wave runs as far ahead as it may: the order that hides a missing barrier least.
  void run_to_barrier() {
    ++epoch_;
    const unsigned waves = launch_.threads / launch_.wave;
    for (unsigned i = 0; i < waves; ++i) run_wave(in_order(i, waves) * launch_.wave);
    require_agreement(0, launch_.threads);
  }

  void run_wave(unsigned first) {
    for (;;) {
      for (unsigned i = 0; i < launch_.wave; ++i) {
        thread = first + in_order(i, launch_.wave);
        threads_[thread].fiber.resume();
        if (!error_.empty()) throw std::runtime_error(error_);
      }
      require_agreement(first, launch_.wave);
      if (threads_[first].state != State::kAtExchange) return;
      const unsigned bytes = threads_[first].offered_bytes;
      exchanged_.resize(bytes * launch_.wave);
      for (unsigned lane = 0; lane < launch_.wave; ++lane) {
        std::memcpy(&exchanged_[lane * bytes], threads_[first + lane].offered, bytes);
      }
    }
  }

  void require_agreement(unsigned first, unsigned count) const {
    for (unsigned other = first + 1; other < first + count; ++other) {
      if (threads_[other].waits_with(threads_[first])) continue;
      throw std::runtime_error("block " + to_string(block) + ": divergent barrier: thread " +
                               to_string(first) + " " + threads_[first].whereabouts() +
                               ", but thread " + to_string(other) + " " +
                               threads_[other].whereabouts());
    }
  }

  const Launch& launch_;
  std::deque<Thread> threads_;  // a deque never moves them
  std::deque<SharedObject> shared_;
  std::vector<char> exchanged_;
  std::uint64_t epoch_ = 0;
  std::string error_;
};

}  // namespace

void execute(const Launch& launch) {
  if (launch.argument_bytes != launch.kernel->argument_bytes) {
    throw std::runtime_error("the kernel takes " + to_string(launch.kernel->argument_bytes) +
                             " bytes of arguments, but got " + to_string(launch.argument_bytes));
  }
  if (launch.threads == 0 || launch.threads > 1024 || launch.threads % launch.wave != 0) {
    throw std::runtime_error("a block must be whole waves, and at most 1024 threads");
  }
  Executor(launch).run();
}

}  // namespace twin8::host
