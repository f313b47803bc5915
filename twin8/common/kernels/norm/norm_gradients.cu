// The backward pass of an RMSNorm or a LayerNorm. A block holds one row at a time in registers, and
// recomputes its statistics. It sums the weight's gradient over its own rows, for sum_columns.cu.
//
// Parameters: the dtypes INPUT, GRAD and WEIGHT; COLS; a thread's CHUNKS, of VECTOR elements each;
// CENTRES, for a LayerNorm; ZERO_CENTRED, if the gain is 1 + weight.
#include "../block.cuh"
#include "../vector.cuh"

namespace twin8 {

template <class Dtype>
using Chunk = Vector<Dtype, VECTOR>;

// Calls `use(n, col)` for each of this thread's chunks that lies within the row.
template <class Use>
TWIN8_DEVICE void for_each_chunk(Use use) {
  TWIN8_UNROLL
  for (int n = 0; n < CHUNKS; ++n) {
    const int col = (n * kThreads + thread_index()) * VECTOR;
    if (COLS == CHUNKS * kThreads * VECTOR || col < COLS) use(n, col);
  }
}

// The row's mean of `term(n, i)`. Each Use has its own shared memory, so that the barrier of one
// also protects the other from the next row.
template <class Use, class Term>
TWIN8_DEVICE float row_mean(Term term) {
  float sum = 0.0f;
  for_each_chunk([&](int n, int) {
    TWIN8_UNROLL
    for (int i = 0; i < VECTOR; ++i) sum += term(n, i);
  });
  return across_block<Sum, Use>(sum) * (1.0f / COLS);
}

struct ColumnSums {
  float at[CHUNKS][VECTOR] = {};

  TWIN8_DEVICE void store_at(float* partials) const {
    if (!partials) return;
    F32::Bits* own = reinterpret_cast<F32::Bits*>(partials) + i64(block_index()) * COLS;
    for_each_chunk([&](int n, int col) {
      Chunk<F32>::of([&](int i) { return at[n][i]; }).store_at(own + col);
    });
  }
};

// `through` is the gradient that reaches x by a residual connection. It and the sums may be null.
TWIN8_KERNEL(kThreads)
norm_gradients(const GRAD::Bits* grad, const INPUT::Bits* x, const WEIGHT::Bits* weight,
               const INPUT::Bits* through, INPUT::Bits* grad_x, float* weight_sums, float* bias_sums,
               i64 rows, u32 blocks, float eps) {
  await_earlier_kernels();
  start_next_kernel();
  Chunk<WEIGHT> weights[CHUNKS];
  for_each_chunk([&](int n, int col) { weights[n] = Chunk<WEIGHT>::at(weight + col); });
  ColumnSums of_weight, of_bias;

  for (i64 start = i64(block_index()) * COLS; start < rows * COLS; start += i64(blocks) * COLS) {
    Chunk<GRAD> grads[CHUNKS];
    Chunk<INPUT> xs[CHUNKS], residual[CHUNKS] = {};
    for_each_chunk([&](int n, int col) {
      xs[n] = Chunk<INPUT>::at(x + start + col);
      grads[n] = Chunk<GRAD>::at(grad + start + col);
      if (through) residual[n] = Chunk<INPUT>::at(through + start + col);
    });

    const float mean = CENTRES ? row_mean<struct Mean>([&](int n, int i) { return xs[n][i]; }) : 0;
    const auto centred = [&](int n, int i) { return CENTRES ? xs[n][i] - mean : xs[n][i]; };
    const float variance =
        row_mean<struct Variance>([&](int n, int i) { return centred(n, i) * centred(n, i); });
    const float inverse = fast_reciprocal(square_root(variance + eps));
    const auto unit = [&](int n, int i) { return centred(n, i) * inverse; };
    const auto of_unit = [&](int n, int i) {
      return grads[n][i] * (ZERO_CENTRED ? 1.0f + weights[n][i] : weights[n][i]);
    };

    // The norm removes what lies along the row itself and, if it centres, along a row of ones.
    const float along_row =
        row_mean<struct AlongRow>([&](int n, int i) { return of_unit(n, i) * unit(n, i); });
    const float along_ones = CENTRES ? row_mean<struct AlongOnes>(of_unit) : 0;
    for_each_chunk([&](int n, int col) {
      Chunk<INPUT>::of([&](int i) {
        return (of_unit(n, i) - unit(n, i) * along_row - along_ones) * inverse + residual[n][i];
      }).store_at(grad_x + start + col);
      TWIN8_UNROLL
      for (int i = 0; i < VECTOR; ++i) {
        of_weight.at[n][i] += grads[n][i] * unit(n, i);
        if (CENTRES) of_bias.at[n][i] += grads[n][i];
      }
    });
  }
  of_weight.store_at(weight_sums);
  if (CENTRES) of_bias.store_at(bias_sums);
}

}  // namespace twin8
