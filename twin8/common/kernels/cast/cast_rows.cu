// Casts that need a whole row before they can round any of it: norms, and scales by row.
// Parameters: TASK; with kUnscaled, OUTPUT.
#include "row.cuh"
#include "scale.cuh"

namespace twin8 {

enum Task {
  kMeasure,    // only leave the row's statistics, and raise the tensor's maxima if it has any
  kByTensor,   // at a given scale
  kByRow,
  kBySegment,  // blocks of one row by kSegmentCols
  kUnscaled,   // to a wider dtype
};

constexpr int kSegmentCols = 128;

template <class P>
TWIN8_DEVICE RowStatistics statistics_of(Row& row, float cols, float eps) {
  struct Mean;
  struct Variance;
  if constexpr (P::kIsNorm) {
    const auto add = [](float x, float sum) { return sum + x; };
    const float mean = P::kCentres ? row.sum<Mean>(add) / cols : 0.0f;
    // Avoids `x - mean`, which the compiler would keep for the results, and so run out of
    // registers.
    const float squares = row.sum<Variance>([=](float x, float sum) {
      const float deviation = P::kCentres ? mean - x : x;
      return multiply_add(deviation, deviation, sum);
    });
    return {mean, fast_reciprocal(square_root(squares * fast_reciprocal(cols) + eps))};
  }
  return {};
}

// A norm needs its weight only after a sum over the row, and a decode step finds it in no cache.
template <class P>
TWIN8_DEVICE void prefetch_weight(const Tensors& t, i64 cols) {
  if constexpr (P::kIsNorm && EXACT) {
    const u32 bytes = cols * P::kWeightBytes / 16 * 16;
    if (block_index() == 0 && thread_index() == 0 && bytes) prefetch_bytes(t.weight, bytes);
  }
}

// Scales by row read them twice. Unscaled, each store would hold up the next load of the weight.
using Results = RowResults<TASK == kByRow || TASK == kUnscaled>;

TWIN8_DEVICE float peak_of(Results& results) {
  float peak = 0.0f;
  results.for_each([&](const Values& values, Column) { peak = raise_peak(peak, values); });
  return peak;
}

TWIN8_KERNEL(kThreads)
cast_rows(Tensors t, Residual residual, View view, ScaleRule rule, float eps, int rows_ahead) {
  // A first pass runs backwards, so that it finds the previous kernel's last rows in L2, and leaves
  // the first rows there for the next pass.
  const u32 last_block = ceil_div(view.rows, Row::kEachBlock) - 1;
  if constexpr (TASK != kMeasure) start_next_kernel();  // a second pass relies on the first's wait
  prefetch_weight<Prologue>(t, view.cols());
  await_input(rule);
  Row row(t, residual, view, TASK == kMeasure ? last_block - block_index() : block_index());
  row.prefetch(TASK == kMeasure ? -rows_ahead : rows_ahead);
  await_scale(rule);
  const RunningAmax running_amax(t.amax);
  float scale = TASK == kByTensor ? tensor_scale(t.scale_source, rule) : 1.0f;
  const RowStatistics statistics = statistics_of<Prologue>(row, view.cols(), eps);
  Results results(row, statistics);
  const bool leads_row = row.exists() && Row::lane() == 0;

#if defined(OUTPUT)
  results.for_each([&](const Values& values, Column col) {
    auto* out = reinterpret_cast<OUTPUT::Bits*>(t.q) + row.number() * view.cols() + col;
    const auto words = packed<OUTPUT, kChunkElements>([&](int c) { return values.at[c]; });
    if (row.exists() && col < row.cols()) store_first(out, words, view.cols() - col);
  });
#endif
  if constexpr (TASK == kUnscaled) return;

  if constexpr (TASK == kMeasure) {
    const Words<2> both = {to_bits(statistics.mean), to_bits(statistics.inverse_deviation)};
    if (leads_row) store(t.statistics + 2 * row.number(), both);
    if (rule.partial_count) raise_partial(t.scale_source, peak_of(results), rule);
    return;
  }

  float peak = 0.0f;
  if constexpr (TASK == kByRow) {
    peak = Row::total<Maximum, Row>(peak_of(results));
    scale = measured_scale(peak, rule);
    if (leads_row) store(t.q_scale + row.number(), scale);
  } else if (TASK == kByTensor && leads_row && row.number() == 0) {
    store(t.q_scale, scale);
  }

  Scaler scaler(scale, rule.max);
  results.for_each([&](const Values& values, Column col) {
    const bool inside = row.exists() && col < row.cols();
    const float chunk_peak = raise_peak(0.0f, values);
    if constexpr (TASK != kByRow) peak = Maximum::of(peak, chunk_peak);
    if constexpr (TASK == kBySegment) {
      const float segment_peak = across_lanes<Maximum, kSegmentCols / kChunkElements>(chunk_peak);
      scale = measured_scale(segment_peak, rule);
      scaler = Scaler(scale, rule.max);
      float* scales = t.q_scale + row.number() * ceil_div(view.cols(), kSegmentCols);
      if (inside && col % kSegmentCols == 0) store(scales + col / kSegmentCols, scale);
    }
    u8* out = t.q + row.number() * view.cols() + col;
    if (EXACT && inside) store_result(out, encode(values, scaler));
    if (!EXACT && inside) store_first(out, encode(values, scaler), view.cols() - col);
  });

  if (!t.amax) return;
  BlockPeak& block_peak = shared<BlockPeak>();
  block_peak.contribute(peak);
  block_barrier();
  running_amax.raise_to(block_peak);
}

}  // namespace twin8
