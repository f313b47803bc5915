// One row of a matrix, shared by LANES threads: part of a wave, or the whole block.
//
// Parameters: LANES; CHUNKS, the loads that a thread keeps in flight; RESIDENT if those cover the
// row, which is then read only once; EXACT if the row is aligned and made of whole chunks;
// BRANCH, the dtype of a residual branch that is added to the row first.
#pragma once

#include "../block.cuh"
#include "../vector.cuh"
#include "prologue.cuh"

namespace twin8 {

// Norms are limited by instruction throughput, and a 64-bit index takes two instructions.
#if RESIDENT
using Column = int;
#else
using Column = i64;
#endif

// A residual connection in front of a norm: sum = x + branch. All three are dense, and EXACT holds.
struct Residual {
  const void* branch;
  Element* sum;
};

class Row {
 public:
  static constexpr int kEachBlock = kThreads / LANES;

  // Rows past the last repeat it, so that every thread reaches every barrier.
  TWIN8_DEVICE Row(const Tensors& t, const Residual& residual, const View& view, u32 block)
      : t_(t), residual_(residual), view_(view), number_(i64(block) * kEachBlock + thread_index() / LANES) {
    if constexpr (RESIDENT) load_span(0);
  }

  TWIN8_DEVICE bool exists() const { return kEachBlock == 1 || number_ < view_.rows; }
  TWIN8_DEVICE i64 number() const { return exists() ? number_ : view_.rows - 1; }
  TWIN8_DEVICE Column cols() const { return view_.cols(); }
  TWIN8_DEVICE static int lane() { return thread_index() % LANES; }

  // Reduces over the row's threads. Each Use has its own shared memory, which saves a barrier.
  template <class Total, class Use>
  TWIN8_DEVICE static float total(float value) {
    if constexpr (LANES <= kWave) return across_lanes<Total, LANES>(value);
    return across_block<Total, Use>(value);
  }

  // A sum over the row, where `add(x, sum)` adds the term for x.
  template <class Use, class Add>
  TWIN8_DEVICE float sum(Add add) {
    float sum = 0.0f;
    for_each_chunk([&](int n, Column col) {
      const Values x = values_of(chunks_.of[0][n]);
      float of_chunk = 0.0f;
      TWIN8_UNROLL
      for (int c = 0; c < kChunkElements; ++c) {
        of_chunk = EXACT || col + c < cols() ? add(x.at[c], of_chunk) : of_chunk;
      }
      sum += col < cols() ? of_chunk : 0.0f;
    });
    return total<Sum, Use>(sum);
  }

  // Prefetches the row that a later block will read, to keep memory busy while this block computes.
  TWIN8_DEVICE void prefetch(int rows_ahead) const {
    const i64 row = number_ + rows_ahead;
    if (!EXACT || rows_ahead == 0 || lane() != 0 || u64(row) >= u64(view_.rows)) return;
    TWIN8_UNROLL
    for (int i = 0; i < Prologue::kOperands; ++i) {
      const Element* data = Prologue::operand(i, t_, &view_).data;
      prefetch_bytes(view_.row_start(data, row), cols() * sizeof(Element));
    }
  }

 private:
  template <bool>
  friend class RowResults;

  TWIN8_DEVICE Values result(int n, Column col, const RowStatistics& statistics) const {
    return chunks_.values(n, 0, statistics, Prologue::ColumnTerms(t_, loaded_from(col), cols()));
  }

  static constexpr int kSpan = LANES * CHUNKS * kChunkElements;

  TWIN8_DEVICE static int col_in_span(int n) { return (n * LANES + lane()) * kChunkElements; }

  TWIN8_DEVICE Column loaded_from(Column col) const {
    return EXACT ? smaller(col, cols() - kChunkElements) : col;
  }

  TWIN8_DEVICE void load_span(Column first) {
    i64 row[CHUNKS], col[CHUNKS];
    TWIN8_UNROLL
    for (int n = 0; n < CHUNKS; ++n) {
      row[n] = number();
      col[n] = loaded_from(first + col_in_span(n));
    }
    TWIN8_UNROLL
    for (int i = 0; i < Prologue::kOperands; ++i) {
      const Element* data = Prologue::operand(i, t_, &view_).data;
      if constexpr (EXACT) {
        view_.load_aligned(chunks_.of[i], data, row, col);
      } else {
        const bool whole = col[CHUNKS - 1] + kChunkElements <= cols();
        view_.load_chunks(chunks_.of[i], data, row, col, whole);
      }
    }
#if defined(BRANCH)
    add_branch<BRANCH>(col);
#endif
  }

  // The norm is of the rounded sum, which is what later passes read.
  template <class Dtype>
  TWIN8_DEVICE void add_branch(const i64 (&col)[CHUNKS]) {
    using Branch = Vector<Dtype, kChunkElements>;
    const i64 start = number() * view_.cols();
    const auto* of_row = static_cast<const typename Dtype::Bits*>(residual_.branch) + start;
    Branch branch[CHUNKS];
    TWIN8_UNROLL
    for (int n = 0; n < CHUNKS; ++n) branch[n] = Branch::at(of_row + col[n]);
    TWIN8_UNROLL
    for (int n = 0; n < CHUNKS; ++n) {
      const Values x = values_of(chunks_.of[0][n]);
      chunks_.of[0][n] = packed<INPUT, kChunkElements>([&](int c) { return x.at[c] + branch[n][c]; });
      store(residual_.sum + start + col[n], chunks_.of[0][n]);
    }
  }

  template <class Use>
  TWIN8_DEVICE void for_each_chunk(Use use) {
    for (Column first = 0; first < (RESIDENT ? 1 : cols()); first += kSpan) {
      if constexpr (!RESIDENT) load_span(first);
      TWIN8_UNROLL
      for (int n = 0; n < CHUNKS; ++n) use(n, first + col_in_span(n));
    }
  }

  const Tensors& t_;
  const Residual& residual_;
  const View& view_;
  i64 number_;
  OperandChunks<CHUNKS> chunks_;
};

// The prologue's results for a row. Past the row's end they are repeats.
template <bool kWorthHolding>
class RowResults {
 public:
  TWIN8_DEVICE RowResults(Row& row, const RowStatistics& statistics)
      : row_(row), statistics_(statistics) {
    if constexpr (kHeld) {
      row.for_each_chunk([&](int n, Column col) { held_[n] = row.result(n, col, statistics); });
    }
  }

  // Calls `use(values, col)` for each of this thread's chunks.
  template <class Use>
  TWIN8_DEVICE void for_each(Use use) {
    row_.for_each_chunk(
        [&](int n, Column col) { use(kHeld ? held_[n] : row_.result(n, col, statistics_), col); });
  }

 private:
  static constexpr bool kHeld = kWorthHolding && RESIDENT && CHUNKS * kChunkElements <= 32;

  Row& row_;
  RowStatistics statistics_;
  Values held_[CHUNKS];
};

}  // namespace twin8
