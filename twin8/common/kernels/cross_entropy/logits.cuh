// What both passes of the cross-entropy share. A block takes one row of logits. Parameter: INPUT.
#pragma once

#include "../block.cuh"
#include "../vector.cuh"

namespace twin8 {

using Bits = INPUT::Bits;
constexpr int kWidth = 16 / sizeof(Bits);
using Logits = Vector<INPUT, kWidth>;
using Logit = Vector<INPUT, 1>;

constexpr int kInFlight = 4;  // loads that a thread issues before it uses the first
constexpr int kVectorsPerStep = kInFlight * kThreads;

// Subtracts first: a fused multiply-add would not give exactly 1 at the peak.
TWIN8_DEVICE float exp_below(float peak, float value) {
  return fast_exp2((value - peak) * kLog2E);
}

// A row is a body of vectors that starts on a cache line, so that an odd width costs no bandwidth,
// and the few elements at its edges, one for each thread. The matrix is dense and 16-byte aligned.
struct Row {
  static constexpr int kLine = 128 / sizeof(Bits);
  static_assert(kLine + kWidth <= kThreads);

  TWIN8_DEVICE explicit Row(int cols) : start(i64(block_index()) * cols) {
    head = smaller(int(-start & (kLine - 1)), cols);
    vectors = (cols - head) / kWidth;
    const int thread = thread_index();
    edge = thread < head ? thread : thread + vectors * kWidth;
    has_edge = edge < cols;
  }

  TWIN8_DEVICE int column_of(int vector) const { return head + vector * kWidth; }

  // Every kThreads'th vector from `first`. Past the body's end it gives -Inf, which has no weight.
  TWIN8_DEVICE void read(const Bits* logits, int first, Logits (&into)[kInFlight]) const {
    const Logits padding = Logits::of([](int) { return minus_infinity(); });
    TWIN8_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      const int vector = first + k * kThreads;
      into[k] = padding;
      if (vector < vectors) into[k] = Logits::at(logits + start + column_of(vector));
    }
  }

  i64 start;  // in the matrix
  int head, vectors;
  int edge;  // this thread's column
  bool has_edge;
};

}  // namespace twin8
