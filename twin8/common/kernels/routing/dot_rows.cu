// The routing weights' gradients: for each slot, its token's gradient times its expert's output.
// A wave has one slot. Parameters: COLS and VECTOR; GRAD, INPUT and OUTPUT, which are dtypes.
#include "../block.cuh"
#include "../vector.cuh"

namespace twin8 {

TWIN8_KERNEL(kThreads)
dot_rows(const GRAD::Bits* grad, const INPUT::Bits* x, const int* positions, OUTPUT::Bits* out, u32 slots,
         u32 slots_per_token, u32 rows) {
  const u32 slot = block_index() * WAVES + thread_index() / kWave, lane = thread_index() % kWave;
  await_earlier_kernels();
  start_next_kernel();
  if (slot >= slots) return;

  const u32 row = load<u32>(positions + slot);
  float sum = 0.0f;
  if (row < rows) {
#pragma unroll 8
    for (u32 col = lane * VECTOR; col < COLS; col += kWave * VECTOR) {
      const auto of_token = Vector<GRAD, VECTOR>::at(grad + u64(slot / slots_per_token) * COLS + col);
      const auto of_row = Vector<INPUT, VECTOR>::at(x + u64(row) * COLS + col);
      TWIN8_UNROLL
      for (int c = 0; c < VECTOR; ++c) sum = multiply_add(of_token[c], of_row[c], sum);
    }
  }
  sum = across_lanes<Sum, kWave>(sum);
  if (lane == 0) Vector<OUTPUT, 1>::of([&](int) { return sum; }).store_at(out + slot);
}

}  // namespace twin8
