// Accesses to shared memory, at byte offsets that the test gives. A negative one is skipped.
#include "../../../twin8/common/platform/platform.cuh"

namespace twin8 {

struct Bytes {
  u8 at[32 * 1024];
};

// Not inlined, so that only its callers tell two accesses apart.
template <class T>
__attribute__((noinline)) void access(int offset, bool is_write) {
  if (offset < 0) return;
  if (is_write) store(shared<Bytes>().at + offset, T{});
  else load<T>(shared<Bytes>().at + offset);
}

TWIN8_DEVICE void access(int bytes, int offset, bool is_write) {
  if (bytes == 1) access<u8>(offset, is_write);
  if (bytes == 4) access<u32>(offset, is_write);
  if (bytes == 8) access<Words<2>>(offset, is_write);
  if (bytes == 16) access<Words<4>>(offset, is_write);
  if (bytes == 32) access<Words<8>>(offset, is_write);
}

// `offsets` has a row for the access before the loop, and one for each turn.
TWIN8_KERNEL(128) bank_probe(const int* offsets, int bytes, int is_write, int turns, int meets) {
  const auto offset = [&](int row) { return load<int>(offsets + row * 128 + thread_index()); };
  access(bytes, offset(0), is_write);
  for (int turn = 1; turn <= turns; ++turn) {
    access(bytes, offset(turn), is_write);
    if (meets) wave_max(0);
  }
}

}  // namespace twin8
