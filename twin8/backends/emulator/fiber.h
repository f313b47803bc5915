// A function on a stack of its own, which can pause and be resumed.
#pragma once

// The fortified longjmp refuses to change stacks.
#undef _FORTIFY_SOURCE

#include <setjmp.h>
#include <ucontext.h>

#include <functional>
#include <memory>

namespace twin8::host {

// A ucontext starts the fiber. Later switches are jumps, which spare a system call each.
class Fiber {
 public:
  explicit Fiber(std::function<void()> never_returns)
      : body_(std::move(never_returns)), stack_(new char[kStackBytes]) {}

  __attribute__((noinline)) void resume() {
    if (_setjmp(outside_)) return;
    if (started_) _longjmp(inside_, 1);
    started_ = true;
    starting_ = this;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stack_.get();
    context.uc_stack.ss_size = kStackBytes;
    context.uc_link = nullptr;
    makecontext(&context, [] { starting_->body_(); }, 0);
    setcontext(&context);
  }

  __attribute__((noinline)) void pause() {
    if (!_setjmp(inside_)) _longjmp(outside_, 1);
  }

  const char* stack() const { return stack_.get(); }

  // Half may be in use when a function is called, whose own frame has at most 128 KiB. Pages that
  // stay untouched cost nothing.
  static constexpr unsigned kStackBytes = 384 * 1024;

 private:
  static inline thread_local Fiber* starting_;

  std::function<void()> body_;
  std::unique_ptr<char[]> stack_;
  bool started_ = false;
  jmp_buf inside_, outside_;
};

}  // namespace twin8::host
