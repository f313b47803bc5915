// Prologues: what a cast computes from its inputs before it scales and rounds.
//
// A prologue reads kOperands matrices of one shape and gives kParts of that shape, which lie side
// by side in the output. Parameter: PROLOGUE.
#pragma once

#include "../activation.cuh"
#include "input.cuh"

namespace twin8 {

// The tensors of every cast that has a prologue. Those that a launch does not use are null.
struct Tensors {
  const Element* x;          // or the gradient
  const Element* act_input;  // beside a gradient
  union {
    const void* weight;  // of a norm; dense and aligned, as is the bias
    const Element* up;   // if it lies apart from the gate, in the same layout
  };
  union {
    const void* bias;
    const float* factors;  // of each row
  };
  float* statistics;  // of each row, for a norm
  u8* q;
  u8* qt;
  float* scale_source;  // a given scale, or the maxima of a first pass
  float* q_scale;
  float* qt_scale;
  float* amax;
  float* column_sums;  // of each row of tiles
};

struct Operand {
  const Element* data;
  View view;
};

// The view is of one of them. Unless they lie apart, they are the halves of [gate | up].
TWIN8_DEVICE Operand gate_or_up(const Element* gate, const Element* up, const View& view, int half) {
  return {half == 0 ? gate : up ? up : gate + view.cols() * view.dims[0].stride, view};
}

struct RowStatistics {
  float mean, inverse_deviation;  // for a norm
  float factor;                   // for WeightedRows
};

// The per-column inputs of a prologue that has none.
struct NoColumnTerms {
  TWIN8_DEVICE NoColumnTerms(const Tensors&, i64, i64) {}
};

struct Plain {
  static constexpr int kViews = 1, kOperands = 1, kParts = 1;
  static constexpr bool kIsNorm = false, kHasFactors = false;
  using ColumnTerms = NoColumnTerms;

  TWIN8_DEVICE static Operand operand(int, const Tensors& t, const View* views) {
    return {t.x, views[0]};
  }
  TWIN8_DEVICE static float value(const float (&x)[1], int) { return x[0]; }
};

// Each row times a factor of its own, such as a routing weight.
struct WeightedRows : Plain {
  static constexpr bool kHasFactors = true;
};

// grad * act'(act_input)
template <class Act>
struct ActGradient : Plain {
  static constexpr int kViews = 2, kOperands = 2;

  TWIN8_DEVICE static Operand operand(int i, const Tensors& t, const View* views) {
    return {i == 0 ? t.x : t.act_input, views[i]};
  }
  TWIN8_DEVICE static float value(const float (&in)[2], int) { return in[0] * Act::slope(in[1]); }
};

// act(gate) * up
template <class Act>
struct Glu : Plain {
  static constexpr int kOperands = 2;

  TWIN8_DEVICE static Operand operand(int i, const Tensors& t, const View* views) {
    return gate_or_up(t.x, t.up, views[0], i);
  }
  TWIN8_DEVICE static float value(const float (&in)[2], int) { return Act::value(in[0]) * in[1]; }
};

// [act'(gate) * grad * up | grad * act(gate)]
template <class Act>
struct GluGradient : Plain {
  static constexpr int kViews = 2, kOperands = 3, kParts = 2;

  TWIN8_DEVICE static Operand operand(int i, const Tensors& t, const View* views) {
    return i == 0 ? Operand{t.x, views[0]} : gate_or_up(t.act_input, nullptr, views[1], i - 1);
  }
  TWIN8_DEVICE static float value(const float (&in)[3], int part) {
    const float grad = in[0], gate = in[1], up = in[2];
    return part == 0 ? Act::slope(gate) * grad * up : grad * Act::value(gate);
  }
};

// A chunk of a vector. Past the end it repeats the last element, as a matrix's chunk does.
template <class Dtype>
TWIN8_DEVICE Values load_values(const void* vector, i64 first, i64 size) {
  using Bits = typename Dtype::Bits;
  constexpr int kEachWord = 4 / sizeof(Bits), kWords = kChunkElements / kEachWord;
  constexpr int kEachLoad = kWords < 4 ? kWords : 4;
  const Bits* elements = static_cast<const Bits*>(vector);
  Values values;
  if (EXACT || first + kChunkElements <= size) {
    TWIN8_UNROLL
    for (int at = 0; at < kChunkElements; at += kEachLoad * kEachWord) {
      const Words<kEachLoad> words = load_words<kEachLoad>(elements + first + at);
      TWIN8_UNROLL
      for (int i = 0; i < kEachLoad * kEachWord; ++i) {
        values.at[at + i] = Dtype::value(words.word[i / kEachWord], i % kEachWord);
      }
    }
    return values;
  }
  TWIN8_UNROLL
  for (int i = 0; i < kChunkElements; ++i) {
    values.at[i] = Dtype::value(load<Bits>(elements + smaller(first + i, size - 1)), 0);
  }
  return values;
}

// LayerNorm if it centres, else RMSNorm. A zero-centred weight, as in Gemma, is the gain less one.
template <bool kCentresRows, class WeightDtype, bool kHasBias, bool kZeroCentred = false>
struct Norm : Plain {
  static constexpr bool kIsNorm = true, kCentres = kCentresRows;
  static constexpr int kWeightBytes = sizeof(typename WeightDtype::Bits);

  class ColumnTerms {
   public:
    TWIN8_DEVICE ColumnTerms(const Tensors& t, i64 first, i64 cols)
        : weight_(load_values<WeightDtype>(t.weight, first, cols)),
          bias_(kHasBias ? load_values<WeightDtype>(t.bias, first, cols) : Values{}) {}

    TWIN8_DEVICE float normalized(float x, const RowStatistics& row, int c) const {
      const float unit = (kCentres ? x - row.mean : x) * row.inverse_deviation;
      const float gain = kZeroCentred ? 1.0f + weight_.at[c] : weight_.at[c];
      return kHasBias ? multiply_add(unit, gain, bias_.at[c]) : unit * gain;
    }

   private:
    Values weight_, bias_;
  };
};

using Prologue = PROLOGUE;

// N chunks of each operand, as they were loaded.
template <int N, class P = Prologue>
struct OperandChunks {
  Chunk of[P::kOperands][N];

  TWIN8_DEVICE Values values(int n, int part, const RowStatistics& row,
                             const typename P::ColumnTerms& columns) const {
    Values result;
    TWIN8_UNROLL
    for (int c = 0; c < kChunkElements; ++c) {
      float in[P::kOperands];
      TWIN8_UNROLL
      for (int i = 0; i < P::kOperands; ++i) in[i] = values_of(of[i][n]).at[c];
      result.at[c] = P::value(in, part);
      if constexpr (P::kIsNorm) result.at[c] = columns.normalized(result.at[c], row, c);
      if constexpr (P::kHasFactors) result.at[c] *= row.factor;
    }
    return result;
  }
};

}  // namespace twin8
