// Calls a kernel with packed arguments. Their offsets come from the kernel's own signature, so a
// plan that packs anything else is found out.
#pragma once

namespace twin8::host {

template <class T>
constexpr unsigned place_argument(unsigned& end) {
  const unsigned offset = (end + alignof(T) - 1) / alignof(T) * alignof(T);
  end = offset + sizeof(T);
  return offset;
}

template <auto kKernel>
struct Entry;

template <class... Params, void (*kKernel)(Params...)>
struct Entry<kKernel> {
  static constexpr unsigned argument_bytes() {
    unsigned end = 0;
    (place_argument<Params>(end), ...);
    return end;
  }

  // A user's kernel is instrumented, and these accesses are not its own.
  __attribute__((no_sanitize("thread"))) static void run(Machine* running, const char* arguments) {
    struct Call {
      Call(Params... params) { kKernel(params...); }
    };
    machine = running;
    unsigned end = 0;
    // Braces evaluate their operands in order, which a function call does not promise.
    Call{*reinterpret_cast<const Params*>(arguments + place_argument<Params>(end))...};
  }
};

}  // namespace twin8::host

#define TWIN8_EXPORT_KERNEL(name)                                                       \
  extern "C" __attribute__((visibility("default"))) const twin8::host::Kernel twin8_kernel = { \
      twin8::host::Entry<name>::run, twin8::host::Entry<name>::argument_bytes()};
