// Weighted sums of rows of a matrix, such as the combine of a token's experts.
//
// A thread has VECTOR columns of one sum, and adds its terms in their order. There are no atomics,
// so the bits are the same on every run. Parameters: INPUT, FACTOR and OUTPUT, which are dtypes.
#include "../block.cuh"
#include "../vector.cuh"

namespace twin8 {

constexpr int kInFlight = 8;  // loads

struct RowSums {
  const INPUT::Bits* x;
  const int* indices;           // each term's row of x, or null for its own number
  const FACTOR::Bits* factors;  // of each term, or null for ones
  const int* ends;              // of each sum's terms, or null if all have `terms_per_sum`
  OUTPUT::Bits* out;
  u32 rows, vectors_per_row, sums;
  int terms, terms_per_sum;

  TWIN8_DEVICE int end_of(int sum) const {
    if (!ends || sum < 0) return (sum + 1) * terms_per_sum;
    return larger(smaller(load<int>(ends + sum), terms), 0);
  }
};

TWIN8_KERNEL(kThreads) sum_rows(RowSums s) {
  const u64 thread = u64(block_index()) * kThreads + thread_index();
  const int sum = thread / s.vectors_per_row;
  const u32 vector = thread - u64(sum) * s.vectors_per_row;
  await_earlier_kernels();
  start_next_kernel();
  if (u32(sum) >= s.sums) return;

  float totals[VECTOR] = {};
  const int end = s.end_of(sum);
  TWIN8_ROLLED
  for (int first = s.end_of(sum - 1); first < end; first += kInFlight) {
    u32 rows[kInFlight];
    float factors[kInFlight];
    TWIN8_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int term = smaller(first + i, end - 1);
      rows[i] = first + i >= end ? s.rows : s.indices ? load<u32>(s.indices + term) : term;
      factors[i] = s.factors ? FACTOR::value(load<FACTOR::Bits>(s.factors + term), 0) : 1.0f;
    }
    // A term whose row does not exist is left out.
    Vector<INPUT, VECTOR> values[kInFlight] = {};
    TWIN8_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (rows[i] < s.rows) values[i] = values[i].at(s.x + (u64(rows[i]) * s.vectors_per_row + vector) * VECTOR);
    }
    TWIN8_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const float factor = rows[i] < s.rows ? factors[i] : 0.0f;
      TWIN8_UNROLL
      for (int c = 0; c < VECTOR; ++c) totals[c] = multiply_add(values[i][c], factor, totals[c]);
    }
  }
  Vector<OUTPUT, VECTOR>::of([&](int c) { return totals[c]; }).store_at(s.out + thread * VECTOR);
}

}  // namespace twin8
