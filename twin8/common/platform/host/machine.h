// What a kernel compiled for the host asks of the executor that runs it.
#pragma once

namespace twin8::host {

// Raised with any change to this file, so that an executor built before it is not used.
constexpr int kMachineVersion = 1;

class Machine {
 public:
  unsigned thread = 0, block = 0;
  const char* barrier_file = "";
  int barrier_line = 0;

  virtual void barrier() = 0;
  // Waits for the whole wave, then gives every lane's `bytes` bytes, in lane order.
  virtual const void* exchange(const void* value, unsigned bytes) = 0;
  // The block's shared object that `key` stands for.
  virtual void* shared(const void* key, unsigned bytes) = 0;
  // Ends the launch with an error unless the access is aligned, in bounds and free of races.
  virtual void check_access(const void* address, unsigned bytes, bool is_write) = 0;

 protected:
  ~Machine() = default;
};

struct Kernel {
  void (*run)(Machine* machine, const char* arguments);
  unsigned argument_bytes;
};

}  // namespace twin8::host
