// One row of a matrix, shared by LANES threads: part of a wave, or the whole block.
//
// Parameters: LANES; CHUNKS, the loads that a thread keeps in flight; RESIDENT if those cover the
// row, which is then read only once; EXACT if the row is aligned and made of whole chunks.
#pragma once

#include "block.cuh"
#include "prologue.cuh"

namespace twin8 {

class Row {
 public:
  static constexpr int kEachBlock = kThreads / LANES;

  // Rows past the last repeat it, so that every thread reaches every barrier.
  TWIN8_DEVICE Row(const Tensors& t, const View& view, u32 block)
      : t_(t), view_(view), number_(i64(block) * kEachBlock + thread_index() / LANES) {
    if constexpr (RESIDENT) load_span(0);
  }

  TWIN8_DEVICE bool exists() const { return kEachBlock == 1 || number_ < view_.rows; }
  TWIN8_DEVICE i64 number() const { return exists() ? number_ : view_.rows - 1; }
  TWIN8_DEVICE static int lane() { return thread_index() % LANES; }

  // Over the row's threads. Each Use has shared memory of its own, which saves a barrier.
  template <class Total, class Use>
  TWIN8_DEVICE static float total(float value) {
    if constexpr (LANES <= kWave) return across_lanes<Total, LANES>(value);
    return across_block<Total, Use>(value);
  }

  // The sum of `term(x)` over the row.
  template <class Use, class Term>
  TWIN8_DEVICE float sum(Term term) {
    float sum = 0.0f;
    for_each_chunk([&](int n, i64 col) {
      const Values x = values_of(chunks_.of[0][n]);
      float of_chunk = 0.0f;
      TWIN8_UNROLL
      for (int c = 0; c < kChunkElements; ++c) {
        of_chunk += EXACT || col + c < view_.cols() ? term(x.at[c]) : 0.0f;
      }
      sum += col < view_.cols() ? of_chunk : 0.0f;
    });
    return total<Sum, Use>(sum);
  }

  // Calls `use(values, col)` with the prologue's results. Past the row's end they are repeats.
  template <class Use>
  TWIN8_DEVICE void for_each_result(const RowStatistics& statistics, Use use) {
    for_each_chunk([&](int n, i64 col) {
      const Prologue::ColumnTerms columns(t_, loaded_from(col), view_.cols());
      use(chunks_.values(n, 0, statistics, columns), col);
    });
  }

 private:
  static constexpr int kSpan = LANES * CHUNKS * kChunkElements;

  TWIN8_DEVICE static int col_in_span(int n) { return (n * LANES + lane()) * kChunkElements; }

  TWIN8_DEVICE i64 loaded_from(i64 col) const {
    return EXACT ? smaller(col, view_.cols() - kChunkElements) : col;
  }

  TWIN8_DEVICE void load_span(i64 first) {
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
        const bool whole = col[CHUNKS - 1] + kChunkElements <= view_.cols();
        view_.load_chunks(chunks_.of[i], data, row, col, whole);
      }
    }
  }

  template <class Use>
  TWIN8_DEVICE void for_each_chunk(Use use) {
    for (i64 first = 0; first < (RESIDENT ? 1 : view_.cols()); first += kSpan) {
      if constexpr (!RESIDENT) load_span(first);
      TWIN8_UNROLL
      for (int n = 0; n < CHUNKS; ++n) use(n, first + col_in_span(n));
    }
  }

  const Tensors& t_;
  const View& view_;
  i64 number_;
  OperandChunks<CHUNKS> chunks_;
};

}  // namespace twin8
