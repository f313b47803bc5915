// out = (softmax(logits) - one_hot(target)) * grad / divisor, from what cross_entropy.cu saved.
// Parameter: INPUT.
#include "logits.cuh"

namespace twin8 {

struct Gradient {
  template <int N>
  TWIN8_DEVICE void write(const Vector<INPUT, N>& x, int column) const {
    const int at = target - column;
    const auto real = [&](int i) {
      return multiply_add(exp_below(peak, x[i]), scale_over_total, i == at ? -scale : 0.0f);
    };
    Vector<INPUT, N>::of(real).store_at(out + column);
  }

  Bits* out;  // the row
  int target;
  float peak, scale, scale_over_total;
};

TWIN8_DEVICE void clear_row(Bits* out, const Row& row) {
  for (int vector = thread_index(); vector < row.vectors; vector += kThreads) {
    store(out + row.column_of(vector), Words<4>{});
  }
  if (row.has_edge) store<Bits>(out + row.edge, 0);
}

TWIN8_KERNEL(kThreads) cross_entropy_gradient(const Bits* logits, const float* softmaxes,
                                              const int* targets, const float* divisor,
                                              const float* grad, Bits* out, int cols) {
  const i64 index = block_index();
  const Row row(cols);
  out += row.start;
  await_earlier_kernels();
  start_next_kernel();

  const int target = load<int>(targets + index);
  // Not a product with zero: if every row is ignored, the scale is infinite.
  if (target < 0) return clear_row(out, row);

  const float peak = load<float>(softmaxes + 2 * index);
  const float total = load<float>(softmaxes + 2 * index + 1);
  const float scale = load<float>(grad) / load<float>(divisor);
  const Gradient gradient = {out, target, peak, scale, scale / total};

  for (int first = thread_index(); first < row.vectors; first += kVectorsPerStep) {
    Logits x[kInFlight];
    row.read(logits, first, x);
    TWIN8_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      const int vector = first + k * kThreads;
      if (vector < row.vectors) gradient.write(x[k], row.column_of(vector));
    }
  }
  if (row.has_edge) gradient.write(Logit::at(logits + row.start + row.edge), row.edge);
}

}  // namespace twin8
