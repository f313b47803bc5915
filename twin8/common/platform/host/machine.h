// What a kernel compiled for the host asks of the executor that runs it.
#pragma once

namespace twin8::host {

// Raised with any change to this file or to module.cpp, so that an older executor is not used.
constexpr int kMachineVersion = 3;

struct Dim3 {
  unsigned x, y, z;
};

enum class Access { kLoad, kStore, kAtomic };

class Machine {
 public:
  unsigned thread = 0;  // in its block, counted with x fastest
  Dim3 thread_index{}, block_index{}, block_size{}, grid_size{};
  const char* barrier_file = "";
  int barrier_line = 0, barrier_number = 0;
  unsigned long site = 0;  // in a user's kernel, the offset of the instruction being checked

  virtual void barrier() = 0;
  // Waits for the whole wave, then gives every lane's `bytes` bytes, in lane order.
  virtual const void* exchange(const void* value, unsigned bytes) = 0;
  // The block's shared object that `key` stands for.
  virtual void* shared(const void* key, unsigned bytes) = 0;
  // Ends the launch with an error unless the access is aligned, in bounds and free of races.
  virtual void check_access(const void* address, unsigned bytes, bool is_write) = 0;
  // The same but for alignment, before an access by a user's kernel, which may be to its stack.
  virtual void check_plain_access(const void* address, unsigned long bytes, Access access) = 0;
  // Ends the launch with an error if the thread has used up its stack.
  virtual void check_stack() = 0;
  // Ends the launch with this error. It never returns.
  virtual void stop(const char* what) = 0;

 protected:
  ~Machine() = default;
};

struct Kernel {
  void (*run)(Machine* machine, const char* arguments);
  unsigned argument_bytes;
};

// A user's kernel also has this. It gives the dynamic shared memory of the calling host thread.
using Attach = char* (*)(Machine* machine);

}  // namespace twin8::host
